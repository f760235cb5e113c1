"""Llama's norm and rotary embedding in fewer kernels. On a shard, launching one takes longer than running it."""

import inspect
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from hf_autotp.plan.families import family_of, home_of, is_stock, is_unpatched


def use_lean_ops(model: nn.Module) -> None:
    if not family_of(model).has_llamas_ops:
        return
    for module in model.modules():
        if type(module).__module__ != home_of(model):
            continue
        if is_stock(module, "RMSNorm"):
            module.forward = partial(_normalise, module)
        elif is_stock(module, "Attention"):
            forward = inspect.unwrap(type(module).forward)
            if is_unpatched(forward.__globals__.get("apply_rotary_pos_emb")):
                module.forward = partial(_with_lean_rotary(forward), module)


def _normalise(norm: Any, hidden_states: Tensor) -> Tensor:
    """One kernel for eight, and no fp32 copy of the input is kept for backward."""
    return rms_norm(hidden_states, norm.weight.shape, norm.weight, norm.variance_epsilon)


@cache
def _with_lean_rotary(forward: Any) -> FunctionType:
    """Attention's own forward, looking up `_rotate` in place of its module's function, which stays as it is."""
    names = {**forward.__globals__, "apply_rotary_pos_emb": _rotate}
    # The code is copied, and only once, because torch.compile ties each code object to one set of globals.
    return FunctionType(forward.__code__.replace(), names, forward.__name__, forward.__defaults__, forward.__closure__)


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """query and key [rows, heads, positions, D]; cos and sin [rows, positions, D]"""
    half = sin.size(-1) // 2
    cos, sin, signs = cos[:, None], sin[:, None], _signs(half, sin.dtype, sin.device)
    return [torch.addcmul(heads * cos, heads.roll(half, -1) * signs, sin) for heads in (query, key)]


@cache
def _signs(half: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it is kept, and autograd could not save an inference tensor
        return torch.tensor([-1] * half + [1] * half, dtype=dtype, device=device)
