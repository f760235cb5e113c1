"""Runs a collective beside the matmul that needs it, or that it needs. T tokens, padded, over n ranks.

    all-gather, matmul:      wire    [0][  1  ]             matmul, reduce-scatter:  matmul  [  1  ][0]
                             matmul     [  0  ][    1    ]                           wire           [1][0]

A piece has the same few tokens of each rank's shard. Its product goes straight to those tokens' places in the result.
FP8 has no batched matmul for that, so its gathers come in one piece, and its scatters copy each piece's input.
"""

from contextlib import ExitStack

import torch
from torch import Tensor

from hf_autotp import _upstream
from hf_autotp._contract import Speedup, is_available
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_gather_rows, reduce_scatter_rows
from hf_autotp.parallel.matmul.pieces import Sizes, gather_overlap, scatter_overlap
from hf_autotp.parallel.matmul.products import Matrix, product_of

_HEAD_START = 25_000  # cycles, or some 15 microseconds


def give_head_start(tensor: Tensor) -> None:
    """Lets a collective that has just been started reach the GPU first. A matmul would keep all the SMs from it."""
    if is_available(Speedup.HEAD_START) and tensor.is_cuda:
        _upstream.pause_stream(_HEAD_START)


def all_gather_matmul(shard: Tensor, matrix: Matrix, sizes: Sizes, group: Group, add_to: Tensor | None) -> Tensor:
    """Returns the product of all ranks' tokens and a matrix: [T/n, H] and [H, O] -> [T, O].

    It is added in place to `add_to` if that is given.
    """
    pieces = gather_overlap(sizes).pieces
    if len(pieces) == 1 or not isinstance(matrix, Tensor):
        return all_gather_and_matmul(shard, matrix, sizes, group, add_to)[1]
    product = shard.new_empty(sizes.tokens * group.size, matrix.size(1)) if add_to is None else add_to
    by_rank, matrices = product.view(group.size, sizes.tokens, -1), matrix.expand(group.size, -1, -1)
    gathered, beta = all_gather_rows(shard[pieces[0]], group), int(add_to is not None)
    # Each gather starts just before a matmul. One that was queued earlier would find no free SM when its turn came.
    for piece, following in zip(pieces, [*pieces[1:], None], strict=True):
        with ExitStack() as overlap:
            inputs = gathered.view(group.size, -1, sizes.width)
            if following is not None:
                gathered = all_gather_rows(shard[following], group, overlap)
                give_head_start(gathered)
            by_rank[:, piece].baddbmm_(inputs, matrices, beta=beta)
    return product


def all_gather_and_matmul(
    shard: Tensor, matrix: Matrix, sizes: Sizes, group: Group, add_to: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns all ranks' tokens [T, H], and what `all_gather_matmul` does."""
    if gather_overlap(sizes, in_one_piece=True).is_none:
        full = all_gather_rows(shard, group)
        return full, product_of(full, matrix, add_to)
    tokens = sizes.tokens * group.size
    product = shard.new_empty(tokens, matrix.size(1), dtype=matrix.dtype) if add_to is None else add_to

    def multiply(inputs: Tensor, out: Tensor) -> None:
        product_of(inputs, matrix, None if add_to is None else out, out)

    own = slice(sizes.tokens * group.rank, sizes.tokens * (group.rank + 1))
    with ExitStack() as overlap:
        full = all_gather_rows(shard, group, overlap)
        give_head_start(full)
        multiply(shard, product[own])
    for others in slice(0, own.start), slice(own.stop, tokens):
        if others.stop > others.start:
            multiply(full[others], product[others])
    return full, product


def matmul_reduce_scatter(inputs: Tensor, matrix: Matrix, sizes: Sizes, group: Group, out: Tensor) -> Tensor:
    """Writes this rank's tokens of the sum of the ranks' products to `out`: [T, I] and [I, H] -> [T/n, H]."""
    pieces = scatter_overlap(sizes).pieces
    if len(pieces) == 1:
        return reduce_scatter_rows(product_of(inputs, matrix), group, out=out)
    by_rank = inputs.unflatten(0, (group.size, -1))
    with ExitStack() as overlap:
        for piece in reversed(pieces):
            reduce_scatter_rows(_product_by_rank(by_rank[:, piece], matrix), group, overlap, out[piece])
            if piece.start > 0:
                give_head_start(out)
    return out


def _product_by_rank(piece: Tensor, matrix: Matrix) -> Tensor:
    """Multiplies [n, t, I], whose ranks' tokens lie apart, and returns [n t, H]."""
    if isinstance(matrix, Tensor):
        return torch.bmm(piece, matrix.expand(len(piece), -1, -1)).flatten(0, 1)
    rows = piece.view(torch.int64).flatten(0, 1)  # torch copies a strided tensor one element at a time
    return product_of(rows.view(piece.dtype), matrix)
