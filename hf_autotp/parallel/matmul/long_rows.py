"""Runs the ends of a block a piece of the tokens at a time, so that no rank holds a whole [T, H].

A piece has the same few tokens of each rank's shard, and is a call of a function in sequence.py. Each takes a pack of
its own, whose adapters draw their own dropout.
"""

from collections.abc import Callable, Sequence
from math import prod

import torch
from torch import Tensor

from hf_autotp.kernels.variants import Activation
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import join_pieces, split_into_pieces
from hf_autotp.parallel.matmul.ends import Source
from hf_autotp.parallel.matmul.pack import Pack
from hf_autotp.parallel.matmul.pieces import piece_length
from hf_autotp.parallel.matmul.sequence import Gather, all_gather_linear, linear_reduce_scatter, replayed_glu_mlp

MakePack = Callable[[], Pack]


def columns_in_pieces(
    shard: Tensor, source: Source, pack: MakePack, shape: Sequence[int], group: Group
) -> list[Tensor]:
    """Returns the outputs of the layers that read a block's input. `shape` is that of the full input."""
    outputs = []
    for piece, own_source in _pieces_of(shard, source, group):
        gather = Gather((group.size * piece.size(1), piece.size(2)), group, is_only_for_pack=True)
        outputs.append(all_gather_linear(piece, own_source, pack(), gather)[1:])
    by_layer = (join_pieces(pieces, prod(shape[:-1]), group) for pieces in zip(*outputs, strict=True))
    return [output.unflatten(0, shape[:-1]) for output in by_layer]


def row_in_pieces(inputs: Tensor, pack: MakePack, length: int, group: Group) -> Tensor:
    """Returns what `linear_reduce_scatter` does, with `length` of each rank's tokens in a piece."""
    pieces = split_into_pieces(inputs.flatten(0, -2), length, group)
    return torch.cat([linear_reduce_scatter(piece, pack(), group) for piece in pieces], 1)


def glu_mlp_in_pieces(
    shard: Tensor, source: Source, gate_up: MakePack, down: MakePack, activation: Activation, group: Group
) -> Tensor:
    """Returns what `glu_mlp` does, and keeps only its input."""
    calls = [
        replayed_glu_mlp(piece, own_source, gate_up(), down(), activation, group)
        for piece, own_source in _pieces_of(shard, source, group)
    ]
    # Only now: a checkpoint's replay has ended at the last call, if nothing after the MLP needs its output.
    return torch.cat([compute() for compute in calls], 1)


def _pieces_of(shard: Tensor, source: Source, group: Group) -> list[tuple[Tensor, Source]]:
    length = piece_length(shard.size(1), shard.size(2), group.size)
    sources = (Source(kept, source.remake) for kept in source.kept.split(length, 1))
    return list(zip(shard.split(length, 1), sources, strict=True))
