"""The linear layers inside a block. They multiply locally; the block's boundary does the communication."""

from collections.abc import Sequence
from typing import Any

import torch
from deepspeed.module_inject.layers import LinearAllreduce, LinearLayer
from torch import Tensor
from torch.nn.functional import linear

from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_gather_tokens
from hf_autotp.parallel.layer import PlannedLayer


class ColumnLinear(PlannedLayer, LinearLayer):
    """[T, H] -> this rank's output features."""

    def forward(self, hidden: Tensor) -> Tensor:
        if (source := getattr(hidden, "gathered_from", None)) is None or not self.weight.requires_grad:
            return linear(hidden, self.weight, self.bias)
        return _project(hidden, self.weight, self.bias, *source)


class RowLinear(PlannedLayer, LinearAllreduce):
    """This rank's input features -> its term of the sum [T, H]. The boundary adds the bias, once, after the sum."""

    def forward(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.weight)


def gather_again_in_backward(whole: Tensor, shard: Tensor, group: Group) -> None:
    """Have the column layers that read `whole` keep only `shard`, 1/TP of it, until the backward pass."""
    whole.gathered_from = shard.detach(), _SecondGather(whole.shape, group)  # type: ignore[attr-defined]


class _SecondGather:
    """One all-gather for all the layers that read the same input, held until the last has used it."""

    def __init__(self, shape: Sequence[int], group: Group) -> None:
        self.shape, self.group = shape, group
        self.readers = 0
        self.whole: Tensor | None = None

    def take(self, shard: Tensor) -> Tensor:
        whole = all_gather_tokens(shard, self.shape, self.group) if self.whole is None else self.whole
        self.readers -= 1
        self.whole = whole if self.readers > 0 else None
        return whole


class _Project(torch.autograd.Function):
    """`linear(whole, weight, bias)` that saves `shard` in place of `whole`."""

    @staticmethod
    def forward(
        ctx: Any, whole: Tensor, weight: Tensor, bias: Tensor | None, shard: Tensor, second_gather: _SecondGather
    ) -> Tensor:
        ctx.save_for_backward(shard, weight)
        ctx.second_gather = second_gather
        second_gather.readers += 1
        return linear(whole, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        shard, weight = ctx.saved_tensors
        needs_input, _, needs_bias = ctx.needs_input_grad[:3]
        # Under autocast the forward ran in the gradient's type.
        whole = ctx.second_gather.take(shard).flatten(0, -2).to(gradient.dtype)  # [T, H]
        by_token = gradient.flatten(0, -2)  # [T, features]
        input_gradient = gradient @ weight.to(gradient.dtype) if needs_input else None
        return input_gradient, by_token.T @ whole, by_token.sum(0) if needs_bias else None, None, None


_project = torch.compiler.disable(_Project.apply)
