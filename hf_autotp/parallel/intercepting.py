"""Tells apart the operations that `__torch_function__` brings to a tensor class of ours."""

from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

METADATA = {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "is_cuda", "requires_grad"}
METADATA |= {"is_floating_point", "layout", "is_nested", "is_sparse"}
RESHAPES = {"view", "reshape", "flatten", "contiguous", "squeeze", "unsqueeze"}


def operation_name(function: Any) -> str:
    """Returns the name of what `__torch_function__` is asked to call. For a property, that is the property's."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__") else name


def picks_tokens(index: Any, dims: int) -> bool:
    """Tells whether an index leaves the last of `dims` dimensions as it is."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(part, int | slice | EllipsisType | Tensor) for part in parts):
        return False
    if parts and isinstance(parts[-1], slice) and parts[-1] == slice(None):
        return True
    used = sum(part.ndim if isinstance(part, Tensor) and part.dtype == torch.bool else 1 for part in parts)
    return used < dims and not any(part is Ellipsis for part in parts)
