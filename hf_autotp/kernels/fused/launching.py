"""Launches a Triton kernel with less work for the host, which bounds the speed at a small micro-batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 16  # bytes
_IS_ROCM = torch.version.hip is not None
_SMALL_BUFFER = 2**31  # bytes, below which Triton compiles for 32-bit offsets on ROCm


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Launcher:
    """Decorates a kernel that takes its tensors first.

    At each call Triton would work out which of the kernel's compiled forms fits the arguments, and that takes longer
    than the launch. Its answer depends only on the tensors' types and alignment and on the numbers, and on
    ROCm on their buffers' sizes, so it is kept.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, grid: tuple[int, int, int], tensors: Sequence[Tensor], *numbers: float, warps: int = 4) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors]
        key = *[tensor.dtype for tensor in tensors], *[address % _ALIGNMENT for address in addresses], *numbers
        if _IS_ROCM:
            key += tuple(tensor.untyped_storage().nbytes() < _SMALL_BUFFER for tensor in tensors)
        if (compiled := self._compiled.get(key)) is None:
            self._compiled[key] = self._kernel[grid](*tensors, *numbers, num_warps=warps)
        else:
            compiled[grid](*addresses, *numbers)
