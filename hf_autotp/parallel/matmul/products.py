"""A layer's three products, and the views that let adjacent layers share them. T tokens; a weight is [O, I]."""

from collections.abc import Sequence
from itertools import takewhile

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import linear as torchs_linear

from hf_autotp.kernels.fp8_rows import is_fp8
from hf_autotp.parallel.matmul.fp8 import Fp8Factors, Fp8Matrix, fp8_product

Matrix = Tensor | Fp8Matrix  # a weight or its transpose. What is multiplied by one in FP8 may have been cast already.


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Applies a layer under autograd."""
    # Looked up at each call: ZeRO-3 replaces it with a function whose backward keeps no gathered weight.
    return functional.linear(inputs, weight, bias)


def product_of(inputs: Tensor, matrix: Matrix, add_to: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Returns [T, K] times [K, N]. It is added in place to `add_to`, or else written to `out`, if one is given."""
    if isinstance(matrix, Fp8Matrix):
        return fp8_product(inputs, matrix, out=out) if add_to is None else add_to.add_(fp8_product(inputs, matrix))
    return torch.mm(inputs, matrix, out=out) if add_to is None else add_to.addmm_(inputs, matrix)


def output_of(inputs: Tensor, weight: Matrix, bias: Tensor | None = None, add_to: Tensor | None = None) -> Tensor:
    """Returns Y = X W^T + b, for an autograd function of ours: [..., I] -> [..., O].

    In place of a bias, it may be given a matrix to add to in place.
    """
    if add_to is not None:
        return product_of(inputs, weight.T, add_to)
    return fp8_product(inputs, weight.T, bias) if isinstance(weight, Fp8Matrix) else torchs_linear(inputs, weight, bias)


def input_gradient_of(
    gradient: Tensor, weight: Matrix, add_to: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Returns dX = dY W, [T, O] -> [T, I]."""
    return product_of(gradient, weight, add_to, out)


def weight_gradient_of(gradient: Tensor, inputs: Tensor, add_to: Tensor | None = None) -> Tensor:
    """Returns dW = dY^T X, [T, O] and [T, I] -> [O, I]. It is added in place to `add_to` if that is given."""
    return gradient.T.mm(inputs) if add_to is None else add_to.addmm_(gradient.T, inputs)


class Factors:
    """The dY and X of layers that read one input, from which the dW of any neighbours among them can be computed."""

    def __init__(self, weights: Sequence[Tensor], gradient: Tensor, inputs: Tensor) -> None:
        self._weights = weights
        self._sides: tuple[Tensor, Tensor] | Fp8Factors = gradient, inputs

    def gradient_of(self, weights: Sequence[Tensor], add_to: Tensor | None = None) -> Tensor:
        """Returns dW of these weights as one matrix. It is added in place to `add_to` if that is given."""
        if not isinstance(self._sides, Fp8Factors):
            gradient, inputs = self._sides
            if not is_fp8(gradient):
                is_whole = len(weights) == len(self._weights)
                return weight_gradient_of(gradient if is_whole else gradient[:, self._outputs(weights)], inputs, add_to)
            self._sides = Fp8Factors.of(gradient, inputs)  # not earlier, for X may have been on the wire
        product = self._sides.product(self._outputs(weights), weights[0])
        return product if add_to is None else add_to.add_(product)

    def _outputs(self, weights: Sequence[Tensor]) -> slice:
        start = sum(map(len, takewhile(lambda weight: weight is not weights[0], self._weights)))
        return slice(start, start + sum(map(len, weights)))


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
