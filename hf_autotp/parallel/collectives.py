"""All communication inside the model. T tokens and H features, over a TP group of n ranks.

`enter_block`, in entry.py, is the mirror image of `leave_block`.

| Function         | Forward                           | Backward                          |
|------------------|-----------------------------------|-----------------------------------|
| `split_tokens`   | whole [T, H] -> shard [T/n, H]    | all-gather                        |
| `join_tokens`    | all-gather                        | own shard                         |
| `leave_block`    | reduce-scatter of partial [T, H]  | all-gather                        |
| `sum_parts`      | all-reduce                        | unchanged                         |
| `sum_gradient`   | unchanged                         | all-reduce                        |
| `join_features`  | all-gather along a layout         | own part                          |
| `share_features` | all-gather along a layout         | own part of the all-reduce        |

Rows and positions are flattened into one token axis, so a shard is contiguous and any batch shape will do. Zero
tokens pad that axis to a multiple of n; they are dropped again before attention and so get no gradient.
Nothing here writes to its input, which another branch of the graph may share.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions, ReduceScatterOptions
from torch.nn.functional import pad

from hf_autotp import _upstream
from hf_autotp.mesh import Group
from hf_autotp.plan.layout import Layout

PIECE_ELEMENTS = 2**21


def _by_overlap(kind: Any) -> dict[bool, Any]:
    options = {False: kind(), True: kind()}
    for is_overlapped, each in options.items():
        each.asyncOp = is_overlapped
    return options


_GATHER, _SCATTER = _by_overlap(AllgatherOptions), _by_overlap(ReduceScatterOptions)


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    if group.size > 1:
        dist.all_reduce(total, group=group.devices)
    return total


def all_gather(tensor: Tensor, group: Group) -> Tensor:
    """[...] on each rank -> [n, ...]"""
    gathered = tensor.new_empty(group.size, *tensor.shape)
    _upstream.all_gather_into(gathered.view(-1), tensor.contiguous().view(-1), group=group.devices)
    return gathered


def all_gather_uneven(shard: Tensor, dim: int, sizes: Sequence[int], group: Group) -> list[Tensor]:
    """Every rank's shard, where rank `r` has `sizes[r]` entries along `dim`."""
    if missing := max(sizes) - shard.size(dim):
        shard = pad(shard.movedim(dim, -1), (0, missing)).movedim(-1, dim)
    return [part.narrow(dim, 0, size) for part, size in zip(all_gather(shard, group), sizes, strict=True)]


def gather_whole(shard: Tensor, layout: Layout, group: Group) -> Tensor:
    return layout.join(all_gather_uneven(shard, layout.dim, layout.sizes, group))


def gather_in_pieces(shard: Tensor, layout: Layout, group: Group) -> Iterator[Tensor]:
    """`gather_whole` a few rows at a time: twice a whole embedding can be a third of a small model."""
    rows = max(1, PIECE_ELEMENTS // prod(layout.shape_with(shard.shape, layout.total)[1:]))
    if layout.dim > 0:
        yield from (gather_whole(piece, layout, group) for piece in shard.split(rows))
        return
    for span, holder, first in layout.pieces:
        for start in range(first, first + len(span), rows):
            count = min(rows, first + len(span) - start)
            piece = shard[start : start + count] if holder == group.rank else shard.new_empty(count, *shard.shape[1:])
            dist.broadcast(piece, group.ranks[holder], group=group.devices)
            yield piece


def _padded_shards(whole: Tensor, group: Group) -> Tensor:
    """[..., H] -> [n, T/n, H]"""
    width, ranks = whole.size(-1), group.size
    if missing := -(whole.numel() // width) % ranks:
        whole = pad(whole.reshape(-1, width), (0, 0, 0, missing))
    return whole.contiguous().view(ranks, -1, width)


def _own_tokens(whole: Tensor, group: Group) -> Tensor:
    # A copy, because a view would keep the whole tensor alive.
    return _padded_shards(whole, group).narrow_copy(0, group.rank, 1)


def reduce_scatter_tokens(part: Tensor, group: Group, overlap: ExitStack | None = None) -> Tensor:
    """[..., H] on each rank -> this rank's tokens of their sum, [1, T/n, H]"""
    shards = _padded_shards(part, group)
    shard = shards.narrow_copy(0, 0, 1) if group.is_simulated else shards.new_empty(1, *shards.shape[1:])
    _finish(_upstream.group_reduce_scatter(group.devices, shard, shards, _SCATTER[overlap is not None]), overlap)
    return shard


def all_gather_tokens(shard: Tensor, shape: Sequence[int], group: Group, overlap: ExitStack | None = None) -> Tensor:
    """[1, T/n, H] on each rank -> `shape`, without the padding"""
    _, tokens, width = shard.shape
    shards = shard.new_empty(group.size, tokens, width)
    _finish(
        _upstream.group_all_gather(group.devices, shards, shard.contiguous(), _GATHER[overlap is not None]), overlap
    )
    return (shards if shards.numel() == prod(shape) else shards.view(-1)[: prod(shape)]).view(shape)


def _finish(work: dist.Work | None, overlap: ExitStack | None) -> None:
    """With `overlap`, a collective has a stream of its own, and its result may be read once that stack has closed."""
    if work is None:  # it is on the current stream
        return
    if overlap is None:
        work.wait()
    else:
        overlap.callback(work.wait)


class _Exchange(torch.autograd.Function):
    """Applies one function to a tensor and another to its gradient."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.exchange_gradient = backward
        return forward(tensor).detach()  # detached, or autograd would forbid later in-place changes to a view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.exchange_gradient(gradient), None, None


_exchange = torch.compiler.disable(_Exchange.apply)


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def split_tokens(whole: Tensor, group: Group) -> Tensor:
    return _exchange(
        whole, partial(_own_tokens, group=group), partial(all_gather_tokens, shape=whole.shape, group=group)
    )


def join_tokens(shard: Tensor, shape: Sequence[int], group: Group) -> Tensor:
    return _exchange(shard, partial(all_gather_tokens, shape=shape, group=group), partial(_own_tokens, group=group))


def leave_block(part: Tensor, group: Group) -> Tensor:
    gather = partial(all_gather_tokens, shape=part.shape, group=group)
    return _exchange(part, partial(reduce_scatter_tokens, group=group), gather)


def sum_parts(part: Tensor, group: Group) -> Tensor:
    return _exchange(part, partial(all_reduce, group=group), _unchanged)


def sum_gradient(whole: Tensor, group: Group) -> Tensor:
    return _exchange(whole, _unchanged, partial(all_reduce, group=group))


def join_features(shard: Tensor, layout: Layout, group: Group) -> Tensor:
    return _exchange(shard, partial(gather_whole, layout=layout, group=group), partial(layout.cut, rank=group.rank))


def share_features(shard: Tensor, layout: Layout, group: Group) -> Tensor:
    """`join_features` for a whole of which each rank goes on to use a part."""
    is_read = layout.first_holder(group.rank) == group.rank  # the gather takes nothing from a later copy
    gather = partial(gather_whole, layout=layout, group=group)
    return _exchange(shard, gather, lambda gradient: layout.cut(all_reduce(gradient, group), group.rank) * is_read)
