"""The functions of plain.py, each as one Triton kernel that computes in fp32.

torch.compile's guards and wrappers would take the host longer than these take the GPU. No kernel depends on the number
of tokens, so a new length compiles nothing.
"""

from hf_autotp.kernels.fused.logits import logit_gradient, summary
from hf_autotp.kernels.fused.rope import rotate
from hf_autotp.kernels.fused.swiglu import swiglu, swiglu_backward

__all__ = ["logit_gradient", "rotate", "summary", "swiglu", "swiglu_backward"]
