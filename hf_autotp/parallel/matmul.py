"""The one place that multiplies by a layer's weight, and that runs collectives beside those products.

T tokens over a TP group of n ranks; a weight is [O, I].

| Function            | Forward                                      | Backward                                        |
|---------------------|----------------------------------------------|-------------------------------------------------|
| `linear`            | [T, I] -> [T, O]                             | autograd's                                      |
| `all_gather_linear` | all-gather [T/n, H], column-parallel layers  | all-gather beside dX, reduce-scatter beside dW  |
| `glu_mlp`           | the same, GLU, row layer, reduce-scatter     | all-gather of dY, and then the same             |
| `glu_linear`        | GLU and a layer, with no collective          | the GLU again, which is not kept                |
| `gathering_linear`  | all-gather the weight, on a rank's tokens    | all-gather it again, all-reduce dW              |

`all_gather_linear` and `glu_mlp` keep only their shard of the input and gather it again in backward: separate layers
would each keep the gathered input, which would undo sequence parallelism. Layers whose weights are adjacent in memory
share one matmul.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import linear as torchs_linear

from hf_autotp.kernels.autograd import differentiable_gradients
from hf_autotp.kernels.choice import kernels_for
from hf_autotp.kernels.variants import Activation, Rope
from hf_autotp.mesh import Group
from hf_autotp.parallel import collectives
from hf_autotp.parallel.collectives import (
    all_gather_tokens,
    all_reduce,
    gather_full,
    give_head_start,
    reduce_scatter_tokens,
)
from hf_autotp.sharding.spec import ShardSpec


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Applies a layer under autograd."""
    # Looked up at each call: ZeRO-3 replaces it with a function whose backward keeps no gathered weight.
    return functional.linear(inputs, weight, bias)


def output_of(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns Y = X W^T + b, for an autograd function of ours: [..., I] -> [..., O]."""
    return torchs_linear(inputs, weight, bias)


def input_gradient_of(
    gradient: Tensor, weight: Tensor, add_to: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Returns dX = dY W, [T, O] -> [T, I]. It is added in place to `add_to`, or written to `out`, if one is given."""
    return torch.mm(gradient, weight, out=out) if add_to is None else add_to.addmm_(gradient, weight)


def weight_gradient_of(gradient: Tensor, inputs: Tensor, add_to: Tensor | None = None) -> Tensor:
    """Returns dW = dY^T X, [T, O] and [T, I] -> [O, I]. It is added in place to `add_to` if that is given."""
    return gradient.T.mm(inputs) if add_to is None else add_to.addmm_(gradient.T, inputs)


def linear_reduce_scatter(inputs: Tensor, weight: Tensor, group: Group) -> Tensor:
    """Applies a row-parallel weight, and returns this rank's tokens of the ranks' sum: [T, I/n] -> [1, T/n, O]."""
    return reduce_scatter_tokens(output_of(inputs, weight), group)


def _all_gather_matmul(shard: Tensor, matrix: Tensor, group: Group) -> tuple[Tensor, Tensor]:
    """Returns all ranks' tokens, and their product with a matrix: [1, T/n, H] and [H, O] -> [T, H] and [T, O].

    In a long gather, this rank's own tokens are multiplied while the others are on their way.
    """
    _, tokens, width = shard.shape
    shape = tokens * group.size, width
    if shard.numel() * group.size < collectives.LONG_COLLECTIVE:
        full = all_gather_tokens(shard, shape, group)
        return full, full.mm(matrix)
    product, start = shard.new_empty(shape[0], matrix.size(1)), tokens * group.rank
    with ExitStack() as overlap:
        full = all_gather_tokens(shard, shape, group, overlap)
        give_head_start(full)
        torch.mm(shard[0], matrix, out=product[start : start + tokens])
    for others in slice(0, start), slice(start + tokens, len(full)):
        if others.stop > others.start:
            torch.mm(full[others], matrix, out=product[others])
    return full, product


class Gather(NamedTuple):
    """The way in which `all_gather_linear` gathers a block's input."""

    shape: Sequence[int]  # of the full input
    group: Group
    keeps_full_input: bool = False  # for backward, in place of the shard
    rope: Rope | None = None  # to rotate the first two layers' outputs by


@torch.compiler.disable
def all_gather_linear(shard: Tensor, columns: Sequence[nn.Module], gather: Gather) -> Tensor:
    """Gathers a shard [1, T/n, H], and applies the column-parallel layers that read it.

    Returns the full input. It carries the shard as `.shard`, and each layer's output in the dict `.projections`.
    """
    parameters = [parameter for column in columns for parameter in (column.weight, column.bias)]
    full, *projections = _AllGatherLinear.apply(shard, gather, *parameters)
    full.shard, full.projections = shard, dict(zip(columns, projections, strict=True))
    return full


class _AllGatherLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, gather: Gather, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        full = all_gather_tokens(shard, gather.shape, gather.group)
        ctx.gather, ctx.packs = gather, _packs(weights, biases)
        ctx.save_for_backward(full if gather.keeps_full_input else shard, *weights)
        ctx.set_materialize_grads(False)  # `full` itself has a gradient only if something else reads it
        projections: list[Tensor] = []
        for pack in ctx.packs:
            layers, weight, sizes = pack
            merged = output_of(full, weight, None if biases[layers.start] is None else _joined(biases[layers], 0))
            _rotate(merged, pack, gather, backwards=False)
            # Autograd would forbid in-place changes to the results of a plain split.
            projections += merged.unsafe_split_with_sizes(sizes, -1) if len(sizes) > 1 else [merged]
        return full, *projections

    @staticmethod
    def backward(ctx: Any, full_gradient: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        full, *_ = ctx.saved_tensors  # the weights are saved so that autograd notices a change of them
        needs_weight, needs_bias = ctx.needs_input_grad[2::2], ctx.needs_input_grad[3::2]
        gather, width = ctx.gather, full.size(-1)
        with ExitStack() as overlap:
            if any(needs_weight) and not gather.keeps_full_input:
                full = all_gather_tokens(full, gather.shape, gather.group, overlap)
            merged = [_merge_gradients(gradients[pack.layers], pack, gather) for pack in ctx.packs]
            total = None if full_gradient is None else full_gradient.reshape(-1, width).clone()  # [T, H]
            for pack, gradient in zip(ctx.packs, merged, strict=True):
                total = input_gradient_of(gradient, pack.weight, add_to=total)

        weight_gradients: list[Tensor | None] = [None] * len(gradients)
        bias_gradients, shard_gradient = weight_gradients.copy(), None
        with ExitStack() as overlap:
            if total is not None:
                shard_gradient = reduce_scatter_tokens(total, gather.group, overlap)
                give_head_start(total)
            for (layers, _, sizes), gradient in zip(ctx.packs, merged, strict=True):
                if any(needs_weight[layers]):
                    joined = weight_gradient_of(gradient, full.view(-1, width))
                    weight_gradients[layers] = joined.split_with_sizes(sizes)
                if any(needs_bias[layers]):
                    bias_gradients[layers] = gradient.sum(0).split_with_sizes(sizes)
        return shard_gradient, None, *chain(*zip(weight_gradients, bias_gradients, strict=True))


class _GluMlp(torch.autograd.Function):
    """Runs a gated MLP with both its collectives as one node, which saves launches.

    `columns` are gate and up, adjacent or as one weight. It keeps their outputs, and computes their product again.
    """

    @staticmethod
    def forward(
        ctx: Any, shard: Tensor, group: Group, activation: Activation, down: Tensor, *columns: Tensor
    ) -> Tensor:
        ctx.group, ctx.activation, ctx.columns = group, activation, len(columns)
        ctx.shape, merged = (shard.size(1) * group.size, shard.size(2)), _merged_view(columns, 0)
        gate, up = _all_gather_matmul(shard, merged.T, group)[1].chunk(2, 1)  # [T, I/n] each
        ctx.save_for_backward(shard, merged, down, gate, up)
        return linear_reduce_scatter(kernels_for(shard.device).glu(gate, up, activation), down, group)

    @staticmethod
    def backward(ctx: Any, shard_gradient: Tensor) -> tuple[Tensor | None, ...]:
        shard, merged, down, gate, up = ctx.saved_tensors
        gradient, product_gradient = _all_gather_matmul(shard_gradient, down, ctx.group)
        with ExitStack() as overlap:
            full = all_gather_tokens(shard, ctx.shape, ctx.group, overlap)
            both, product = kernels_for(shard.device).glu_backward(product_gradient, gate, up, ctx.activation)
            del product_gradient
            down_gradient = weight_gradient_of(gradient, product)
            del gradient, product
            input_gradient = input_gradient_of(both, merged)
        with ExitStack() as overlap:
            shard_gradient = reduce_scatter_tokens(input_gradient, ctx.group, overlap)
            give_head_start(input_gradient)
            return shard_gradient, None, None, down_gradient, *weight_gradient_of(both, full).chunk(ctx.columns)


class _GluLinear(torch.autograd.Function):
    """Applies a layer to activation(gate) * up, and computes that product again in backward."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.activation = activation
        return output_of(kernels_for(gate.device).glu(gate, up, activation), weight).detach()  # as in `exchange`

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *differentiable_gradients(partial(_plain_glu_linear, ctx.activation), inputs, gradient), None
        gradient = gradient.flatten(0, -2)
        product_gradient = input_gradient_of(gradient, weight).view(gate.shape)
        both, product = kernels_for(gate.device).glu_backward(product_gradient, gate, up, ctx.activation)
        return *both.chunk(2, -1), weight_gradient_of(gradient, product.flatten(0, -2)), None


def _plain_glu_linear(activation: Activation, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
    return output_of(activation.apply(gate) * up, weight)


class _GatheringLinear(torch.autograd.Function):
    """Multiplies this rank's tokens by a weight that is sharded by its outputs, and keeps only the shard."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, shard: Tensor, spec: ShardSpec, group: Group) -> Tensor:
        ctx.save_for_backward(inputs, shard)
        ctx.spec, ctx.group = spec, group
        return output_of(inputs, gather_full(shard, spec, group)).detach()  # as in `exchange`

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, shard), shard_gradient = ctx.saved_tensors, None
        gradient = gradient.flatten(0, -2).to(shard.dtype)  # after autocast
        if ctx.needs_input_grad[1]:
            full_gradient = all_reduce(weight_gradient_of(gradient, inputs.flatten(0, -2).to(shard.dtype)), ctx.group)
            shard_gradient = ctx.spec.cut(full_gradient, ctx.group.rank).clone()
        input_gradient = input_gradient_of(gradient, gather_full(shard, ctx.spec, ctx.group))
        return input_gradient.view(inputs.shape), shard_gradient, None, None


glu_mlp = torch.compiler.disable(_GluMlp.apply)
glu_linear = torch.compiler.disable(_GluLinear.apply)
gathering_linear = torch.compiler.disable(_GatheringLinear.apply)


class _Pack(NamedTuple):
    """A run of layers that share a matmul."""

    layers: slice
    weight: Tensor
    sizes: list[int]  # each layer's output features


def _packs(weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[_Pack]:
    """Returns one pack for all the layers if they can share a matmul, or else one for each."""
    sizes = [weight.size(0) for weight in weights]
    if len({bias is None for bias in biases}) == 1 and are_adjacent(weights, 0):
        return [_Pack(slice(0, len(weights)), _merged_view(weights, 0), sizes)]
    return [_Pack(slice(index, index + 1), weights[index], [size]) for index, size in enumerate(sizes)]


def _merge_gradients(gradients: Sequence[Tensor | None], pack: _Pack, gather: Gather) -> Tensor:
    """Joins the gradients of a pack's outputs into [T, all their features]."""
    parts = [
        pack.weight.new_zeros(*gather.shape[:-1], size) if gradient is None else gradient
        for gradient, size in zip(gradients, pack.sizes, strict=True)
    ]
    # The rotation needs a copy to work in: autograd may show the parts to others.
    merged = (_joined(parts, -1) if gather.rope is None else torch.cat(parts, -1).contiguous()).flatten(0, -2)
    _rotate(merged, pack, gather, backwards=True)
    return merged if merged.dtype == pack.weight.dtype else merged.to(pack.weight.dtype)  # after autocast


def _rotate(merged: Tensor, pack: _Pack, gather: Gather, backwards: bool) -> None:
    """Applies RoPE in place to the queries and keys among a pack's outputs."""
    if gather.rope is not None and pack.layers.start < 2:
        heads = sum(pack.sizes[: 2 - pack.layers.start]) // gather.rope.head_width
        kernels_for(merged.device).rotate(merged, heads, gather.rope, backwards)


def are_adjacent(parts: Sequence[Tensor], dim: int) -> bool:
    """Tells whether the tensors lie side by side in one buffer, so that they can be joined without a copy."""
    strides, storage, start = parts[0].stride(), parts[0].untyped_storage(), parts[0].storage_offset()
    for part in parts:
        if part.storage_offset() != start or part.stride() != strides or part.untyped_storage() is not storage:
            return False
        start += part.size(dim) * strides[dim]
    return True


def _merged_view(adjacent: Sequence[Tensor], dim: int) -> Tensor:
    shape = list(adjacent[0].shape)
    shape[dim] = sum(part.size(dim) for part in adjacent)
    return adjacent[0].as_strided(shape, adjacent[0].stride())


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return _merged_view(parts, dim) if are_adjacent(parts, dim) else torch.cat(list(parts), dim)
