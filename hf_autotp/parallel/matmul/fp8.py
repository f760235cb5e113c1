"""A layer's three products in FP8. Each of X, dY and W is rounded once, by rows, and serves two of them.

| Product     | Scales                                                                                      |
|-------------|---------------------------------------------------------------------------------------------|
| Y = X W^T   | X's by token and W's by output, which the matmul applies                                    |
| dX = dY W   | dY's by token. W's lie along the sum, so they move into its values, relative to the largest |
| dW = dY^T X | Both lie along the sum, so their product moves into dY's values likewise                    |

Moving a power of two into a value changes only its exponent. So no product needs a column's maximum, and a rank can
cast its own tokens before they are gathered.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakTensorKeyDictionary

from hf_autotp import _upstream
from hf_autotp.compressed import Compressed
from hf_autotp.kernels.choice import kernels_for
from hf_autotp.kernels.fp8_rows import ALIGNMENT, aligned, is_fp8, scales_in, values_in


class _Operand(NamedTuple):
    """The right side of a matmul, with both sizes padded."""

    values: Tensor  # [K, N], by columns
    scales: Tensor  # [1, N]
    outputs: int  # N without the padding


class Fp8Matrix(NamedTuple):
    """A weight or its transpose. It holds both, since the tensor cores cannot transpose FP8."""

    own: _Operand
    transposed: _Operand
    dtype: torch.dtype  # of its products

    @property
    def T(self) -> "Fp8Matrix":
        return Fp8Matrix(self.transposed, self.own, self.dtype)

    def size(self, dim: int) -> int:
        return (self.own if dim == 1 else self.transposed).outputs


def in_fp8(matrix: Tensor) -> Tensor:
    """Casts [T, F] by rows, unless that has been done."""
    return matrix if is_fp8(matrix) else kernels_for(matrix.device).to_fp8(matrix)


def expanding(rows: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns rows in FP8 as a tensor of `dtype`, which is computed only if something reads it."""

    def expand() -> Tensor:
        return (values_in(rows)[:, : shape[-1]].float() * scales_in(rows)).to(dtype).view(shape)

    return Compressed(torch.empty(shape, dtype=dtype, device="meta"), rows.device, expand)


def cast_weight(weight: Tensor) -> Fp8Matrix:
    (outputs, inputs), kernels = weight.shape, kernels_for(weight.device)
    rows = kernels.to_fp8(weight if outputs == aligned(outputs) else pad(weight, (0, 0, 0, aligned(outputs) - outputs)))
    scales = _contiguous_scales(rows)
    columns, largest = _transposed_with(rows, scales)
    return Fp8Matrix(
        _Operand(columns.T, largest.repeat(1, len(columns)), inputs),
        _Operand(values_in(rows).T, scales.view(1, -1), outputs),
        weight.dtype,
    )


_casts = WeakTensorKeyDictionary()  # by the first of the weights: their versions, and their cast


def kept_cast(weights: Sequence[Tensor], merged: Callable[[], Tensor]) -> Fp8Matrix:
    """Returns the cast of the weights that are `merged` for one matmul. It lasts until they may have changed."""
    versions = list(map(_upstream.version_of, weights))
    if (kept := _casts.get(weights[0])) is None or kept[0] != versions:
        kept = _casts[weights[0]] = versions, cast_weight(merged())
    return kept[1]


def forget_casts() -> None:
    """Drops all kept casts. It is for a change that autograd's versions do not show, such as ZeRO's step."""
    _casts.clear()


def fp8_product(inputs: Tensor, matrix: Fp8Matrix, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Returns the product of [T, K] and a matrix [K, N]. It is written to `out` if that is given."""
    rows, (values, scales, outputs) = in_fp8(inputs), matrix.own
    operands = values_in(rows), values, _contiguous_scales(rows), scales
    # The tensor cores' short accumulator is off by up to 0.3% at a layer's widths, where the cast is by 3%.
    options = {"out_dtype": matrix.dtype, "use_fast_accum": True}
    if outputs == values.size(1):
        if bias is not None and bias.data_ptr() % ALIGNMENT:  # as it may lie in ZeRO's buffer, and cuBLAS would refuse
            bias = bias.clone()
        return _upstream.scaled_mm(*operands, bias=bias, out=out, **options)
    product = _upstream.scaled_mm(*operands, **options)[:, :outputs]
    product = product.contiguous() if bias is None else product + bias
    return product if out is None else out.copy_(product)


class Fp8Factors(NamedTuple):
    """The two sides of dW = dY^T X, each with its tokens side by side."""

    gradient: Tensor  # [O, T]
    inputs: Tensor  # [I, T]
    scale: Tensor

    @classmethod
    def of(cls, gradient: Tensor, inputs: Tensor) -> "Fp8Factors":
        columns, largest = _transposed_with(gradient, scales_in(gradient) * scales_in(inputs))
        return cls(columns, kernels_for(inputs.device).transposed_fp8(inputs, None), largest)

    def product(self, outputs: slice, like: Tensor) -> Tensor:
        """Returns those rows of dW, with the width and the type of the weight `like`."""
        operands = self.gradient[outputs], self.inputs.T, self.scale, torch.ones_like(self.scale)
        product = _upstream.scaled_mm(*operands, out_dtype=like.dtype)
        return product if product.size(1) == like.size(1) else product[:, : like.size(1)].contiguous()


def _transposed_with(rows: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Transposes rows that have these scales [T, 1], and returns them with the one scale that they then share."""
    largest = scales.max()
    return kernels_for(rows.device).transposed_fp8(rows, scales / largest), largest


def _contiguous_scales(rows: Tensor) -> Tensor:
    return scales_in(rows).clone(memory_format=torch.contiguous_format)
