"""All communication inside the model. T tokens and H features, over a TP group of n ranks.

matmul/sequence.py has the forms of the two sequence-parallel collectives that are fused with a layer, and routing.py
those of the all-to-all around dealt experts.

| Function                            | Forward                          | Backward                   |
|-------------------------------------|----------------------------------|----------------------------|
| `scatter_to_sequence_region`        | full [T, H] -> shard [T/n, H]    | all-gather                 |
| `gather_from_sequence_region`       | all-gather                       | own shard                  |
| `reduce_scatter_to_sequence_region` | reduce-scatter of partial [T, H] | all-gather                 |
| `all_gather_sequence`               | all-gather                       | reduce-scatter             |
| `reduce_from_tp_region`             | all-reduce                       | unchanged                  |
| `copy_to_tp_region`                 | unchanged                        | all-reduce                 |
| `gather_from_tp_region`             | all-gather along a spec          | own part                   |
| `all_gather_features`               | all-gather along a spec          | own part of the all-reduce |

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
from hf_autotp.sharding.spec import ShardSpec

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
        dist.all_reduce(total, group=group.device_group)
    return total


def all_gather(tensor: Tensor, group: Group) -> Tensor:
    """Stacks the ranks' tensors: [...] on each -> [n, ...]."""
    if group.size == 1:
        return tensor[None]
    gathered = tensor.new_empty(group.size, *tensor.shape)
    _upstream.all_gather_into(gathered.view(-1), tensor.contiguous().view(-1), group=group.device_group)
    return gathered


def all_gather_uneven(shard: Tensor, dim: int, sizes: Sequence[int], group: Group) -> list[Tensor]:
    """Returns every rank's shard, where rank `r` has `sizes[r]` entries along `dim`."""
    if missing := max(sizes) - shard.size(dim):
        shard = pad(shard.movedim(dim, -1), (0, missing)).movedim(-1, dim)
    return [part.narrow(dim, 0, size) for part, size in zip(all_gather(shard, group), sizes, strict=True)]


def gather_full(shard: Tensor, spec: ShardSpec, group: Group) -> Tensor:
    return spec.join(all_gather_uneven(shard, spec.dim, spec.sizes, group))


def gather_in_pieces(shard: Tensor, spec: ShardSpec, group: Group) -> Iterator[Tensor]:
    """Runs `gather_full` a few rows at a time: twice a full embedding can be a third of a small model."""
    rows = max(1, PIECE_ELEMENTS // prod(spec.shape_with(shard.shape, spec.total)[1:]))
    if spec.dim > 0:
        yield from (gather_full(piece, spec, group) for piece in shard.split(rows))
        return
    for span, holder, first in spec.segments:
        for start in range(first, first + len(span), rows):
            count = min(rows, first + len(span) - start)
            piece = shard[start : start + count] if holder == group.rank else shard.new_empty(count, *shard.shape[1:])
            dist.broadcast(piece, group.ranks[holder], group=group.device_group)
            yield piece


def _padded(full: Tensor, group: Group) -> Tensor:
    """Returns a contiguous tensor [..., H] whose tokens the ranks can share equally."""
    width = full.size(-1)
    missing = -(full.numel() // width) % group.size
    return pad(full.reshape(-1, width), (0, 0, 0, missing)) if missing else full.contiguous()


def own_tokens(full: Tensor, group: Group) -> Tensor:
    """Returns this rank's tokens, with no communication: [..., H] -> [1, T/n, H]."""
    # A copy, because a view would keep the full tensor alive.
    return _padded(full, group).view(group.size, -1, full.size(-1)).narrow(0, group.rank, 1).clone()


def split_into_pieces(full: Tensor, length: int, group: Group) -> Sequence[Tensor]:
    """Returns views [n, t, F] of [T, F], each with the next `length` tokens of every rank's shard."""
    return _padded(full, group).view(group.size, -1, full.size(-1)).split(length, 1)


def join_pieces(pieces: Sequence[Tensor], tokens: int, group: Group) -> Tensor:
    """Puts pieces [n t, ...] that were gathered one by one in order, and drops the padding: [T, ...]."""
    full = torch.cat([piece.unflatten(0, (group.size, -1)) for piece in pieces], 1).flatten(0, 1)
    return full if len(full) == tokens else full[:tokens]


def reduce_scatter_tokens(part: Tensor, group: Group) -> Tensor:
    """Returns this rank's tokens of the ranks' sum: [..., H] on each -> [1, T/n, H]."""
    return reduce_scatter_rows(_padded(part, group).view(-1, part.size(-1)), group)[None]


def all_gather_tokens(shard: Tensor, shape: Sequence[int], group: Group) -> Tensor:
    """Joins the ranks' tokens and drops the padding: [1, T/n, H] on each -> `shape`."""
    full = all_gather_rows(shard[0], group)
    return (full if full.numel() == prod(shape) else full.view(-1)[: prod(shape)]).view(shape)


def reduce_scatter_rows(
    part: Tensor, group: Group, overlap: ExitStack | None = None, out: Tensor | None = None
) -> Tensor:
    """Returns this rank's rows of the ranks' sum: a contiguous [T, H] on each -> [T/n, H]."""
    shard = part.new_empty(part.size(0) // group.size, part.size(1)) if out is None else out
    if group.leaves_scatters_unwritten:
        shard.copy_(part[: shard.size(0)])
    _finish(_upstream.group_reduce_scatter(group.device_group, shard, part, _SCATTER[overlap is not None]), overlap)
    return shard


def all_gather_rows(shard: Tensor, group: Group, overlap: ExitStack | None = None) -> Tensor:
    """Joins the ranks' rows: [T/n, H] on each -> [T, H]."""
    full = shard.new_empty(shard.size(0) * group.size, shard.size(1))
    options = _GATHER[overlap is not None]
    _finish(_upstream.group_all_gather(group.device_group, full, shard.contiguous(), options), overlap)
    return full


def all_to_all(rows: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
    """Sends each rank its count of consecutive rows, and joins those that come from each in rank order."""
    result = (rows.new_zeros if group.is_simulated else rows.new_empty)(sum(received), rows.size(1))
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group.device_group)
    return result


def _finish(work: dist.Work | None, overlap: ExitStack | None) -> None:
    """Waits for a collective.

    With `overlap` it has a CUDA stream of its own, and is waited for when that stack closes.
    """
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


exchange = torch.compiler.disable(_Exchange.apply)


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def scatter_to_sequence_region(full: Tensor, group: Group) -> Tensor:
    return exchange(full, partial(own_tokens, group=group), partial(all_gather_tokens, shape=full.shape, group=group))


def gather_from_sequence_region(shard: Tensor, shape: Sequence[int], group: Group) -> Tensor:
    return exchange(shard, partial(all_gather_tokens, shape=shape, group=group), partial(own_tokens, group=group))


def reduce_scatter_to_sequence_region(part: Tensor, group: Group) -> Tensor:
    gather = partial(all_gather_tokens, shape=part.shape, group=group)
    return exchange(part, partial(reduce_scatter_tokens, group=group), gather)


def all_gather_sequence(shard: Tensor, shape: Sequence[int], group: Group) -> Tensor:
    """Gathers tokens like `gather_from_sequence_region`, for a result of which each rank makes its own use."""
    gather = partial(all_gather_tokens, shape=shape, group=group)
    return exchange(shard, gather, partial(reduce_scatter_tokens, group=group))


def reduce_from_tp_region(part: Tensor, group: Group) -> Tensor:
    return exchange(part, partial(all_reduce, group=group), _unchanged)


def copy_to_tp_region(full: Tensor, group: Group) -> Tensor:
    return exchange(full, _unchanged, partial(all_reduce, group=group))


def gather_from_tp_region(shard: Tensor, spec: ShardSpec, group: Group) -> Tensor:
    return exchange(shard, partial(gather_full, spec=spec, group=group), partial(spec.cut, rank=group.rank))


def all_gather_features(shard: Tensor, spec: ShardSpec, group: Group) -> Tensor:
    """Gathers features like `gather_from_tp_region`, for a result of which each rank goes on to use a part."""
    is_read = spec.first_holder(group.rank) == group.rank  # the gather takes nothing from a later replica
    gather = partial(gather_full, spec=spec, group=group)
    return exchange(shard, gather, lambda gradient: spec.cut(all_reduce(gradient, group), group.rank) * is_read)
