"""The rotary embedding, and its transpose for backward."""

import triton
import triton.language as tl
from torch import Tensor

from hf_autotp.kernels.fused.launching import Launcher, power_of_two
from hf_autotp.kernels.variants import Rope


def rotate(features: Tensor, heads: int, rope: Rope, backwards: bool) -> Tensor:
    width, (rows, positions, rotated) = features.size(-1), rope.cos.shape
    pairs, grid = rotated // 2, (features.numel() // width, 1, 1)
    tensors = features, rope.cos.contiguous(), rope.sin.contiguous()
    sizes = width, heads, rope.head_width, pairs, power_of_two(heads), power_of_two(pairs)
    _rotate(grid, tensors, rows * positions, *sizes, rope.is_interleaved, backwards)
    return features


@Launcher
@triton.jit(do_not_specialize=["table_length"])
def _rotate(
    features: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    table_length: int,
    width: tl.constexpr,
    heads: tl.constexpr,
    head_width: tl.constexpr,
    pairs: tl.constexpr,
    padded_heads: tl.constexpr,
    padded_pairs: tl.constexpr,
    is_interleaved: tl.constexpr,
    backwards: tl.constexpr,
) -> None:
    """Rotates all heads of one token."""
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, padded_heads)[:, None], tl.arange(0, padded_pairs)[None, :]
    apart: tl.constexpr = 1 if is_interleaved else pairs
    feature = 2 * pair if is_interleaved else pair  # the first of the two
    is_pair, entry = pair < pairs, token % table_length * 2 * pairs + feature
    cosines, sines = _load_pairs(cos + entry, apart, is_pair), _load_pairs(sin + entry, apart, is_pair)
    if backwards:
        sines = -sines[1], -sines[0]
    place, inside = features + token * width + head * head_width + feature, is_pair & (head < heads)
    first, second = _load_pairs(place, apart, inside)
    tl.debug_barrier()  # threads of several warps may hold one value, and all must have read it
    tl.store(place, first * cosines[0] - second * sines[0], inside)
    tl.store(place + apart, second * cosines[1] + first * sines[1], inside)


@triton.jit
def _load_pairs(first: tl.tensor, apart: tl.constexpr, mask: tl.tensor) -> tl.tuple:
    return tl.load(first, mask).to(tl.float32), tl.load(first + apart, mask).to(tl.float32)
