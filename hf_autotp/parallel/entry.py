"""The way into a block: one autograd function gathers the tokens and applies all the column layers that read them.

Separate linear layers would each keep the gathered input until backward, which would undo sequence parallelism, and
their input gradients would be summed in extra passes. Here only the shard is kept, and it is gathered again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_gather_tokens, reduce_scatter_tokens
from hf_autotp.parallel.linear import ColumnLinear


@torch.compiler.disable
def enter_block(
    shard: Tensor, shape: Sequence[int], columns: Sequence[ColumnLinear], group: Group, keep_whole: bool
) -> Tensor:
    """Shard [1, T/n, H] -> the block's whole input, of `shape`, carrying the shard and each column's output."""
    parameters = [parameter for column in columns for parameter in (column.weight, column.bias)]
    whole, *projections = _GatherAndProject.apply(shard, shape, group, keep_whole, *parameters)
    whole.shard, whole.projections = shard, dict(zip(columns, projections, strict=True))
    return whole


class _GatherAndProject(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shard: Tensor, shape: Sequence[int], group: Group, keep_whole: bool, *parameters: Any
    ) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        whole = all_gather_tokens(shard, shape, group)
        ctx.save_for_backward(whole if keep_whole else shard, *weights)
        ctx.shape, ctx.group, ctx.kept_whole = shape, group, keep_whole
        ctx.set_materialize_grads(False)  # `whole` itself has a gradient only if something else reads it
        return whole, *(linear(whole, weight, bias) for weight, bias in zip(weights, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, whole_gradient: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        kept, *weights = ctx.saved_tensors
        needs_weight, needs_bias = ctx.needs_input_grad[4::2], ctx.needs_input_grad[5::2]
        width = kept.size(-1)
        if any(needs_weight):
            whole = (kept if ctx.kept_whole else all_gather_tokens(kept, ctx.shape, ctx.group)).view(-1, width)
        input_gradient = None if whole_gradient is None else whole_gradient.reshape(-1, width).clone()  # [T, H]
        parameter_gradients: list[Tensor | None] = [None] * (2 * len(weights))
        for index, (weight, gradient) in enumerate(zip(weights, gradients, strict=True)):
            if gradient is None:
                continue
            gradient = gradient.flatten(0, -2)  # [T, features]
            if gradient.dtype != weight.dtype:  # the forward ran under autocast
                gradient = gradient.to(weight.dtype)
            input_gradient = gradient @ weight if input_gradient is None else input_gradient.addmm_(gradient, weight)
            if needs_weight[index]:
                parameter_gradients[2 * index] = gradient.T @ whole
            if needs_bias[index]:
                parameter_gradients[2 * index + 1] = gradient.sum(0)
        shard_gradient = None if input_gradient is None else reduce_scatter_tokens(input_gradient, ctx.group)
        return shard_gradient, None, None, None, *parameter_gradients
