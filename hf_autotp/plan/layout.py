"""The one description of where a tensor's parts live. Cutting, export and checkpoints all read it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import torch
from deepspeed.checkpoint.affine import AffinePiece, ParamAffineMap
from torch import Tensor

_MATMUL_ALIGNMENT = 8  # tensor cores fall back to slow kernels on other widths, and grouped matmuls refuse them
_SMALLEST_ALIGNED_SHARD = 256  # below this, even shares matter more than speed


def even_spans(total: int, parts: int) -> tuple[range, ...]:
    """Consecutive ranges that cover `total`, as equal as can be, the longer ones first."""
    size, longer = divmod(total, parts)
    edges = accumulate((size + (part < longer) for part in range(parts)), initial=0)
    return tuple(range(start, stop) for start, stop in pairwise(edges))


class Piece(NamedTuple):
    span: range  # in the whole tensor
    rank: int
    start: int  # in that rank's shard


@dataclass(frozen=True)
class Layout:
    """Rank `r` of a TP group holds the ranges `runs[r]` of dimension `dim`, one after the other.

    Two ranges are disjoint, or copies of each other. A rank has several only of a weight that fuses several layers.
    """

    dim: int
    runs: tuple[tuple[range, ...], ...]

    @classmethod
    def of(cls, spans: Iterable[range]) -> Self:
        """One range of rows for each rank."""
        return cls(0, tuple((span,) for span in spans))

    @classmethod
    def even(cls, total: int, parts: int, align_from: int = _SMALLEST_ALIGNED_SHARD) -> Self:
        unit = _MATMUL_ALIGNMENT if total % _MATMUL_ALIGNMENT == 0 and total >= align_from * parts else 1
        return cls.of(even_spans(total // unit, parts)).scaled(unit)

    @classmethod
    def packed(cls, *sections: "Layout") -> Self:
        """For a weight that is several weights, one below the other."""
        offsets = list(accumulate((section.total for section in sections), initial=0))
        runs = (
            tuple(range(at + span.start, at + span.stop) for at, run in zip(offsets, own, strict=False) for span in run)
            for own in zip(*(section.runs for section in sections), strict=True)
        )
        return cls(0, tuple(runs))

    @property
    def spans(self) -> tuple[range, ...]:
        """Each rank's range, in a layout that gives it only one."""
        return tuple(span for (span,) in self.runs)

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        """The whole tensor in order, each part with the first rank that holds it."""
        firsts = {piece.span: piece for rank in reversed(range(len(self.runs))) for piece in self._pieces_of(rank)}
        return tuple(sorted(firsts.values(), key=lambda piece: piece.span.start))

    @property
    def total(self) -> int:
        return self.pieces[-1].span.stop

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(sum(map(len, run)) for run in self.runs)

    @property
    def has_copies(self) -> bool:
        return sum(self.sizes) > self.total

    def first_holder(self, rank: int) -> int:
        """Of the shard that `rank` has."""
        return self.runs.index(self.runs[rank])

    def scaled(self, width: int) -> Self:
        """The same layout, when each unit (a head, say) is `width` features wide."""
        runs = (tuple(range(span.start * width, span.stop * width) for span in run) for run in self.runs)
        return type(self)(self.dim, tuple(runs))

    def along(self, dim: int) -> Self:
        return type(self)(dim, self.runs)

    def shape_with(self, shape: Sequence[int], size: int) -> tuple[int, ...]:
        resized = list(shape)
        resized[self.dim] = size
        return tuple(resized)

    def views(self, whole: Tensor, rank: int) -> list[Tensor]:
        return [whole.narrow(self.dim, span.start, len(span)) for span in self.runs[rank]]

    def cut(self, whole: Tensor, rank: int) -> Tensor:
        """One rank's part. It is a view if that is one range."""
        first, *others = self.views(whole, rank)
        return torch.cat([first, *others], self.dim) if others else first

    def join(self, shards: Sequence[Tensor]) -> Tensor:
        return torch.cat([shards[rank].narrow(self.dim, at, len(span)) for span, rank, at in self.pieces], self.dim)

    def affine_map(self, whole_shape: Sequence[int]) -> ParamAffineMap:
        """This layout in the terms of DeepSpeed's universal checkpoints."""
        whole = torch.empty(whole_shape, device="meta")
        shards = [whole.new_empty(self.shape_with(whole_shape, size)) for size in self.sizes]

        def affine(piece: Piece) -> AffinePiece:
            source = whole.narrow(self.dim, piece.span.start, len(piece.span))
            target = shards[piece.rank].narrow(self.dim, piece.start, len(piece.span))
            holders = [holder for holder, run in enumerate(self.runs) if piece.span in run]
            return AffinePiece(
                source.shape,
                source.storage_offset(),
                source.stride(),
                target.storage_offset(),
                target.stride(),
                holders,
            )

        pieces = {rank: list(map(affine, self._pieces_of(rank))) for rank in range(len(shards))}
        return ParamAffineMap(whole_shape, {rank: shard.shape for rank, shard in enumerate(shards)}, pieces)

    def _pieces_of(self, rank: int) -> list[Piece]:
        starts = accumulate(map(len, self.runs[rank]), initial=0)
        return [Piece(span, rank, start) for span, start in zip(self.runs[rank], starts, strict=False)]
