"""Computes activation(gate) * up, and its gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_autotp.kernels.fused.launching import Launcher
from hf_autotp.kernels.variants import Activation

_BLOCK = 1024  # features for one program
_SILU, _GELU = tl.constexpr(int(Activation.SILU)), tl.constexpr(int(Activation.GELU))


def glu(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    product = gate.new_empty(gate.shape)
    _launch(_glu, activation, gate, up, product)
    return product


def glu_backward(gradient: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    both, product = gate.new_empty(*gate.shape[:-1], 2 * gate.size(-1)), gate.new_empty(gate.shape)
    _launch(_glu_backward, activation, gate, up, gradient.contiguous(), both, product)
    return both, product


def scaled_glu_backward(
    gradient: Tensor, gate: Tensor, up: Tensor, scales: Tensor, activation: Activation
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = gate.shape
    both, product = gate.new_empty(rows, 2 * width), gate.new_empty(rows, width)
    dots = gate.new_empty(rows, -(-width // _BLOCK), dtype=torch.float32)
    _launch(_scaled_glu_backward, activation, gate, up, gradient.contiguous(), both, product, scales.contiguous(), dots)
    return both, product, dots.sum(1)


def _launch(kernel: Launcher, activation: Activation, gate: Tensor, up: Tensor, *contiguous: Tensor) -> None:
    gate, up = as_matrix(gate), as_matrix(up)
    tokens, width = gate.shape
    grid = tokens, -(-width // _BLOCK), 1
    kernel(grid, (gate, up, *contiguous), gate.stride(0), up.stride(0), width, int(activation), _BLOCK)


def as_matrix(tensor: Tensor) -> Tensor:
    matrix = tensor if tensor.ndim == 2 else tensor.flatten(0, -2)
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


@Launcher
@triton.jit
def _glu(
    gates: tl.tensor,
    ups: tl.tensor,
    products: tl.tensor,
    gate_stride: int,
    up_stride: int,
    width: tl.constexpr,
    activation: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, feature = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside = feature < width
    gate = tl.load(gates + token * gate_stride + feature, inside).to(tl.float32)
    up = tl.load(ups + token * up_stride + feature, inside).to(tl.float32)
    active, _ = activate(gate, activation)
    tl.store(products + token * width + feature, active * up, inside)


@Launcher
@triton.jit
def _glu_backward(
    gates: tl.tensor,
    ups: tl.tensor,
    gradients: tl.tensor,
    both: tl.tensor,
    products: tl.tensor,
    gate_stride: int,
    up_stride: int,
    width: tl.constexpr,
    activation: tl.constexpr,
    block: tl.constexpr,
) -> None:
    _backward(gates, ups, gradients, both, products, 1.0, gate_stride, up_stride, width, activation, block)


@Launcher
@triton.jit
def _scaled_glu_backward(
    gates: tl.tensor,
    ups: tl.tensor,
    gradients: tl.tensor,
    both: tl.tensor,
    products: tl.tensor,
    scales: tl.tensor,
    dots: tl.tensor,
    gate_stride: int,
    up_stride: int,
    width: tl.constexpr,
    activation: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    scale = tl.load(scales + token).to(tl.float32)
    terms = _backward(gates, ups, gradients, both, products, scale, gate_stride, up_stride, width, activation, block)
    tl.store(dots + token * tl.num_programs(1) + tl.program_id(1), tl.sum(terms))


@triton.jit
def _backward(
    gates: tl.tensor,
    ups: tl.tensor,
    gradients: tl.tensor,
    both: tl.tensor,
    products: tl.tensor,
    scale: tl.tensor,
    gate_stride: int,
    up_stride: int,
    width: tl.constexpr,
    activation: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """Stores one block of a token's results, and returns its terms of the scale's gradient."""
    token, feature = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside = feature < width
    gradient = tl.load(gradients + token * width + feature, inside).to(tl.float32)
    gate = tl.load(gates + token * gate_stride + feature, inside).to(tl.float32)
    up = tl.load(ups + token * up_stride + feature, inside).to(tl.float32)
    active, slope = activate(gate, activation)
    tl.store(both + token * 2 * width + feature, scale * gradient * up * slope, inside)
    tl.store(both + (token * 2 + 1) * width + feature, scale * gradient * active, inside)
    tl.store(products + token * width + feature, scale * active * up, inside)
    return tl.where(inside, gradient * active * up, 0.0)


@triton.jit
def activate(gate: tl.tensor, activation: tl.constexpr) -> tl.tuple:
    """Returns the activation and its slope. Each is the gate times a share between 0 and 1."""
    if activation == _SILU:
        share = tl.sigmoid(gate)
        share_slope = share * (1 - share)
    elif activation == _GELU:
        share = 0.5 + 0.5 * tl.erf(0.7071067811865476 * gate)  # 1 / sqrt(2)
        share_slope = 0.3989422804014327 * tl.exp(-0.5 * gate * gate)  # 1 / sqrt(2 pi)
    else:
        scale = 1.5957691216057308  # sqrt(8 / pi), since (1 + tanh(x)) / 2 is sigmoid(2 x)
        share = tl.sigmoid(scale * gate * (1 + 0.044715 * gate * gate))
        share_slope = share * (1 - share) * scale * (1 + 3 * 0.044715 * gate * gate)
    return gate * share, share + gate * share_slope
