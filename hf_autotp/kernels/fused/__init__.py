"""The functions of plain.py, each as one Triton kernel that computes in fp32.

torch.compile's guards and wrappers would take the host longer than these take the GPU. No kernel depends on the number
of tokens, so a new length compiles nothing.
"""

from hf_autotp.kernels.fused.gate import gate_gradients, gated
from hf_autotp.kernels.fused.logits import logit_gradient, summary
from hf_autotp.kernels.fused.rotary import rotate

__all__ = ["gate_gradients", "gated", "logit_gradient", "rotate", "summary"]
