"""Finds each weight in ZeRO's flat buffers, and reads and writes a rank's fragment of its master copy and gradient.

Stages 1 and 2 put each parameter group's weights end to end, and give every DP rank one stretch of that. Stage 3
divides each weight among the DP ranks, and puts a rank's parts end to end, in one or more buffers for each group.
"""

from abc import ABC, abstractmethod
from itertools import accumulate
from math import ceil
from typing import Any, NamedTuple

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from hf_autotp import _upstream
from hf_autotp.engine.slices import slices_of
from hf_autotp.mesh import Group


class Fragment(NamedTuple):
    """The place of a DP rank's elements of a weight, in its buffer and in the flattened TP shard."""

    in_buffer: slice
    in_shard: slice


def partition_fragment(elements: int, dp_rank: int, dp_size: int) -> Fragment:
    """Returns the fragment in a weight's own ZeRO-3 partition, whose rest is padding."""
    size = ceil(elements / dp_size)
    return overlap(range(dp_rank * size, (dp_rank + 1) * size), range(elements))


def overlap(span: range, other: range) -> Fragment:
    """Returns what two spans have in common, counted from the start of each."""
    start = max(span.start, other.start)
    stop = max(start, min(span.stop, other.stop))
    return Fragment(slice(start - span.start, stop - span.start), slice(start - other.start, stop - other.start))


class Buffers(ABC):
    """A running ZeRO optimizer's buffers on one rank. It holds no tensor of theirs, since a restore may replace it."""

    def __init__(self, zero: Any) -> None:
        self.zero = zero
        self.buffer_of: dict[Tensor, int] = {}  # for each weight that is trained
        self.fragments: dict[Tensor, Fragment] = {}

    @property
    @abstractmethod
    def masters(self) -> list[Tensor]:
        """Returns the flat master weights, which are the optimizer's parameters."""

    @abstractmethod
    def rounded(self, buffer: int) -> Tensor:
        """Returns the model's own copy of a buffer's master weights."""

    @abstractmethod
    def gradient(self, weight: Tensor) -> Tensor:
        """Returns this rank's fragment of a step's complete gradient, which includes the loss scale."""

    @abstractmethod
    def set_gradient(self, weight: Tensor, fragment: Tensor) -> None: ...

    def master(self, weight: Tensor) -> Tensor:
        """Returns a view of this rank's fragment of a weight's master copy."""
        return self.masters[self.buffer_of[weight]].detach()[self.fragments[weight].in_buffer]

    def take_edits(self) -> None:
        """Copies what a script has changed in the model into the master weights. The others keep their last digits."""
        for buffer, masters in enumerate(self.masters):
            for span in slices_of(len(masters)):
                master = masters.detach()[span]
                rounded = self.rounded(buffer)[span].to(master.device)
                torch.where(master.to(rounded.dtype) == rounded, master, rounded, out=master)


class GroupBuffers(Buffers):
    """The buffers of ZeRO-1 and ZeRO-2."""

    def __init__(self, zero: Any, dp: Group) -> None:
        super().__init__(zero)
        self._dp_rank = dp.rank
        self._starts: dict[Tensor, int] = {}
        for buffer, weights in enumerate(zero.round_robin_bit16_groups):
            size = len(self.masters[buffer])
            own = range(dp.rank * size, (dp.rank + 1) * size)
            for weight, start in zip(weights, zero.round_robin_bit16_offsets[buffer], strict=True):
                self.buffer_of[weight], self._starts[weight] = buffer, start
                self.fragments[weight] = overlap(own, range(start, start + weight.numel()))

    @property
    def masters(self) -> list[Tensor]:
        return self.zero.single_partition_of_fp32_groups

    def rounded(self, buffer: int) -> Tensor:
        return self.zero.bit16_groups_flat[buffer].split(len(self.masters[buffer]))[self._dp_rank]

    def take_edits(self) -> None:
        for weight, start in self._starts.items():
            place = self.zero.bit16_groups_flat[self.buffer_of[weight]][start : start + weight.numel()]
            if weight.data_ptr() != place.data_ptr():  # the script has assigned to `.data`
                place.copy_(weight.detach().flatten())
        super().take_edits()

    def gradient(self, weight: Tensor) -> Tensor:
        return self._gradient_piece(weight).flatten()

    def set_gradient(self, weight: Tensor, fragment: Tensor) -> None:
        piece = self._gradient_piece(weight)
        piece.copy_(fragment.view(piece.shape))

    def _gradient_piece(self, weight: Tensor) -> Tensor:
        buffer, span = self.buffer_of[weight], self.fragments[weight].in_buffer
        if span.start == span.stop:
            return weight.new_empty(0)
        if self.zero.cpu_offload:
            get_accelerator().synchronize()  # the copy to the host may be under way
            return self.zero.single_partition_of_fp32_groups[buffer].grad[span]
        pieces = self.zero.averaged_gradients[buffer]  # a weight's fragment each, or padding
        starts = accumulate((piece.numel() for piece in pieces), initial=0)
        return next(piece for piece, start in zip(pieces, starts, strict=False) if start == span.start)


class PartitionBuffers(Buffers):
    """The buffers of ZeRO-3."""

    def __init__(self, zero: Any, dp: Group) -> None:
        super().__init__(zero)
        for buffer, weights in enumerate(zero.fp16_groups):
            start = 0
            for weight in weights:
                elements = _upstream.shape_of(weight).numel()
                in_partition, in_shard = partition_fragment(elements, dp.rank, dp.size)
                self.buffer_of[weight] = buffer
                self.fragments[weight] = Fragment(slice(start, start + in_partition.stop), in_shard)
                start += ceil(elements / dp.size)

    @property
    def masters(self) -> list[Tensor]:
        return self.zero.fp32_partitioned_groups_flat

    def rounded(self, buffer: int) -> Tensor:
        return self.zero.fp16_partitioned_groups_flat[buffer].detach()

    def gradient(self, weight: Tensor) -> Tensor:
        return self.zero.get_local_fp32_grad_for_param(weight)[: len(self.master(weight))]

    def set_gradient(self, weight: Tensor, fragment: Tensor) -> None:
        padding = len(_upstream.stored_partition_of(weight)) - len(fragment)
        self.zero.set_local_grad_for_param(torch.nn.functional.pad(fragment, (0, padding)), weight)
