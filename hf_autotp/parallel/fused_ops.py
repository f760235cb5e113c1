"""Gives RMSNorm, RoPE and SwiGLU fewer kernels. Each fused op gives way to a user's patch or hook."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers import PreTrainedModel

from hf_autotp._upstream import hooks_of, is_bare, is_partitioned
from hf_autotp.kernels.autograd import rotate, swiglu
from hf_autotp.overrides import with_globals
from hf_autotp.parallel.linear import ShardedLinear
from hf_autotp.parallel.matmul import are_adjacent
from hf_autotp.sharding.families import is_unpatched
from hf_autotp.sharding.formulas import fusable_modules, is_rms_norm, is_swiglu_mlp, rope_of


def drop_default_hub_kernels(model: PreTrainedModel) -> None:
    """Turns off the kernels that `from_pretrained` turns on.

    Each `train()` or `eval()` would put them back for ours.
    """
    if model.kernel_config is None:
        model.use_kernels = False


def use_fused_ops(model: PreTrainedModel) -> None:
    for module in fusable_modules(model):
        if not is_unpatched(module.forward):
            continue
        if is_rms_norm(module):
            module.forward = partial(_normalise, module)
        elif is_swiglu_mlp(module) and is_unpatched(module.act_fn.forward):
            module.forward = SwiGluForward(module)
        elif rope_of(module) is not None:
            module.forward = partial(_with_fused_rope(inspect.unwrap(type(module).forward)), module)


def has_fused_rope(module: nn.Module) -> bool:
    """Tells whether the module's forward calls our `rotate`, which does nothing when it gets no tables."""
    function = getattr(module.forward, "func", None)
    return getattr(function, "__globals__", {}).get("apply_rotary_pos_emb") is rotate


def swiglu_weights(mlp: Any) -> list[Tensor] | None:
    """Returns gate's, up's and down's weights for `swiglu_mlp`, or None if something needs the layers to be called."""
    layers = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    if not all(isinstance(layer, ShardedLinear) and layer.bias is None and is_bare(layer) for layer in layers):
        return None
    weights = [layer.weight for layer in layers]
    is_trained = torch.is_grad_enabled() and all(weight.requires_grad for weight in weights)
    is_plain = not is_partitioned(weights[0]) and not torch.is_autocast_enabled(weights[0].device.type)
    return weights if is_trained and is_plain and is_bare(mlp.act_fn) and are_adjacent(weights[:2], 0) else None


class SwiGluForward:
    """Stands in for a gated MLP's forward."""

    def __init__(self, mlp: Any) -> None:
        self.mlp = mlp
        self.fused: Callable[[Tensor], Tensor] | None = None  # for one call: the MLP with its collectives

    def __call__(self, hidden_states: Tensor) -> Tensor:
        if self.fused is not None:
            return self.fused(hidden_states)
        mlp = self.mlp
        if "forward" in vars(mlp.act_fn) or hooks_of(mlp.act_fn):
            return type(mlp).forward(mlp, hidden_states)
        return mlp.down_proj(swiglu(mlp.gate_proj(hidden_states), mlp.up_proj(hidden_states)))


def _normalise(norm: Any, hidden_states: Tensor) -> Tensor:
    """Runs RMSNorm as one kernel in place of eight, and keeps no fp32 copy of the input for backward."""
    return rms_norm(hidden_states, norm.weight.shape, norm.weight, norm.variance_epsilon)


@cache
def _with_fused_rope(forward: FunctionType) -> FunctionType:
    """Returns an attention forward that calls our `rotate`. All layers share it, so torch.compile compiles it once."""
    return with_globals(forward, apply_rotary_pos_emb=rotate)
