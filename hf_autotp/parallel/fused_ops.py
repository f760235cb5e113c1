"""Gives Llama's norm, rotary embedding and gated activation fewer kernels, unless a user has patched them."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers.activations import SiLUActivation

from hf_autotp._upstream import hooks_of
from hf_autotp.kernels.autograd import rotate, swiglu
from hf_autotp.overrides import with_globals
from hf_autotp.sharding.families import family_of, home_of, is_stock, is_unpatched


def drop_default_hub_kernels(model: Any) -> None:
    """`from_pretrained` turns them on, and each change between training and evaluation would then replace our norm."""
    if family_of(model).fused_ops and model.kernel_config is None:
        model.use_kernels = False


def use_fused_ops(model: nn.Module) -> None:
    if not family_of(model).fused_ops:
        return
    module: Any
    for module in model.modules():
        if type(module).__module__ != home_of(model):
            continue
        if is_stock(module, "RMSNorm"):
            module.forward = partial(_normalise, module)
        elif is_stock(module, "MLP") and type(module.act_fn) is SiLUActivation and is_unpatched(module.act_fn.forward):
            module.forward = SwiGluForward(module)
        elif is_stock(module, "Attention"):
            forward = inspect.unwrap(type(module).forward)
            if is_unpatched(forward.__globals__.get("apply_rotary_pos_emb")):
                module.forward = partial(_with_fused_rope(forward), module)


def has_fused_rope(module: Any) -> bool:
    """Whether its forward has our `rotate`, which does nothing when it gets no tables."""
    function = getattr(module.forward, "func", None)
    return getattr(function, "__globals__", {}).get("apply_rotary_pos_emb") is rotate


def _normalise(norm: Any, hidden_states: Tensor) -> Tensor:
    """One kernel for eight, and no fp32 copy of the input is kept for backward."""
    return rms_norm(hidden_states, norm.weight.shape, norm.weight, norm.variance_epsilon)


class SwiGluForward:
    """A gated MLP's forward."""

    def __init__(self, mlp: Any) -> None:
        self.mlp = mlp
        self.fused: Callable[[Tensor], Tensor] | None = None  # for one call: the MLP with its `BlockBoundary`

    def __call__(self, hidden_states: Tensor) -> Tensor:
        if self.fused is not None:
            return self.fused(hidden_states)
        mlp = self.mlp
        if "forward" in vars(mlp.act_fn) or hooks_of(mlp.act_fn):
            return type(mlp).forward(mlp, hidden_states)
        return mlp.down_proj(swiglu(mlp.gate_proj(hidden_states), mlp.up_proj(hidden_states)))


@cache
def _with_fused_rope(forward: Any) -> FunctionType:
    """Made once for all layers, so that torch.compile compiles it once."""
    return with_globals(forward, apply_rotary_pos_emb=rotate)
