"""Counts the parameters of the whole model from one rank's part of it."""

from dataclasses import dataclass
from math import prod

from torch import nn

from hf_autotp._upstream import shape_of
from hf_autotp.parallel.layer import split_layers
from hf_autotp.parallel.vocabulary import SplitEmbedding


@dataclass(frozen=True)
class Census:
    total: int
    outside_embeddings: int
    by_rank: tuple[int, ...]  # of a TP group


def take_census(model: nn.Module, tp_size: int) -> Census:
    layers = split_layers(model)
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding | SplitEmbedding)}
    total, outside_embeddings, by_rank = 0, 0, [0] * tp_size
    for parameter in model.parameters():
        layer = layers.get(parameter)
        whole = shape_of(parameter).numel() if layer is None else prod(layer.whole_shape(parameter))
        total += whole
        outside_embeddings += 0 if parameter in tables else whole
        for rank in range(tp_size):
            by_rank[rank] += whole if layer is None else whole // layer.layout.total * layer.layout.sizes[rank]
    return Census(total, outside_embeddings, tuple(by_rank))
