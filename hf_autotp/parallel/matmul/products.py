"""A layer's three products, and the views that let adjacent layers share them. T tokens; a weight is [O, I]."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import linear as torchs_linear


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Applies a layer under autograd."""
    # Looked up at each call: ZeRO-3 replaces it with a function whose backward keeps no gathered weight.
    return functional.linear(inputs, weight, bias)


def output_of(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, add_to: Tensor | None = None) -> Tensor:
    """Returns Y = X W^T + b, for an autograd function of ours: [..., I] -> [..., O].

    In place of a bias, it may be given a matrix to add to in place.
    """
    return torchs_linear(inputs, weight, bias) if add_to is None else add_to.addmm_(inputs, weight.T)


def input_gradient_of(
    gradient: Tensor, weight: Tensor, add_to: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Returns dX = dY W, [T, O] -> [T, I]. It is added in place to `add_to`, or written to `out`, if one is given."""
    return torch.mm(gradient, weight, out=out) if add_to is None else add_to.addmm_(gradient, weight)


def weight_gradient_of(gradient: Tensor, inputs: Tensor, add_to: Tensor | None = None) -> Tensor:
    """Returns dW = dY^T X, [T, O] and [T, I] -> [O, I]. It is added in place to `add_to` if that is given."""
    return gradient.T.mm(inputs) if add_to is None else add_to.addmm_(gradient.T, inputs)


def merged_view(parts: Sequence[Tensor], dim: int) -> Tensor | None:
    """Returns the tensors as one if they lie side by side in one buffer, or else None."""
    first = parts[0]
    if len(parts) == 1:
        return first
    shape, strides, storage, start = list(first.shape), first.stride(), first.untyped_storage(), first.storage_offset()
    for part in parts[1:]:
        is_next = part.storage_offset() == start + shape[dim] * strides[dim]
        if not is_next or part.stride() != strides or part.untyped_storage() is not storage:
            return None
        shape[dim] += part.size(dim)
    return first.as_strided(shape, strides)


def joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    """Concatenates tensors, with no copy if they are adjacent."""
    view = merged_view(parts, dim)
    return torch.cat(list(parts), dim) if view is None else view
