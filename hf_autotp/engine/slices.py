"""Works through gradients as if they lay end to end in one buffer, and never copies more than a slice of it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor

from hf_autotp import _upstream

SLICE_ELEMENTS = 2**26  # 256 MiB in fp32


def in_slices(tensors: Iterable[Tensor], elements: int | None = None) -> Iterator[list[Tensor]]:
    """Flat pieces of `tensors`, in order. Each list but the last has `elements` in all."""
    pieces: list[Tensor] = []
    room = elements = elements or SLICE_ELEMENTS
    for tensor in tensors:
        rest = tensor.reshape(-1)
        while rest.numel() >= room:
            yield [*pieces, rest[:room]]
            pieces, rest, room = [], rest[room:], elements
        if rest.numel():
            pieces.append(rest)
            room -= rest.numel()
    if pieces:
        yield pieces


def sum_in_place(gradients: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    for pieces in in_slices(gradients):
        flat = torch.cat(pieces)
        dist.all_reduce(flat, group=group)
        _unpack(flat, pieces)


def average_own_partition(gradients: Sequence[Tensor], group: dist.ProcessGroup, dtype: torch.dtype) -> None:
    """In place, for `gradients` that make one equal partition for each rank. They are sent as `dtype`."""
    rank, ranks = group.rank(), group.size()
    partitions = in_slices(gradients, sum(gradient.numel() for gradient in gradients) // ranks)
    for by_rank in zip(*(in_slices(partition, SLICE_ELEMENTS // ranks) for partition in partitions), strict=True):
        flat = torch.cat([*chain(*by_rank)]).to(dtype)
        mine = flat.chunk(ranks)[rank]
        _upstream.reduce_scatter_into(mine, flat, dist.ReduceOp.AVG, group)
        _unpack(mine, by_rank[rank])


def _unpack(flat: Tensor, pieces: list[Tensor]) -> None:
    _upstream.copy_each(pieces, flat.split_with_sizes([piece.numel() for piece in pieces]))
