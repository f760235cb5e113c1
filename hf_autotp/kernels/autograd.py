"""Wraps the RoPE and SwiGLU kernels for autograd."""

from typing import Any

import torch
from torch import Tensor

from hf_autotp.errors import RefusalError
from hf_autotp.kernels.choice import kernels_for


class _Rope(torch.autograd.Function):
    """Applies RoPE to query and key. cos and sin get no gradient."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        if cos.size(-1) != query.size(-1):  # transformers fails too, but a kernel would read whatever lies there
            raise RefusalError(
                f"The rotary tables have {cos.size(-1)} features, and a head has {query.size(-1)}. This architecture "
                "turns whole heads: remove partial_rotary_factor from its config."
            )
        ctx.tables = cos, sin
        return _rotated(query, key, cos, sin, backwards=False)

    @staticmethod
    def backward(ctx: Any, query_gradient: Tensor, key_gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.tables
        return *_rotated(query_gradient, key_gradient, cos, sin, backwards=True), None, None


def _rotated(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backwards: bool) -> tuple[Tensor, ...]:
    """Rotates query and key [rows, heads, positions, D].

    The results lie by token, as the layers around attention want.
    """
    both = torch.cat([query.transpose(1, 2), key.transpose(1, 2)], 2).contiguous()
    kernels_for(cos.device).rotate(both.flatten(2), both.size(2), cos, sin, backwards)
    return both.transpose(1, 2).unsafe_split_with_sizes([query.size(1), key.size(1)], 1)


class _SwiGlu(torch.autograd.Function):
    """Computes silu(gate) * up."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return kernels_for(gate.device).swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        both, _ = kernels_for(gradient.device).swiglu_backward(gradient, *ctx.saved_tensors)
        return both.chunk(2, -1)


def rotate(query: Tensor, key: Tensor, cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor, ...]:
    """Applies RoPE. With no tables, query and key have been rotated already."""
    return (query, key) if cos is None else _rotate(query, key, cos, sin)


_rotate = torch.compiler.disable(_Rope.apply)
swiglu = torch.compiler.disable(_SwiGlu.apply)
