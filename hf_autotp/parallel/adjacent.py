"""Tensors that lie side by side in one buffer can be joined without a copy, and so can share a matmul."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hf_autotp.parallel.linear import ColumnParallelLinear


def are_adjacent(parts: Sequence[Tensor], dim: int) -> bool:
    strides, storage, start = parts[0].stride(), parts[0].untyped_storage(), parts[0].storage_offset()
    for part in parts:
        if part.storage_offset() != start or part.stride() != strides or part.untyped_storage() is not storage:
            return False
        start += part.size(dim) * strides[dim]
    return True


def merged_view(adjacent: Sequence[Tensor], dim: int) -> Tensor:
    shape = list(adjacent[0].shape)
    shape[dim] = sum(part.size(dim) for part in adjacent)
    return adjacent[0].as_strided(shape, adjacent[0].stride())


def joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return merged_view(parts, dim) if are_adjacent(parts, dim) else torch.cat(list(parts), dim)


def lay_columns_side_by_side(model: nn.Module) -> None:
    """As ZeRO will lay trained weights. Frozen ones then round as those do, which DPO's reference model relies on."""
    for block in model.modules():
        layers = (getattr(child, "base_layer", child) for child in block.children())
        weights = [
            layer.weight for layer in layers if isinstance(layer, ColumnParallelLinear) and not layer.is_transposed
        ]
        if len({(weight.size(1), weight.dtype) for weight in weights}) == 1 and not are_adjacent(weights, 0):
            parts = torch.cat([weight.detach() for weight in weights]).split([len(weight) for weight in weights])
            for weight, part in zip(weights, parts, strict=True):
                weight.data = part
