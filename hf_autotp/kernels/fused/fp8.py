"""Casts rows to FP8, alone or as the last step of a norm or a gated activation, and transposes them.

A row's scale needs all its values, so one program holds a whole row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_autotp.kernels import fp8_rows
from hf_autotp.kernels.fp8_rows import E4M3, aligned, new_rows
from hf_autotp.kernels.fused.glu import activate, as_matrix, glu, glu_backward
from hf_autotp.kernels.fused.launching import Launcher, power_of_two
from hf_autotp.kernels.variants import Activation

_WIDEST_FUSED = 8192  # features of a gated activation; more would not stay in a program's registers
_VALUES_PER_WARP = 512
_TILE = 128  # tokens and features that a program transposes
_TAIL, _SMALLEST_PEAK = tl.constexpr(fp8_rows.TAIL), tl.constexpr(fp8_rows.SMALLEST_PEAK)


def to_fp8(matrix: Tensor) -> Tensor:
    matrix = as_matrix(matrix)
    rows = new_rows(matrix, *matrix.shape)
    _launch_by_row(_to_fp8, (matrix, rows), matrix.stride(0))
    return rows


def norm_with_fp8(hidden: Tensor, weight: Tensor, offset: int, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    matrix, output = hidden[:, 0], hidden.new_empty(hidden.shape)
    inverse_rms, rows = hidden.new_empty(len(hidden), 1, 1, dtype=torch.float32), new_rows(hidden, *matrix.shape)
    _launch_by_row(_norm_with_fp8, (matrix, weight, output, inverse_rms, rows), matrix.stride(0), offset, eps)
    return output, inverse_rms, rows


def glu_in_fp8(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if gate.size(1) > _WIDEST_FUSED:
        return to_fp8(glu(gate, up, activation))
    product = new_rows(gate, *gate.shape)
    _launch_by_row(_glu_in_fp8, (gate, up, product), gate.stride(0), up.stride(0), int(activation))
    return product


def glu_backward_in_fp8(gradient: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    tokens, width = gate.shape
    if width > _WIDEST_FUSED or width != aligned(width):
        both, product = glu_backward(gradient, gate, up, activation)
        return to_fp8(both), to_fp8(product)
    both, product = new_rows(gate, tokens, 2 * width), new_rows(gate, tokens, width)
    tensors = gate, up, gradient.contiguous(), both, product
    _launch_by_row(_glu_backward_in_fp8, tensors, gate.stride(0), up.stride(0), int(activation))
    return both, product


def transposed_fp8(rows: Tensor, factors: Tensor | None) -> Tensor:
    tokens, width = len(rows), rows.size(1) - fp8_rows.TAIL
    result = rows.new_empty(width, aligned(tokens), dtype=E4M3)
    grid = -(-tokens // _TILE) * -(-width // _TILE), 1, 1
    tensors = rows, rows if factors is None else factors, result
    _transposed_fp8(grid, tensors, tokens, result.size(1), width, factors is not None, _TILE, warps=8)
    return result


def _launch_by_row(kernel: Launcher, tensors: tuple[Tensor, ...], *numbers: float) -> None:
    tokens, width = tensors[0].shape
    block = power_of_two(aligned(width))
    warps = min(max(block // _VALUES_PER_WARP, 1), 32)
    kernel((tokens, 1, 1), tensors, *numbers, width, aligned(width), block, warps=warps)


@triton.jit
def _scale_for(peak: tl.tensor) -> tl.tensor:
    """Returns the least power of two that brings `peak` down to 448, which is 1.75 * 256."""
    bits = tl.maximum(peak, _SMALLEST_PEAK).to(tl.int32, bitcast=True)
    return ((bits + 0x1FFFFF) & 0x7F800000).to(tl.float32, bitcast=True) / 256  # the sum carries above 1.75


@triton.jit
def _store_values(place: tl.tensor, values: tl.tensor, scale: tl.tensor, inside: tl.tensor) -> None:
    tl.store(place, (values * (1 / scale)).to(tl.float8e4nv).to(tl.uint8, bitcast=True), inside)


@triton.jit
def _store_scale(place: tl.tensor, scale: tl.tensor) -> None:
    tl.store(place.to(tl.pointer_type(tl.float32)), scale)


@triton.jit
def _store_row(rows: tl.tensor, token: tl.tensor, values: tl.tensor, padded: tl.constexpr, block: tl.constexpr) -> None:
    row, feature, scale = rows + token * (padded + _TAIL), tl.arange(0, block), _scale_for(tl.max(tl.abs(values)))
    _store_values(row + feature, values, scale, feature < padded)
    _store_scale(row + padded, scale)


@triton.jit
def _load_row(start: tl.tensor, width: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    feature = tl.arange(0, block)
    return tl.load(start + feature, feature < width, other=0).to(tl.float32)


@triton.jit
def _rounded(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Rounds as a store would, so that a fused cast gives the bits of a separate one."""
    return values.to(like.dtype.element_ty).to(tl.float32)


@Launcher
@triton.jit
def _to_fp8(
    matrix: tl.tensor, rows: tl.tensor, stride: int, width: tl.constexpr, padded: tl.constexpr, block: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    _store_row(rows, token, _load_row(matrix + token * stride, width, block), padded, block)


@Launcher
@triton.jit
def _norm_with_fp8(
    hiddens: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    inverses: tl.tensor,
    rows: tl.tensor,
    stride: int,
    offset: tl.constexpr,
    eps: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, feature = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    hidden = _load_row(hiddens + token * stride, width, block)
    inverse = tl.rsqrt(tl.sum(hidden * hidden) / width + eps)
    output = _rounded(hidden * inverse * (offset + _load_row(weights, width, block)), outputs)
    tl.store(inverses + token, inverse)
    tl.store(outputs + token * width + feature, output, feature < width)
    _store_row(rows, token, output, padded, block)


@Launcher
@triton.jit
def _glu_in_fp8(
    gates: tl.tensor,
    ups: tl.tensor,
    products: tl.tensor,
    gate_stride: int,
    up_stride: int,
    activation: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    up = _load_row(ups + token * up_stride, width, block)
    active, _ = activate(_load_row(gates + token * gate_stride, width, block), activation)
    _store_row(products, token, _rounded(active * up, gates), padded, block)


@Launcher
@triton.jit
def _glu_backward_in_fp8(
    gates: tl.tensor,
    ups: tl.tensor,
    gradients: tl.tensor,
    both: tl.tensor,
    products: tl.tensor,
    gate_stride: int,
    up_stride: int,
    activation: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, feature = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    gradient = _load_row(gradients + token * width, width, block)
    up = _load_row(ups + token * up_stride, width, block)
    active, slope = activate(_load_row(gates + token * gate_stride, width, block), activation)
    of_gate, of_up = _rounded(gradient * up * slope, gates), _rounded(gradient * active, gates)
    _store_row(products, token, _rounded(active * up, gates), padded, block)
    row, scale = both + token * (2 * width + _TAIL), _scale_for(tl.max(tl.maximum(tl.abs(of_gate), tl.abs(of_up))))
    _store_values(row + feature, of_gate, scale, feature < width)
    _store_values(row + width + feature, of_up, scale, feature < width)
    _store_scale(row + 2 * width, scale)


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def _transposed_fp8(
    rows: tl.tensor,
    factors: tl.tensor,
    results: tl.tensor,
    tokens: int,
    padded_tokens: int,
    width: tl.constexpr,
    has_factors: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    across: tl.constexpr = (width + tile - 1) // tile
    token = (tl.program_id(0) // across).to(tl.int64) * tile + tl.arange(0, tile)[:, None]
    feature = (tl.program_id(0) % across).to(tl.int64) * tile + tl.arange(0, tile)[None, :]
    values = tl.load(rows + token * (width + _TAIL) + feature, (token < tokens) & (feature < width), other=0)
    values = values.to(tl.float8e4nv, bitcast=True)
    if has_factors:
        values = (values.to(tl.float32) * tl.load(factors + token, token < tokens, other=0)).to(tl.float8e4nv)
    tl.store(results + feature * padded_tokens + token, values, (token < padded_tokens) & (feature < width))
