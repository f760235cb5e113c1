"""The families' RMS norm as one kernel. Their own takes eight, and keeps its input in fp32 for backward."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import rms_norm

from hf_autotp.plan.families import is_stock_norm


def fuse_norms(model: nn.Module) -> None:
    for module in model.modules():
        if is_stock_norm(module):
            module.forward = partial(_fused_forward, module)


def _fused_forward(norm: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, norm.weight.shape, norm.weight, norm.variance_epsilon)
