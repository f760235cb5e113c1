"""The work at the two ends of a block, for one call. Its T tokens are padded to a multiple of the n ranks.

Of a pack's adapters, the matrix that all ranks hold works on a rank's own tokens. So each token has one dropout mask,
and a pack has one further collective in each pass, of only R features:

    columns:  [T/n, H] -> dropout -> A -> all-gather [T, R] -> B, cut by rows
    row:      [T, I/n] -> dropout -> A, cut by columns -> reduce-scatter [T/n, r] -> B
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hf_autotp._upstream import version_of
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_gather_rows, reduce_scatter_rows
from hf_autotp.parallel.matmul.backlog import Backlog, backlog_for, weight_gradients
from hf_autotp.parallel.matmul.overlap import (
    all_gather_and_matmul,
    all_gather_matmul,
    give_head_start,
    matmul_reduce_scatter,
)
from hf_autotp.parallel.matmul.pack import Gradients, Pack
from hf_autotp.parallel.matmul.pieces import Sizes
from hf_autotp.parallel.matmul.products import input_gradient_of, output_of


class Source(NamedTuple):
    """The way in which backward has a block's input again."""

    kept: Tensor  # the shard itself, or the input of the norm that made it
    remake: Callable[[Tensor], Tensor] | None = None  # that norm
    keeps_full: bool = False  # in place of a second gather


class Columns:
    """A block's column-parallel layers, which read all ranks' tokens."""

    def __init__(self, pack: Pack, tokens: int, group: Group, source: Source) -> None:
        self.pack, self.group, self._remake = pack, group, source.remake
        self.keeps_full = source.keeps_full and pack.is_trained
        self.sizes = Sizes(tokens, pack.weights[0].size(1), pack.features, group.size)

    def to_keep(self, source: Source) -> Tensor | None:
        is_needed = self.pack.adapters is not None or (self.pack.is_trained and not self.keeps_full)
        return source.kept if is_needed else None

    def operand(self, shard: Tensor) -> Tensor:
        """Returns a shard [1, T/n, H] as the matrix to gather. Its norm may have cast it to FP8 already."""
        if self.pack.is_fp8 and hasattr(shard, "fp8") and version_of(shard) == 0:
            return shard.fp8
        return self.pack.operand(shard[0])

    def adapt(self, shard: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Returns the adapters' U [T, R], and their term of the output with the biases, for the matmul to add to."""
        if (adapters := self.pack.adapters) is None:
            return None, None
        projected = all_gather_rows(adapters.project(shard), self.group)
        return projected, output_of(projected, adapters.up, self.pack.bias())

    def backward(
        self, gradient: Tensor, kept: Tensor, projected: Tensor, full: Tensor | None, term: Tensor | None = None
    ) -> tuple[Tensor, Gradients]:
        """Returns the gradients of the shard and the parameters, from dY [T, O] and any other `term` of dX [T, H]."""
        pack, adapters = self.pack, self.pack.adapters
        gradients: Gradients = []
        operand = pack.operand(gradient)
        if not pack.is_trained:
            shard_gradient = self._backward_of_frozen(operand, term)
        elif (backlog := _backlog_of(pack, self.sizes)) is not None:
            shard_gradient = self._backward_with_backlog(backlog, operand, term, kept, full)
            gradients += [None] * len(pack.weights)
        else:
            shard_gradient, gradients = self._backward_at_once(operand, term, kept, full)
        gradients += pack.bias_gradients(gradient)
        if adapters is not None:
            part, up_gradients = adapters.up_backward(gradient, projected)
            own, masks = reduce_scatter_rows(part, self.group), adapters.masks_for(self.sizes.tokens)
            adapters.input_gradient(own, masks, add_to=shard_gradient)
            gradients += adapters.down_gradients(own, self.shard_from(kept)[0], masks) + up_gradients
        return shard_gradient, gradients

    def _backward_of_frozen(self, gradient: Tensor, term: Tensor | None) -> Tensor:
        if term is not None:
            return reduce_scatter_rows(input_gradient_of(gradient, self.pack.weight(), term), self.group)
        out = gradient.new_empty(self.sizes.tokens, self.sizes.width, dtype=self.pack.weights[0].dtype)
        return matmul_reduce_scatter(gradient, self.pack.weight(), self.sizes, self.group, out)

    def _backward_with_backlog(
        self, backlog: Backlog, gradient: Tensor, term: Tensor | None, kept: Tensor, full: Tensor | None
    ) -> Tensor:
        pack = self.pack
        if full is None:
            backlog.add_with_gather(pack.weights, pack.features, gradient, partial(self._regather, kept))
        else:
            backlog.add(pack.weights, pack.features, gradient, full)
        with ExitStack() as overlap:
            shard_gradient = reduce_scatter_rows(input_gradient_of(gradient, pack.weight(), term), self.group, overlap)
            backlog.work()
        return shard_gradient

    def _backward_at_once(
        self, gradient: Tensor, term: Tensor | None, kept: Tensor, full: Tensor | None
    ) -> tuple[Tensor, Gradients]:
        """Gathers X beside dX, and scatters dX beside dW."""
        with ExitStack() as overlap:
            full = self._regather(kept, overlap) if full is None else full
            part = input_gradient_of(gradient, self.pack.weight(), term)
        with ExitStack() as overlap:
            shard_gradient = reduce_scatter_rows(part, self.group, overlap)
            if self.sizes.is_long:
                give_head_start(part)
            return shard_gradient, list(weight_gradients(self.pack.weights, gradient, full))

    def _regather(self, kept: Tensor, overlap: ExitStack) -> Tensor:
        return all_gather_rows(self.operand(self.shard_from(kept)), self.group, overlap)

    def shard_from(self, kept: Tensor) -> Tensor:
        return kept if self._remake is None else self._remake(kept)


class Row:
    """A block's row-parallel layer, whose outputs the ranks sum.

    `finish` comes after the autograd function, so that a checkpoint's replay, which ends at the last save, skips it.
    """

    def __init__(self, pack: Pack, tokens: int, group: Group) -> None:
        self.pack, self.group = pack, group
        self.sizes = Sizes(tokens, pack.sizes[0], pack.features, group.size)
        self.needs_inputs = pack.is_trained or pack.adapters is not None  # in backward
        self._unfinished: list[tuple[Tensor, Tensor | None, Tensor]] = []

    def start(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the output [1, T/n, H], which `finish` will write, and the adapter's U [T/n, r]."""
        adapters, projected = self.pack.adapters, None
        if adapters is not None:
            projected = reduce_scatter_rows(adapters.project(inputs), self.group)
        output = inputs.new_empty(1, self.sizes.tokens, self.sizes.width, dtype=self.pack.weights[0].dtype)
        # Detached: the output's node holds this object, and after a replay that cycle would keep the whole layer.
        self._unfinished.append((inputs, projected, output.detach()))
        return output, projected

    @torch.no_grad()
    def finish(self) -> None:
        inputs, projected, output = self._unfinished.pop()
        out = matmul_reduce_scatter(self.pack.operand(inputs), self.pack.weight().T, self.sizes, self.group, output[0])
        if self.pack.adapters is not None and projected is not None:
            output_of(projected, self.pack.adapters.up, add_to=out)

    def abandon(self) -> None:
        """Takes the place of `finish` where the output is not needed."""
        self._unfinished.pop()

    def backward(self, shard_gradient: Tensor, projected: Tensor) -> tuple[Tensor, Callable[[Tensor], Gradients]]:
        """Returns dX [T, I/n], and a function that gives the parameters' gradients once it has X."""
        pack, group, adapters, term = self.pack, self.group, self.pack.adapters, None
        if adapters is not None:
            own, up_gradients = adapters.up_backward(shard_gradient, projected)
            low, masks = all_gather_rows(own, group), adapters.masks_for(self.sizes.tokens * group.size)
            term = adapters.input_gradient(low, masks)

        weight, shard_gradient, backlog = pack.weight(), pack.operand(shard_gradient), _backlog_of(pack, self.sizes)
        if backlog is not None:
            with ExitStack() as overlap:
                gradient = all_gather_rows(shard_gradient, group, overlap)
                backlog.work(starts_gather=True)
            input_gradient = input_gradient_of(gradient, weight, term)
        elif pack.is_trained:
            gradient, input_gradient = all_gather_and_matmul(shard_gradient, weight, self.sizes, group, term)
        else:
            input_gradient = all_gather_matmul(shard_gradient, weight, self.sizes, group, term)

        def parameter_gradients(inputs: Tensor) -> Gradients:
            gradients: Gradients = []
            if backlog is not None:
                backlog.add(pack.weights, pack.features, gradient, pack.operand(inputs))
                gradients.append(None)
            elif pack.is_trained:
                gradients += weight_gradients(pack.weights, gradient, pack.operand(inputs))
            if pack.has_bias:  # which is added outside
                gradients.append(None)
            if adapters is not None:
                gradients += adapters.down_gradients(low, inputs, masks) + up_gradients
            return gradients

        return input_gradient, parameter_gradients


def _backlog_of(pack: Pack, sizes: Sizes) -> Backlog | None:
    return backlog_for(pack.weights) if sizes.suits_backlog else None
