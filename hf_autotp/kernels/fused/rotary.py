"""The rotary embedding of queries and keys, and its transpose for backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def rotated(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backwards: bool) -> tuple[Tensor, Tensor]:
    query, key = (heads if heads.stride(-1) == 1 else heads.contiguous() for heads in (query, key))
    rows, query_heads, positions, width = query.shape
    key_heads = key.size(1)
    new_query, new_key = _by_token(query), _by_token(key)
    tables = cos.contiguous(), sin.contiguous(), positions, positions * (cos.size(0) > 1)
    sizes = query_heads, key_heads, width // 2, _power_of_two(max(query_heads, key_heads)), _power_of_two(width // 2)
    _rotate[positions, rows](
        query, new_query, *query.stride()[:3], key, new_key, *key.stride()[:3], *tables, *sizes, backwards
    )
    return new_query, new_key


def _by_token(heads: Tensor) -> Tensor:
    """Room for `heads`, in the order of the linear layers around attention, so that neither needs a copy."""
    _, count, positions, width = heads.shape
    strides = positions * count * width, width, count * width, 1
    return torch.empty_strided(heads.shape, strides, dtype=heads.dtype, device=heads.device)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@triton.jit(do_not_specialize=["positions", "table_stride"])
def _rotate(
    query: tl.tensor,
    new_query: tl.tensor,
    query_row: int,  # strides
    query_head: int,
    query_position: int,
    key: tl.tensor,
    new_key: tl.tensor,
    key_row: int,
    key_head: int,
    key_position: int,
    cos: tl.tensor,
    sin: tl.tensor,
    positions: int,
    table_stride: int,
    query_heads: tl.constexpr,
    key_heads: tl.constexpr,
    half: tl.constexpr,
    padded_heads: tl.constexpr,
    padded_half: tl.constexpr,
    backwards: tl.constexpr,
) -> None:
    """One program turns all heads of one token."""
    position, row = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    head, feature = tl.arange(0, padded_heads)[:, None].to(tl.int64), tl.arange(0, padded_half)[None, :]
    in_half, entry = feature < half, (row * table_stride + position) * 2 * half + feature
    cosines, sines = _load_halves(cos + entry, half, in_half), _load_halves(sin + entry, half, in_half)
    if backwards:
        sines = -sines[1], -sines[0]
    token = row * positions + position

    source = query + row * query_row + position * query_position + head * query_head + feature
    target = new_query + (token * query_heads + head) * 2 * half + feature
    _turn(source, target, cosines, sines, half, in_half & (head < query_heads))
    source = key + row * key_row + position * key_position + head * key_head + feature
    target = new_key + (token * key_heads + head) * 2 * half + feature
    _turn(source, target, cosines, sines, half, in_half & (head < key_heads))


@triton.jit
def _load_halves(first: tl.tensor, half: tl.constexpr, mask: tl.tensor) -> tl.tuple:
    return tl.load(first, mask).to(tl.float32), tl.load(first + half, mask).to(tl.float32)


@triton.jit
def _turn(
    source: tl.tensor, target: tl.tensor, cos: tl.tuple, sin: tl.tuple, half: tl.constexpr, mask: tl.tensor
) -> None:
    first, second = _load_halves(source, half, mask)
    tl.store(target, first * cos[0] - second * sin[0], mask)
    tl.store(target + half, second * cos[1] + first * sin[1], mask)
