"""Computes silu(gate) * up, and its gradients."""

import triton
import triton.language as tl
from torch import Tensor

from hf_autotp.kernels.fused.launching import Launcher

_BLOCK = 1024  # features for one program


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    product = gate.new_empty(gate.shape)
    _launch(_swiglu, gate, up, product)
    return product


def swiglu_backward(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    both, product = gate.new_empty(*gate.shape[:-1], 2 * gate.size(-1)), gate.new_empty(gate.shape)
    _launch(_swiglu_backward, gate, up, gradient.contiguous(), both, product)
    return both, product


def _launch(kernel: Launcher, gate: Tensor, up: Tensor, *contiguous: Tensor) -> None:
    gate, up = _as_matrix(gate), _as_matrix(up)
    tokens, width = gate.shape
    kernel((tokens, -(-width // _BLOCK), 1), (gate, up, *contiguous), gate.stride(0), up.stride(0), width, _BLOCK)


def _as_matrix(tensor: Tensor) -> Tensor:
    matrix = tensor if tensor.ndim == 2 else tensor.flatten(0, -2)
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


@Launcher
@triton.jit
def _swiglu(
    gates: tl.tensor,
    ups: tl.tensor,
    products: tl.tensor,
    gate_stride: int,
    up_stride: int,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, feature = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside = feature < width
    gate = tl.load(gates + token * gate_stride + feature, inside).to(tl.float32)
    up = tl.load(ups + token * up_stride + feature, inside).to(tl.float32)
    tl.store(products + token * width + feature, gate * tl.sigmoid(gate) * up, inside)


@Launcher
@triton.jit
def _swiglu_backward(
    gates: tl.tensor,
    ups: tl.tensor,
    gradients: tl.tensor,
    both: tl.tensor,
    products: tl.tensor,
    gate_stride: int,
    up_stride: int,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, feature = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside = feature < width
    gradient = tl.load(gradients + token * width + feature, inside).to(tl.float32)
    gate = tl.load(gates + token * gate_stride + feature, inside).to(tl.float32)
    up = tl.load(ups + token * up_stride + feature, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    active = gate * sigmoid
    tl.store(both + token * 2 * width + feature, gradient * up * (sigmoid + active * (1 - sigmoid)), inside)
    tl.store(both + (token * 2 + 1) * width + feature, gradient * active, inside)
    tl.store(products + token * width + feature, active * up, inside)
