"""The rotary embedding and the gated activation, for autograd."""

from typing import Any

import torch
from torch import Tensor

from hf_autotp.kernels.choice import kernels_for


class _Rotate(torch.autograd.Function):
    """cos and sin get no gradient."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.tables = cos, sin
        return kernels_for(cos.device).rotated(query, key, cos, sin, backwards=False)

    @staticmethod
    def backward(ctx: Any, query_gradient: Tensor, key_gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.tables
        return *kernels_for(cos.device).rotated(query_gradient, key_gradient, cos, sin, backwards=True), None, None


class _Gate(torch.autograd.Function):
    """silu(gate) * up"""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return kernels_for(gate.device).gated(gate, up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        both, _ = kernels_for(gradient.device).gate_gradients(gradient, *ctx.saved_tensors)
        return both.chunk(2, -1)


rotate = torch.compiler.disable(_Rotate.apply)
gate = torch.compiler.disable(_Gate.apply)
