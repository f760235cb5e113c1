"""Describes where a tensor's shards and a block's heads live. Cutting, export and checkpoints all read it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import torch
from deepspeed.checkpoint.affine import AffinePiece, ParamAffineMap
from torch import Tensor

from hf_autotp.errors import RefusalError

_MATMUL_ALIGNMENT = 8  # tensor cores fall back to slow kernels on other widths, and grouped matmuls refuse them
_SMALLEST_ALIGNED_SHARD = 256  # below this, even shares matter more than speed


def even_spans(total: int, parts: int) -> tuple[range, ...]:
    """Returns consecutive ranges that cover `total`, as equal as can be, the longer ones first."""
    size, longer = divmod(total, parts)
    edges = accumulate((size + (part < longer) for part in range(parts)), initial=0)
    return tuple(range(start, stop) for start, stop in pairwise(edges))


class Segment(NamedTuple):
    span: range  # in the full tensor
    rank: int
    start: int  # in that rank's shard


@dataclass(frozen=True)
class ShardSpec:
    """The sharding of one tensor: rank `r` holds the ranges `runs[r]` of dimension `dim`, one after the other.

    Two ranges are disjoint, or copies of each other. A rank has several only of a weight that fuses several layers.
    """

    dim: int
    runs: tuple[tuple[range, ...], ...]

    @classmethod
    def of(cls, spans: Iterable[range]) -> Self:
        """Returns the spec with one range of rows for each rank."""
        return cls(0, tuple((span,) for span in spans))

    @classmethod
    def even(cls, total: int, parts: int, align_from: int = _SMALLEST_ALIGNED_SHARD) -> Self:
        unit = _MATMUL_ALIGNMENT if total % _MATMUL_ALIGNMENT == 0 and total >= align_from * parts else 1
        return cls.of(even_spans(total // unit, parts)).scaled(unit)

    @classmethod
    def packed(cls, *sections: "ShardSpec") -> Self:
        """Returns the spec of a weight that is several weights, one below the other."""
        offsets = list(accumulate((section.total for section in sections), initial=0))
        runs = (
            tuple(range(at + span.start, at + span.stop) for at, run in zip(offsets, own, strict=False) for span in run)
            for own in zip(*(section.runs for section in sections), strict=True)
        )
        return cls(0, tuple(runs))

    @property
    def spans(self) -> tuple[range, ...]:
        """Returns each rank's range, in a spec that gives it only one."""
        return tuple(span for (span,) in self.runs)

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        """Returns the full tensor's parts in order, each with the first rank that holds it."""
        firsts = {
            segment.span: segment for rank in reversed(range(len(self.runs))) for segment in self._segments_of(rank)
        }
        return tuple(sorted(firsts.values(), key=lambda segment: segment.span.start))

    @property
    def total(self) -> int:
        return self.segments[-1].span.stop

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(sum(map(len, run)) for run in self.runs)

    @property
    def has_duplicates(self) -> bool:
        return sum(self.sizes) > self.total

    def first_holder(self, rank: int) -> int:
        """Returns the first rank that holds the same shard as `rank`."""
        return self.runs.index(self.runs[rank])

    def scaled(self, width: int) -> Self:
        """Returns the same spec for units (heads, say) that are each `width` features wide."""
        runs = (tuple(range(span.start * width, span.stop * width) for span in run) for run in self.runs)
        return type(self)(self.dim, tuple(runs))

    def in_units_of(self, width: int) -> Self:
        """Undoes `scaled`. `width` must divide each edge."""
        runs = (tuple(range(span.start // width, span.stop // width) for span in run) for run in self.runs)
        return type(self)(self.dim, tuple(runs))

    def along(self, dim: int) -> Self:
        return type(self)(dim, self.runs)

    def shape_with(self, shape: Sequence[int], size: int) -> tuple[int, ...]:
        resized = list(shape)
        resized[self.dim] = size
        return tuple(resized)

    def views(self, full: Tensor, rank: int) -> list[Tensor]:
        return [full.narrow(self.dim, span.start, len(span)) for span in self.runs[rank]]

    def cut(self, full: Tensor, rank: int) -> Tensor:
        """Returns one rank's part. It is a view if that is one range."""
        first, *others = self.views(full, rank)
        return torch.cat([first, *others], self.dim) if others else first

    def join(self, shards: Sequence[Tensor]) -> Tensor:
        return torch.cat([shards[rank].narrow(self.dim, at, len(span)) for span, rank, at in self.segments], self.dim)

    def affine_map(self, full_shape: Sequence[int]) -> ParamAffineMap:
        """Returns this spec in the terms of DeepSpeed's universal checkpoints."""
        full = torch.empty(full_shape, device="meta")
        shards = [full.new_empty(self.shape_with(full_shape, size)) for size in self.sizes]

        def affine(segment: Segment) -> AffinePiece:
            source = full.narrow(self.dim, segment.span.start, len(segment.span))
            target = shards[segment.rank].narrow(self.dim, segment.start, len(segment.span))
            holders = [holder for holder, run in enumerate(self.runs) if segment.span in run]
            return AffinePiece(
                source.shape,
                source.storage_offset(),
                source.stride(),
                target.storage_offset(),
                target.stride(),
                holders,
            )

        segments = {rank: list(map(affine, self._segments_of(rank))) for rank in range(len(shards))}
        return ParamAffineMap(full_shape, {rank: shard.shape for rank, shard in enumerate(shards)}, segments)

    def _segments_of(self, rank: int) -> list[Segment]:
        starts = accumulate(map(len, self.runs[rank]), initial=0)
        return [Segment(span, rank, start) for span, start in zip(self.runs[rank], starts, strict=False)]


@dataclass(frozen=True)
class Heads:
    """Each rank's query and key-value heads. Every query head sits with the key-value head that it reads."""

    query: ShardSpec
    key_value: ShardSpec

    def queries_per_key_value(self, rank: int) -> int:
        return self.query.sizes[rank] // self.key_value.sizes[rank]

    def grouped(self) -> ShardSpec:
        """Returns the spec of a fused weight in which each key and value head follow the query heads that read them."""
        readers = self.query.total // self.key_value.total
        if not self.key_value.has_duplicates:
            return self.key_value.scaled(readers + 2)
        runs = []
        for queries, (head,) in zip(self.query.spans, self.key_value.spans, strict=True):
            end = (head + 1) * (readers + 2)
            runs.append((range(queries.start + 2 * head, queries.stop + 2 * head), range(end - 2, end)))
        return ShardSpec(0, tuple(runs))


def split_heads(query_heads: int, key_value_heads: int, tp_size: int) -> Heads:
    """Divides the key-value heads among the ranks.

    With more ranks than those, several replicate one and divide its query heads.
    """
    if tp_size > query_heads:
        raise RefusalError(
            f"autotp_size={tp_size} is more than the model's {query_heads} attention heads, so some ranks would have "
            f"none. Use an autotp_size of at most {query_heads}; the other ranks then add data parallelism."
        )
    readers = query_heads // key_value_heads
    if tp_size <= key_value_heads:
        key_value = ShardSpec.of(even_spans(key_value_heads, tp_size))
        return Heads(key_value.scaled(readers), key_value)
    query_spans, key_value_spans = [], []
    for head, holders in enumerate(even_spans(tp_size, key_value_heads)):
        for span in even_spans(readers, len(holders)):
            query_spans.append(range(head * readers + span.start, head * readers + span.stop))
            key_value_spans.append(range(head, head + 1))
    return Heads(ShardSpec.of(query_spans), ShardSpec.of(key_value_spans))
