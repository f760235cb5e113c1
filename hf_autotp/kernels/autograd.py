"""Wraps the kernels of RoPE, the gated activation and RMSNorm for autograd."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_autotp.kernels import plain
from hf_autotp.kernels.choice import kernels_for
from hf_autotp.kernels.variants import Activation, Rope


def differentiable_gradients(
    formula: Callable[..., Tensor], inputs: Sequence[Tensor | None], gradient: Tensor
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of `formula(*inputs)` for backward with `create_graph`, which no kernel can serve."""
    needed = [each for each in inputs if each is not None and each.requires_grad]
    by_input = dict(
        zip(needed, torch.autograd.grad(formula(*inputs), needed, gradient, create_graph=True), strict=True)
    )
    return tuple(None if each is None else by_input.get(each) for each in inputs)


class _Rope(torch.autograd.Function):
    """Rotates tensors [rows, positions, heads, D] in one launch. The tables get no gradient."""

    @staticmethod
    def forward(ctx: Any, rope: Rope, backwards: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.rope, ctx.backwards = rope, backwards
        joined = torch.cat(tensors, 2).contiguous()
        kernels_for(joined.device).rotate(joined.flatten(2), joined.size(2), rope, backwards)
        return joined.unsafe_split_with_sizes([tensor.size(2) for tensor in tensors], 2)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_Rope.apply(ctx.rope, not ctx.backwards, *gradients)


class _Glu(torch.autograd.Function):
    """Computes activation(gate) * up."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return kernels_for(gate.device).glu(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, activation = ctx.saved_tensors, ctx.activation
        if torch.is_grad_enabled():
            return *differentiable_gradients(lambda gate, up: activation.apply(gate) * up, inputs, gradient), None
        both, _ = kernels_for(gradient.device).glu_backward(gradient, *inputs, activation)
        return *both.chunk(2, -1), None


class _Norm(torch.autograd.Function):
    """Computes the RMSNorm of [T, heads, D], and keeps only its input and one number a head."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, offset: int, eps: float) -> Tensor:
        output, inverse_rms = kernels_for(hidden.device).norm(hidden, weight, offset, eps)
        ctx.save_for_backward(hidden, weight, inverse_rms)
        ctx.offset, ctx.eps = offset, eps
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, inverse_rms = ctx.saved_tensors
        if torch.is_grad_enabled():
            gradients = differentiable_gradients(partial(_plain_norm, ctx.offset, ctx.eps), inputs, gradient)
        else:
            gradients = kernels_for(gradient.device).norm_backward(gradient, *inputs, ctx.offset, inverse_rms)
        return *gradients, None, None


class _NormWithFp8(torch.autograd.Function):
    """Runs `_Norm` on [T, 1, D], and gives its output in FP8 too."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, offset: int, eps: float) -> tuple[Tensor, Tensor]:
        output, inverse_rms, rows = kernels_for(hidden.device).norm_with_fp8(hidden, weight, offset, eps)
        ctx.save_for_backward(hidden, weight, inverse_rms)
        ctx.offset, ctx.eps = offset, eps
        ctx.set_materialize_grads(False)  # or backward would fill a gradient for the rows
        return output, rows

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
        return _Norm.backward(ctx, gradient)


def _plain_norm(offset: int, eps: float, hidden: Tensor, weight: Tensor) -> Tensor:
    return plain.norm(hidden, weight, offset, eps)[0]


@torch.compiler.disable
def rotate(rope: Rope, *tensors: Tensor) -> tuple[Tensor, ...]:
    return _Rope.apply(rope, False, *tensors)


@torch.compiler.disable
def norm(hidden: Tensor, weight: Tensor, offset: int, eps: float) -> Tensor:
    """Returns the RMSNorm over the last dimension times `offset + weight`. A slice of a projection is not copied."""
    if not hidden.numel():  # which no kernel can be launched for
        return hidden * weight
    if hidden.ndim == 4 and hidden.stride(1) < hidden.stride(2):  # [rows, heads, positions, D], which lies by token
        return norm(hidden.transpose(1, 2), weight, offset, eps).transpose(1, 2)
    return _Norm.apply(_as_heads(hidden), weight, offset, eps).view(hidden.shape)


@torch.compiler.disable
def norm_with_fp8(hidden: Tensor, weight: Tensor, offset: int, eps: float) -> Tensor:
    """Returns what `norm` does for hidden states. The result carries its tokens in FP8 as `.fp8`."""
    output, rows = _NormWithFp8.apply(_as_heads(hidden), weight, offset, eps)
    output = output.view(hidden.shape)
    output.fp8 = rows
    return output


def _as_heads(hidden: Tensor) -> Tensor:
    """Returns [T, heads, D] with each head's features side by side, as the norm's kernels take them."""
    heads = hidden.reshape(-1, hidden.size(2) if hidden.ndim == 4 else 1, hidden.size(-1))
    return heads if heads.stride(2) == 1 else heads.contiguous()


glu = torch.compiler.disable(_Glu.apply)
