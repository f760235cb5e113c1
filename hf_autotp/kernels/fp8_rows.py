"""The form in which a matrix [T, F] is held in FP8: bytes, with each row's scale behind its values.

    | F values in E4M3 | zeros up to a multiple of 16 | the scale in fp32 | unused |

So it is one tensor, which can be cut by tokens, gathered and saved like any other. A scale is a power of two, and moves
only exponents. A value is thus rounded alike under any scale, unless it is some 30,000 times below its row's largest.
"""

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0  # that it can hold
SMALLEST_PEAK = 2.0**-50  # that a scale is chosen for, so that the product of two is a normal number
ALIGNMENT = 16  # values, of which the tensor cores want a multiple along a matmul's sum and its outputs
TAIL = 128  # bytes, so that rows start on a cache line if their values fill whole ones


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def new_rows(like: Tensor, tokens: int, width: int) -> Tensor:
    return like.new_empty(tokens, aligned(width) + TAIL, dtype=torch.uint8)


def is_fp8(matrix: Tensor) -> bool:
    return matrix.dtype == torch.uint8


def values_in(rows: Tensor) -> Tensor:
    return rows[:, :-TAIL].view(E4M3)


def scales_in(rows: Tensor) -> Tensor:
    """Returns the scales as [T, 1]. They are not contiguous."""
    return rows[:, -TAIL : 4 - TAIL].view(torch.float32)
