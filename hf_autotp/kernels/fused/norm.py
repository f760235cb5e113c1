"""RMSNorm in the forms that torch's own lacks: with 1 + weight, on a strided input, and with outside statistics."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_autotp.kernels.fused.launching import Launcher, power_of_two

_TILE = 2048  # values that a program holds at a time, unless one row has more
_MOST_PROGRAMS = 512  # in backward, where each adds up a term of the weight's gradient


class _Tiling(NamedTuple):
    """The kernels' view of `hidden` [T, heads, D], whose rows are each token's heads."""

    rows: int
    token_stride: int
    head_stride: int
    heads: int
    width: int
    tile_rows: int
    tile_width: int

    @classmethod
    def of(cls, hidden: Tensor) -> "_Tiling":
        tokens, heads, width = hidden.shape
        (token_stride, head_stride, _), tile_width = hidden.stride(), power_of_two(width)
        return cls(tokens * heads, token_stride, head_stride, heads, width, max(1, _TILE // tile_width), tile_width)

    @property
    def tiles(self) -> int:
        return -(-self.rows // self.tile_rows)


def norm(
    hidden: Tensor, weight: Tensor, offset: int, eps: float, inverse_rms: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    tiling, output, is_given = _Tiling.of(hidden), hidden.new_empty(hidden.shape), inverse_rms is not None
    if inverse_rms is None:
        inverse_rms = _statistic_of(hidden)
    _norm((tiling.tiles, 1, 1), (hidden, weight, output, inverse_rms), *tiling, offset, eps, is_given)
    return output, inverse_rms


def norm_dot(gradient: Tensor, hidden: Tensor, weight: Tensor, offset: int) -> Tensor:
    tiling, dots = _Tiling.of(hidden), _statistic_of(hidden)
    _norm_dot((tiling.tiles, 1, 1), (gradient.contiguous(), hidden, weight, dots), *tiling, offset)
    return dots


def norm_backward(
    gradient: Tensor, hidden: Tensor, weight: Tensor, offset: int, inverse_rms: Tensor, mean_dot: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    tiling, hidden_gradient = _Tiling.of(hidden), hidden.new_empty(hidden.shape)
    terms = hidden.new_empty(min(tiling.tiles, _MOST_PROGRAMS), tiling.width, dtype=torch.float32)
    inputs = gradient.contiguous(), hidden, weight, inverse_rms, inverse_rms if mean_dot is None else mean_dot
    _norm_backward((len(terms), 1, 1), (*inputs, hidden_gradient, terms), *tiling, offset, mean_dot is not None)
    return hidden_gradient, terms.sum(0).to(weight.dtype)


def _statistic_of(hidden: Tensor) -> Tensor:
    return hidden.new_empty(*hidden.shape[:2], 1, dtype=torch.float32)


@triton.jit
def _load(place: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(place, inside, other=0).to(tl.float32)


@Launcher
@triton.jit(do_not_specialize=["rows"])
def _norm(
    hiddens: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    inverses: tl.tensor,
    rows: int,
    token_stride: int,
    head_stride: int,
    heads: tl.constexpr,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    offset: tl.constexpr,
    eps: tl.constexpr,
    is_given: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    feature = tl.arange(0, tile_width)[None, :]
    inside = (row < rows) & (feature < width)
    hidden = _load(hiddens + row // heads * token_stride + row % heads * head_stride + feature, inside)
    if is_given:
        inverse = _load(inverses + row, row < rows)
    else:
        inverse = tl.rsqrt(tl.sum(hidden * hidden, 1, keep_dims=True) / width + eps)
        tl.store(inverses + row, inverse, row < rows)
    scale = offset + _load(weights + feature, feature < width)
    tl.store(outputs + row * width + feature, hidden * inverse * scale, inside)


@Launcher
@triton.jit(do_not_specialize=["rows"])
def _norm_dot(
    gradients: tl.tensor,
    hiddens: tl.tensor,
    weights: tl.tensor,
    dots: tl.tensor,
    rows: int,
    token_stride: int,
    head_stride: int,
    heads: tl.constexpr,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    offset: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    feature = tl.arange(0, tile_width)[None, :]
    inside = (row < rows) & (feature < width)
    hidden = _load(hiddens + row // heads * token_stride + row % heads * head_stride + feature, inside)
    scaled = _load(gradients + row * width + feature, inside) * (offset + _load(weights + feature, feature < width))
    tl.store(dots + row, tl.sum(scaled * hidden, 1, keep_dims=True), row < rows)


@Launcher
@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    gradients: tl.tensor,
    hiddens: tl.tensor,
    weights: tl.tensor,
    inverses: tl.tensor,
    mean_dots: tl.tensor,
    hidden_gradients: tl.tensor,
    terms: tl.tensor,
    rows: int,
    token_stride: int,
    head_stride: int,
    heads: tl.constexpr,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    offset: tl.constexpr,
    is_given: tl.constexpr,
) -> None:
    feature = tl.arange(0, tile_width)[None, :]
    scale = offset + _load(weights + feature, feature < width)
    term = tl.zeros([tile_rows, tile_width], tl.float32)
    for first in range(tl.program_id(0) * tile_rows, rows, tl.num_programs(0) * tile_rows):
        row = first + tl.arange(0, tile_rows)[:, None].to(tl.int64)
        inside = (row < rows) & (feature < width)
        hidden = _load(hiddens + row // heads * token_stride + row % heads * head_stride + feature, inside)
        gradient, inverse = _load(gradients + row * width + feature, inside), _load(inverses + row, row < rows)
        if is_given:
            mean_dot = _load(mean_dots + row, row < rows)
        else:
            mean_dot = tl.sum(gradient * scale * hidden, 1, keep_dims=True) / width
        normalised = hidden * inverse
        result = inverse * (gradient * scale - normalised * inverse * mean_dot)
        tl.store(hidden_gradients + row * width + feature, result, inside)
        term += gradient * normalised
    tl.store(terms + tl.program_id(0) * width + feature, tl.sum(term, 0, keep_dims=True), feature < width)
