"""The one description of where a tensor's parts live. Cutting, export and checkpoints all read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import torch
from deepspeed.checkpoint.affine import AffinePiece, ParamAffineMap
from torch import Tensor


def even_spans(total: int, parts: int) -> tuple[range, ...]:
    """Consecutive ranges that cover `total`, as equal as can be, the longer ones first."""
    size, longer = divmod(total, parts)
    edges = accumulate((size + (part < longer) for part in range(parts)), initial=0)
    return tuple(range(start, stop) for start, stop in pairwise(edges))


@dataclass(frozen=True)
class Layout:
    """Rank `r` of a TP group holds `spans[r]` of dimension `dim`. Two spans are disjoint, or copies of each other."""

    dim: int
    spans: tuple[range, ...]

    @property
    def total(self) -> int:
        return self.spans[-1].stop

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(len(span) for span in self.spans)

    @property
    def has_copies(self) -> bool:
        return sum(self.sizes) > self.total

    def is_first_copy(self, rank: int) -> bool:
        return self.spans.index(self.spans[rank]) == rank

    def scaled(self, width: int) -> Self:
        """The same layout, when each unit (a head, say) is `width` features wide."""
        return type(self)(self.dim, tuple(range(span.start * width, span.stop * width) for span in self.spans))

    def along(self, dim: int) -> Self:
        return type(self)(dim, self.spans)

    def shape_with(self, shape: Sequence[int], size: int) -> tuple[int, ...]:
        resized = list(shape)
        resized[self.dim] = size
        return tuple(resized)

    def cut(self, whole: Tensor, rank: int) -> Tensor:
        """A view of one rank's part."""
        return whole.narrow(self.dim, self.spans[rank].start, len(self.spans[rank]))

    def join(self, shards: Sequence[Tensor]) -> Tensor:
        return torch.cat([shard for rank, shard in enumerate(shards) if self.is_first_copy(rank)], self.dim)

    def affine_map(self, whole_shape: Sequence[int]) -> ParamAffineMap:
        """This layout in the terms of DeepSpeed's universal checkpoints."""
        whole = torch.empty(whole_shape, device="meta")
        shapes, pieces = {}, {}
        for rank, span in enumerate(self.spans):
            part = self.cut(whole, rank)
            holders = [holder for holder, held in enumerate(self.spans) if held == span]
            dense_strides = whole.new_empty(part.shape).stride()
            shapes[rank] = part.shape
            pieces[rank] = [AffinePiece(part.shape, part.storage_offset(), part.stride(), 0, dense_strides, holders)]
        return ParamAffineMap(whole_shape, shapes, pieces)
