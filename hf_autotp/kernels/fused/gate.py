"""silu(gate) * up, and its gradients."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024  # features for one program


def gated(gate: Tensor, up: Tensor) -> Tensor:
    product = gate.new_empty(gate.shape)
    gate, up = _as_matrix(gate), _as_matrix(up)
    _gate[_grid(gate)](gate, gate.stride(0), up, up.stride(0), product, gate.size(1), _BLOCK)
    return product


def gate_gradients(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    both, product = gate.new_empty(*gate.shape[:-1], 2 * gate.size(-1)), gate.new_empty(gate.shape)
    gate, up = _as_matrix(gate), _as_matrix(up)
    _gate_backward[_grid(gate)](
        gradient.contiguous(), gate, gate.stride(0), up, up.stride(0), both, product, gate.size(1), _BLOCK
    )
    return both, product


def _as_matrix(tensor: Tensor) -> Tensor:
    matrix = tensor if tensor.ndim == 2 else tensor.flatten(0, -2)
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _grid(matrix: Tensor) -> tuple[int, int]:
    return matrix.size(0), -(-matrix.size(1) // _BLOCK)


@triton.jit
def _gate(
    gates: tl.tensor,
    gate_stride: int,
    ups: tl.tensor,
    up_stride: int,
    products: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, feature = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside = feature < width
    gate = tl.load(gates + token * gate_stride + feature, inside).to(tl.float32)
    up = tl.load(ups + token * up_stride + feature, inside).to(tl.float32)
    tl.store(products + token * width + feature, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _gate_backward(
    gradients: tl.tensor,
    gates: tl.tensor,
    gate_stride: int,
    ups: tl.tensor,
    up_stride: int,
    both: tl.tensor,
    products: tl.tensor,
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
