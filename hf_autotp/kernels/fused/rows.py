"""Sums the copies of rows. Each sum reads its own terms, so it needs no atomics and comes out the same each time."""

import triton
import triton.language as tl
from torch import Tensor

from hf_autotp.kernels.fused.launching import Launcher

_BLOCK = 1024  # features for one program


def sum_rows(copies: Tensor, places: Tensor, scales: Tensor | None) -> Tensor:
    (rows, columns), width = places.shape, copies.size(1)
    sums = copies.new_empty(rows, width)
    tensors = copies.contiguous(), places, sums if scales is None else scales.contiguous(), sums
    _sum_rows((rows, -(-width // _BLOCK), 1), tensors, width, columns, scales is not None, _BLOCK)
    return sums


@Launcher
@triton.jit
def _sum_rows(
    copies: tl.tensor,
    places: tl.tensor,
    scales: tl.tensor,
    sums: tl.tensor,
    width: tl.constexpr,
    columns: tl.constexpr,
    is_scaled: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, feature = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside = feature < width
    total = tl.zeros([block], tl.float32)
    for column in tl.static_range(columns):
        place = tl.load(places + row * columns + column).to(tl.int64)
        term = tl.load(copies + place * width + feature, inside & (place >= 0), other=0).to(tl.float32)
        if is_scaled:
            term *= tl.load(scales + place, place >= 0, other=0).to(tl.float32)
        total += term
    tl.store(sums + row * width + feature, total, inside)
