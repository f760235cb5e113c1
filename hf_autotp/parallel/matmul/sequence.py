"""The autograd functions at the ends of a block under sequence parallelism. T tokens over a TP group of n ranks.

| Function                | Forward                                        | Backward                                |
|-------------------------|------------------------------------------------|-----------------------------------------|
| `all_gather_linear`     | all-gather [T/n, H], column-parallel layers    | reduce-scatter dX; all-gather X for dW  |
| `linear_reduce_scatter` | row-parallel layer, reduce-scatter to [T/n, H] | all-gather dY                           |
| `glu_mlp`               | both as one node, with a GLU between           | both, and the GLU again                 |

They keep only their shard of the input: the gathered one would undo sequence parallelism. A frozen weight needs none.

Of a pack's adapters, the matrix that all ranks hold works on a rank's own tokens. So each token has one dropout mask,
and a pack has one further collective in each pass, of only R features:

    columns:  [T/n, H] -> dropout -> A -> all-gather [T, R] -> B, cut by rows
    row:      [T, I/n] -> dropout -> A, cut by columns -> reduce-scatter [T/n, r] -> B
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_autotp.kernels.choice import kernels_for
from hf_autotp.kernels.variants import Activation, Rope
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_gather_tokens, reduce_scatter_tokens
from hf_autotp.parallel.matmul.backlog import accumulate, backlog_for
from hf_autotp.parallel.matmul.overlap import (
    all_gather_and_matmul,
    all_gather_matmul,
    give_head_start,
    matmul_reduce_scatter,
    sizes_of,
)
from hf_autotp.parallel.matmul.pack import Pack
from hf_autotp.parallel.matmul.products import input_gradient_of, joined, output_of, weight_gradient_of

LARGEST_PUT_OFF = 2**28  # values of [T, H]; in longer rows attention takes the time, and memory is short

Gradients = list[Tensor | None]  # of a pack's parameters


class Source(NamedTuple):
    """What backward needs to have a block's input again: that shard itself, or the input of the norm that made it."""

    kept: Tensor
    remake: Callable[[Tensor], Tensor] | None = None


class Gather(NamedTuple):
    """The way in which `all_gather_linear` gathers a block's input."""

    shape: Sequence[int]  # of the full input
    group: Group
    keeps_full_input: bool = False  # for backward, beside the shard
    rope: Rope | None = None  # to rotate the first two layers' outputs by


def all_gather_linear(shard: Tensor, source: Source, pack: Pack, gather: Gather) -> tuple[Tensor, ...]:
    """Gathers a shard [1, T/n, H], and returns the full input and the output of each layer that reads it."""
    return _AllGatherLinear.apply(shard, source, pack, gather, *pack.parameters)


def linear_reduce_scatter(inputs: Tensor, row: Pack, group: Group) -> Tensor:
    """Applies a row-parallel layer, and returns this rank's tokens of the ranks' sum: [..., I/n] -> [1, T/n, H]."""
    side, bias = _Row(row, group), row.biases[0]
    output = side.finish(_LinearReduceScatter.apply(inputs, side, *row.parameters))
    return output if bias is None else output + bias


def glu_mlp(shard: Tensor, source: Source, columns: Pack, row: Pack, activation: Activation, group: Group) -> Tensor:
    """Runs a gated MLP with no biases, [1, T/n, H] -> [1, T/n, H]. It keeps gate's and up's outputs."""
    sides = _Columns(columns, group, source.remake), _Row(row, group)
    output = _GluMlp.apply(shard, source, *sides, activation, *columns.parameters, *row.parameters)
    return sides[1].finish(output)


class _Columns:
    """One call of a block's column-parallel layers, on padded tokens."""

    def __init__(self, pack: Pack, group: Group, remake: Callable[[Tensor], Tensor] | None) -> None:
        self.pack, self.group, self.remake = pack, group, remake

    def start(self, shard: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Returns the adapters' U [T, R] and their term of the output, with the biases, for the matmul to add to."""
        if (adapters := self.pack.adapters) is None:
            return None, None
        projected = _gather(adapters.project(shard[0])[None], self.group)
        return projected, output_of(projected, adapters.up, self.pack.bias())

    def to_keep(self, source: Source) -> Tensor | None:
        return source.kept if self.pack.is_trained or self.pack.adapters is not None else None

    def backward(
        self,
        gradient: Tensor,
        kept: Tensor,
        projected: Tensor,
        full: Tensor | None = None,
        add_to: Tensor | None = None,
    ) -> tuple[Tensor, Gradients]:
        """Returns the gradients of the shard and the parameters, from dY [T, O] and any other term of dX [T, H]."""
        pack, group, adapters = self.pack, self.group, self.pack.adapters
        shard_gradient, gradients = self._base_backward(gradient, kept, full, add_to)
        if any(bias is not None and bias.requires_grad for bias in pack.biases):
            sums = gradient.sum(0).split_with_sizes(pack.sizes)
            gradients += [None if bias is None else each for bias, each in zip(pack.biases, sums, strict=True)]
        else:
            gradients += [None] * len(pack.biases)
        if adapters is not None:
            inputs = self._shard(kept)[0]
            term, up_gradients = adapters.up_backward(gradient, projected)
            own, masks = reduce_scatter_tokens(term, group)[0], adapters.masks_for(inputs.shape)
            adapters.input_gradient(own, masks, add_to=shard_gradient[0])
            gradients += [*adapters.down_gradients(own, inputs, masks), *up_gradients]
        return shard_gradient, gradients

    def _base_backward(
        self, gradient: Tensor, kept: Tensor, full: Tensor | None, add_to: Tensor | None
    ) -> tuple[Tensor, Gradients]:
        pack, group, weight = self.pack, self.group, self.pack.weight()
        out = gradient.new_empty(1, len(gradient) // group.size, weight.size(1))
        sizes, none = sizes_of(out, pack.features, group), _no_gradients(pack)
        if not pack.is_trained:
            if add_to is None:
                return matmul_reduce_scatter(gradient, weight, sizes, group, out), none
            return reduce_scatter_tokens(input_gradient_of(gradient, weight, add_to), group, out=out), none

        if (backlog := backlog_for(pack)) is not None and _may_put_off(out, pack, group):
            if full is None:
                backlog.add_with_gather(pack, gradient, lambda arrival: _gather(self._shard(kept), group, arrival))
            else:
                backlog.add(pack, gradient, full)
            with ExitStack() as overlap:
                reduce_scatter_tokens(input_gradient_of(gradient, weight, add_to), group, overlap, out)
                backlog.work()
            return out, none

        with ExitStack() as overlap:
            if full is None:
                full = _gather(self._shard(kept), group, overlap)
            term = input_gradient_of(gradient, weight, add_to)
        with ExitStack() as overlap:
            reduce_scatter_tokens(term, group, overlap, out)
            if sizes.is_long:
                give_head_start(term)
            return out, _weight_gradients(pack, gradient, full)

    def _shard(self, kept: Tensor) -> Tensor:
        return kept if self.remake is None else self.remake(kept)


class _Row:
    """One call of a block's row-parallel layer, on padded tokens.

    Its matmul comes after the autograd function, since a checkpoint's replay ends when the last tensor has been saved.
    """

    def __init__(self, pack: Pack, group: Group) -> None:
        self.pack, self.group = pack, group
        self._operands: list[Any] = []  # from `start` to `finish`

    def start(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the output, which `finish` will write, and the adapter's U [T/n, r]."""
        adapters, projected = self.pack.adapters, None
        if adapters is not None:
            projected = reduce_scatter_tokens(adapters.project(inputs), self.group)[0]
        self._operands = [inputs, projected]
        return inputs.new_empty(1, len(inputs) // self.group.size, self.pack.sizes[0]), projected

    def finish(self, output: Tensor) -> Tensor:
        (inputs, projected), self._operands, pack = self._operands, [], self.pack
        with torch.no_grad():
            sizes = sizes_of(output, pack.features, self.group)
            matmul_reduce_scatter(inputs, pack.weights[0].T, sizes, self.group, output)
            if pack.adapters is not None:
                output_of(projected, pack.adapters.up, add_to=output[0])
        return output

    def backward(self, shard_gradient: Tensor, projected: Tensor) -> tuple[Tensor, Callable[[Tensor], Gradients]]:
        """Returns dX [T, I/n], and a function that gives the parameters' gradients once it has X."""
        pack, group, adapters, term = self.pack, self.group, self.pack.adapters, None
        if adapters is not None:
            own, up_gradients = adapters.up_backward(shard_gradient[0], projected)
            low = _gather(own[None], group)
            masks = adapters.masks_for((len(low), pack.weights[0].size(1)))
            term = adapters.input_gradient(low, masks)

        weight, sizes = pack.weights[0], sizes_of(shard_gradient, pack.features, group)
        backlog = backlog_for(pack) if _may_put_off(shard_gradient, pack, group) else None
        if backlog is not None:
            with ExitStack() as overlap:
                gradient = _gather(shard_gradient, group, overlap)
                backlog.work(starts_gather=True)
            input_gradient = input_gradient_of(gradient, weight, term)
        elif pack.is_trained:
            gradient, input_gradient = all_gather_and_matmul(shard_gradient, weight, sizes, group, term)
        else:
            input_gradient = all_gather_matmul(shard_gradient, weight, sizes, group, term)

        def parameter_gradients(inputs: Tensor) -> Gradients:
            gradients = _no_gradients(pack)
            if backlog is not None:
                backlog.add(pack, gradient, inputs)
            elif pack.is_trained:
                gradients = _weight_gradients(pack, gradient, inputs)
            if adapters is None:
                return [*gradients, None]
            return [*gradients, None, *adapters.down_gradients(low, inputs, masks), *up_gradients]

        return input_gradient, parameter_gradients


class _AllGatherLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, source: Source, pack: Pack, gather: Gather, *_: Any) -> tuple[Tensor, ...]:
        columns, rows, tokens = _Columns(pack, gather.group, source.remake), gather.shape[:-1], prod(gather.shape[:-1])
        projected, term = columns.start(shard)
        full = _gather(shard, gather.group)
        merged = _unpadded(output_of(full, pack.weight(), pack.bias() if term is None else None, term), tokens)
        _rotate(merged, pack, gather.rope, backwards=False)
        keeps_full = gather.keeps_full_input and pack.is_trained
        # The weights are saved so that autograd notices a change of them.
        ctx.save_for_backward(columns.to_keep(source), projected, full if keeps_full else None, *pack.weights)
        ctx.columns, ctx.gather, ctx.padded_tokens = columns, gather, len(full)
        ctx.set_materialize_grads(False)  # the full input has a gradient only if something else reads it
        # Autograd would forbid in-place changes to the results of a plain split.
        projections = merged.view(*rows, -1).unsafe_split_with_sizes(pack.sizes, -1)
        return _unpadded(full, tokens).view(gather.shape), *projections

    @staticmethod
    def backward(ctx: Any, full_gradient: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        kept, projected, full, *_ = ctx.saved_tensors
        pack, gather = ctx.columns.pack, ctx.gather
        merged = _padded(_merge_gradients(gradients, pack, gather), ctx.padded_tokens)
        if full_gradient is not None:
            full_gradient = _padded(full_gradient.flatten(0, -2).clone(), ctx.padded_tokens)
        shard_gradient, parameter_gradients = ctx.columns.backward(merged, kept, projected, full, full_gradient)
        return shard_gradient, None, None, None, *parameter_gradients


class _LinearReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, row: _Row, *_: Any) -> Tensor:
        matrix = inputs.flatten(0, -2)
        output, projected = row.start(_padded(matrix, len(matrix) + -len(matrix) % row.group.size))
        is_needed = row.pack.is_trained or row.pack.adapters is not None
        ctx.save_for_backward(matrix if is_needed else None, projected, *row.pack.weights)
        ctx.row, ctx.shape = row, inputs.shape
        return output

    @staticmethod
    def backward(ctx: Any, shard_gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, projected, _ = ctx.saved_tensors
        input_gradient, parameter_gradients = ctx.row.backward(shard_gradient, projected)
        gradients = parameter_gradients(None if inputs is None else _padded(inputs, len(input_gradient)))
        return _unpadded(input_gradient, prod(ctx.shape[:-1])).view(ctx.shape), None, *gradients


class _GluMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shard: Tensor, source: Source, columns: _Columns, row: _Row, activation: Activation, *_: Any
    ) -> Tensor:
        pack, group = columns.pack, columns.group
        projected, term = columns.start(shard)
        both = all_gather_matmul(shard, pack.weight().T, sizes_of(shard, pack.features, group), group, term)
        output, row_projected = row.start(kernels_for(shard.device).glu(*both.chunk(2, 1), activation))
        ctx.save_for_backward(columns.to_keep(source), both, projected, row_projected, *pack.weights, *row.pack.weights)
        ctx.columns, ctx.row, ctx.activation = columns, row, activation
        return output

    @staticmethod
    def backward(ctx: Any, shard_gradient: Tensor) -> tuple[Tensor | None, ...]:
        kept, both, projected, row_projected, *_ = ctx.saved_tensors
        gradient, parameter_gradients = ctx.row.backward(shard_gradient, row_projected)
        gradient, product = kernels_for(both.device).glu_backward(gradient, *both.chunk(2, 1), ctx.activation)
        row_gradients = parameter_gradients(product)
        del parameter_gradients, product  # and with them dY
        shard_gradient, column_gradients = ctx.columns.backward(gradient, kept, projected)
        return shard_gradient, None, None, None, None, *column_gradients, *row_gradients


def _gather(shard: Tensor, group: Group, overlap: ExitStack | None = None) -> Tensor:
    """Gathers [1, T/n, H] -> [T, H], with the padding."""
    _, tokens, width = shard.shape
    return all_gather_tokens(shard, (tokens * group.size, width), group, overlap)


def _padded(matrix: Tensor, tokens: int) -> Tensor:
    return matrix if matrix.size(0) == tokens else pad(matrix, (0, 0, 0, tokens - len(matrix)))


def _unpadded(matrix: Tensor, tokens: int) -> Tensor:
    return matrix if matrix.size(0) == tokens else matrix[:tokens]


def _may_put_off(shard: Tensor, pack: Pack, group: Group) -> bool:
    return sizes_of(shard, pack.features, group).is_long and shard.numel() * group.size <= LARGEST_PUT_OFF


def _no_gradients(pack: Pack) -> Gradients:
    return [None] * len(pack.weights)


def _weight_gradients(pack: Pack, gradient: Tensor, inputs: Tensor) -> Gradients:
    """Computes dW now, and returns what autograd is to have of it."""
    if backlog_for(pack) is None:
        return list(weight_gradient_of(gradient, inputs).split_with_sizes(pack.sizes))
    accumulate(pack.weights, gradient, inputs)
    return _no_gradients(pack)


def _merge_gradients(gradients: Sequence[Tensor | None], pack: Pack, gather: Gather) -> Tensor:
    """Joins the gradients of a pack's outputs into [T, all their features]."""
    weight = pack.weights[0]
    parts = [
        weight.new_zeros(*gather.shape[:-1], size) if gradient is None else gradient
        for gradient, size in zip(gradients, pack.sizes, strict=True)
    ]
    # The rotation needs a copy to work in: autograd may show the parts to others.
    merged = (joined(parts, -1) if gather.rope is None else torch.cat(parts, -1).contiguous()).flatten(0, -2)
    _rotate(merged, pack, gather.rope, backwards=True)
    return merged if merged.dtype == weight.dtype else merged.to(weight.dtype)  # after autocast


def _rotate(merged: Tensor, pack: Pack, rope: Rope | None, backwards: bool) -> None:
    """Applies RoPE in place to the queries and keys among a pack's outputs."""
    if rope is not None:
        kernels_for(merged.device).rotate(merged, sum(pack.sizes[:2]) // rope.head_width, rope, backwards)
