"""Counts the parameters of the whole model from one rank's part of it."""

from dataclasses import dataclass
from math import prod

from torch import nn

from hf_autotp._upstream import shape_of
from hf_autotp.parallel.layer import splits_of


@dataclass(frozen=True)
class Census:
    total: int
    outside_embeddings: int
    by_rank: tuple[int, ...]  # of a TP group


def take_census(model: nn.Module, tp_size: int) -> Census:
    splits = splits_of(model)
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    total, outside_embeddings, by_rank = 0, 0, [0] * tp_size
    for parameter in model.parameters():
        split = splits.get(parameter)
        whole = shape_of(parameter).numel() if split is None else prod(split.whole_shape(parameter))
        total += whole
        outside_embeddings += 0 if parameter in tables else whole
        for rank in range(tp_size):
            by_rank[rank] += whole if split is None else whole // split.layout.total * split.layout.sizes[rank]
    return Census(total, outside_embeddings, tuple(by_rank))
