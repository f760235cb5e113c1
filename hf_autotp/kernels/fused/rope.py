"""The rotary embedding, and its transpose for backward."""

import triton
import triton.language as tl
from torch import Tensor

from hf_autotp.kernels.fused.launching import Launcher


def rotate(features: Tensor, heads: int, cos: Tensor, sin: Tensor, backwards: bool) -> Tensor:
    width, (rows, positions, head_width) = features.size(-1), cos.shape
    half, grid = head_width // 2, (features.numel() // width, 1, 1)
    sizes = width, heads, half, _power_of_two(heads), _power_of_two(half)
    _rotate(grid, (features, cos.contiguous(), sin.contiguous()), rows * positions, *sizes, backwards)
    return features


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@Launcher
@triton.jit(do_not_specialize=["table_length"])
def _rotate(
    features: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    table_length: int,
    width: tl.constexpr,
    heads: tl.constexpr,
    half: tl.constexpr,
    padded_heads: tl.constexpr,
    padded_half: tl.constexpr,
    backwards: tl.constexpr,
) -> None:
    """Rotates all heads of one token."""
    token = tl.program_id(0).to(tl.int64)
    head, feature = tl.arange(0, padded_heads)[:, None], tl.arange(0, padded_half)[None, :]
    in_half, entry = feature < half, token % table_length * 2 * half + feature
    cosines, sines = _load_halves(cos + entry, half, in_half), _load_halves(sin + entry, half, in_half)
    if backwards:
        sines = -sines[1], -sines[0]
    place, inside = features + token * width + head * 2 * half + feature, in_half & (head < heads)
    first, second = _load_halves(place, half, inside)
    tl.debug_barrier()  # threads of several warps may hold one value, and all must have read it
    tl.store(place, first * cosines[0] - second * sines[0], inside)
    tl.store(place + half, second * cosines[1] + first * sines[1], inside)


@triton.jit
def _load_halves(first: tl.tensor, half: tl.constexpr, mask: tl.tensor) -> tl.tuple:
    return tl.load(first, mask).to(tl.float32), tl.load(first + half, mask).to(tl.float32)
