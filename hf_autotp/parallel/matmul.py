"""The way into a block: one autograd function gathers the tokens and applies all the column layers that read them.

Separate linear layers would each keep the gathered input until backward, which would undo sequence parallelism, and
their input gradients would be summed in extra passes. Here only the shard is kept, and it is gathered again.
Layers whose weights are adjacent share one matmul, and in backward each collective runs beside a matmul.
Queries and keys can get their rotary embedding here too, in place.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from hf_autotp.kernels.choice import kernels_for
from hf_autotp.mesh import Group
from hf_autotp.parallel.adjacent import are_adjacent, joined, merged_view
from hf_autotp.parallel.collectives import all_gather_tokens, reduce_scatter_tokens
from hf_autotp.parallel.linear import ColumnParallelLinear


class Entry(NamedTuple):
    shape: Sequence[int]  # of the block's whole input
    group: Group
    keeps_full_input: bool = False  # for backward, in place of the shard
    tables: tuple[Tensor, Tensor] | None = None  # cos and sin, to turn the first two columns' outputs by


@torch.compiler.disable
def all_gather_linear(shard: Tensor, columns: Sequence[ColumnParallelLinear], entry: Entry) -> Tensor:
    """Shard [1, T/n, H] -> the block's whole input, carrying the shard and each column's output."""
    parameters = [parameter for column in columns for parameter in (column.weight, column.bias)]
    full, *projections = _AllGatherLinear.apply(shard, entry, *parameters)
    full.shard, full.projections = shard, dict(zip(columns, projections, strict=True))
    return full


class _AllGatherLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, entry: Entry, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        full = all_gather_tokens(shard, entry.shape, entry.group)
        ctx.entry, ctx.packs = entry, _packs(weights, biases)
        ctx.save_for_backward(full if entry.keeps_full_input else shard, *weights)
        ctx.set_materialize_grads(False)  # `full` itself has a gradient only if something else reads it
        projections: list[Tensor] = []
        for pack in ctx.packs:
            layers, weight, sizes = pack
            merged = linear(full, weight, None if biases[layers.start] is None else joined(biases[layers], 0))
            _rotate(merged, pack, entry, backwards=False)
            # Autograd would forbid in-place changes to the results of a plain split.
            projections += merged.unsafe_split_with_sizes(sizes, -1) if len(sizes) > 1 else [merged]
        return full, *projections

    @staticmethod
    def backward(ctx: Any, full_gradient: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        full, *_ = ctx.saved_tensors  # the weights are saved so that autograd notices a change of them
        needs_weight, needs_bias = ctx.needs_input_grad[2::2], ctx.needs_input_grad[3::2]
        entry, width = ctx.entry, full.size(-1)
        with ExitStack() as overlap:
            if any(needs_weight) and not entry.keeps_full_input:
                full = all_gather_tokens(full, entry.shape, entry.group, overlap)
            merged = [_merge_gradients(gradients[pack.layers], pack, entry) for pack in ctx.packs]
            total = None if full_gradient is None else full_gradient.reshape(-1, width).clone()  # [T, H]
            for pack, gradient in zip(ctx.packs, merged, strict=True):
                total = gradient.mm(pack.weight) if total is None else total.addmm_(gradient, pack.weight)

        weight_gradients: list[Tensor | None] = [None] * len(gradients)
        bias_gradients = weight_gradients.copy()
        with ExitStack() as overlap:
            shard_gradient = None if total is None else reduce_scatter_tokens(total, entry.group, overlap)
            for (layers, _, sizes), gradient in zip(ctx.packs, merged, strict=True):
                if any(needs_weight[layers]):
                    weight_gradients[layers] = gradient.T.mm(full.view(-1, width)).split_with_sizes(sizes)
                if any(needs_bias[layers]):
                    bias_gradients[layers] = gradient.sum(0).split_with_sizes(sizes)
        return shard_gradient, None, *chain(*zip(weight_gradients, bias_gradients, strict=True))


class _Pack(NamedTuple):
    """Layers that share a matmul."""

    layers: slice
    weight: Tensor
    sizes: list[int]  # each layer's output features


def _packs(weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[_Pack]:
    """One for all layers, or else one for each."""
    sizes = [weight.size(0) for weight in weights]
    if len({bias is None for bias in biases}) == 1 and are_adjacent(weights, 0):
        return [_Pack(slice(0, len(weights)), merged_view(weights, 0), sizes)]
    return [_Pack(slice(index, index + 1), weights[index], [size]) for index, size in enumerate(sizes)]


def _merge_gradients(gradients: Sequence[Tensor | None], pack: _Pack, entry: Entry) -> Tensor:
    """Of a pack's outputs -> [T, all their features]"""
    parts = [
        pack.weight.new_zeros(*entry.shape[:-1], size) if gradient is None else gradient
        for gradient, size in zip(gradients, pack.sizes, strict=True)
    ]
    # The rotation needs a copy to work in: autograd may show the parts to others.
    merged = (joined(parts, -1) if entry.tables is None else torch.cat(parts, -1).contiguous()).flatten(0, -2)
    _rotate(merged, pack, entry, backwards=True)
    return merged if merged.dtype == pack.weight.dtype else merged.to(pack.weight.dtype)  # after autocast


def _rotate(merged: Tensor, pack: _Pack, entry: Entry, backwards: bool) -> None:
    """The queries and keys among a pack's outputs, in place."""
    if entry.tables is not None and pack.layers.start < 2:
        heads = sum(pack.sizes[: 2 - pack.layers.start]) // entry.tables[0].size(-1)
        kernels_for(merged.device).rotate(merged, heads, *entry.tables, backwards)
