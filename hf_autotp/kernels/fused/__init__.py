"""The functions of plain.py, each as one Triton kernel that computes in fp32.

torch.compile's guards and wrappers would take the host longer than these take the GPU. No kernel depends on the number
of tokens, so a new length compiles nothing.
"""

from hf_autotp.kernels.fused.divergence import divergence_gradient, divergence_sums
from hf_autotp.kernels.fused.fp8 import glu_backward_in_fp8, glu_in_fp8, norm_with_fp8, to_fp8, transposed_fp8
from hf_autotp.kernels.fused.glu import glu, glu_backward, scaled_glu_backward
from hf_autotp.kernels.fused.logits import logit_gradient, summary
from hf_autotp.kernels.fused.norm import norm, norm_backward, norm_dot
from hf_autotp.kernels.fused.rope import rotate
from hf_autotp.kernels.fused.routes import list_routes, sum_rows, tally_routes

__all__ = [
    "divergence_gradient",
    "divergence_sums",
    "glu",
    "glu_backward",
    "glu_backward_in_fp8",
    "glu_in_fp8",
    "list_routes",
    "logit_gradient",
    "norm",
    "norm_backward",
    "norm_dot",
    "norm_with_fp8",
    "rotate",
    "scaled_glu_backward",
    "sum_rows",
    "summary",
    "tally_routes",
    "to_fp8",
    "transposed_fp8",
]
