"""Numbers the rows that a mixture's tokens become, and sums them again. ../routes.py describes the tally.

Each result is written by one program, so there are no atomics, and a run comes out the same each time.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_autotp.kernels.fused.launching import Launcher, power_of_two
from hf_autotp.kernels.routes import Counts, Deal, Routes

_BLOCK = 1024  # features for one program
_TOKENS = 64  # for one program


def tally_routes(index: Tensor, deal: Deal) -> Tensor:
    table = index.new_empty(len(deal.own) + 2 * deal.ranks + 1, len(index), dtype=torch.int32)
    tensors = index.contiguous(), _on_device(deal.edges, index.device), table
    _count((-(-len(index) // _BLOCK), len(table), 1), tensors, *_sizes(index, deal), _BLOCK)
    table.view(-1).cumsum_(0)
    return table


def list_routes(index: Tensor, tally: Tensor, deal: Deal, counts: Counts) -> Routes:
    length = len(index) // deal.ranks if deal.is_scattered else 0
    routes = Routes(
        index.new_zeros(3, max(counts.pairs, 1)),
        index.new_empty(counts.received, index.size(1)),
        index.new_empty(counts.sent),
        index.new_empty(length, deal.ranks),
    )
    # The lists' lengths are no arguments, since `Launcher` would keep an entry for each.
    tensors = index.contiguous(), tally, *routes.pairs.unbind(), *routes[1:]
    _list((-(-len(index) // _TOKENS), 1, 1), tensors, *_sizes(index, deal), _TOKENS)
    return routes


def _sizes(index: Tensor, deal: Deal) -> tuple[int, ...]:
    (tokens, choices), own = index.shape, deal.own
    return tokens, choices, power_of_two(choices), own.start, len(own), deal.rank, deal.ranks, deal.is_scattered


@cache
def _on_device(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(numbers, device=device)


def sum_rows(copies: Tensor, places: Tensor, scales: Tensor | None) -> Tensor:
    (rows, columns), width = places.shape, copies.size(1)
    sums = copies.new_empty(rows, width)
    tensors = copies.contiguous(), places, sums if scales is None else scales.contiguous(), sums
    _sum_rows((rows, -(-width // _BLOCK), 1), tensors, width, columns, scales is not None, _BLOCK)
    return sums


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def _count(
    index: tl.tensor,
    edges: tl.tensor,
    table: tl.tensor,
    tokens: int,
    choices: tl.constexpr,
    padded_choices: tl.constexpr,
    first: tl.constexpr,
    own: tl.constexpr,
    rank: tl.constexpr,
    ranks: tl.constexpr,
    is_scattered: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Fills a block of one row of the table."""
    token, row = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block), tl.program_id(1)
    choice = tl.arange(0, padded_choices)[None, :]
    chosen = tl.load(
        index + token[:, None] * choices + choice, (token[:, None] < tokens) & (choice < choices), other=-1
    )
    is_expert, is_incoming, is_load = row < own, row == own + ranks, row > own + ranks
    target = tl.where(is_expert | is_incoming, rank, tl.where(is_load, row - own - ranks - 1, row - own))
    start = tl.where(is_expert, first + row, tl.load(edges + target))
    stop = tl.where(is_expert, start + 1, tl.load(edges + target + 1))
    count = tl.sum(((chosen >= start) & (chosen < stop)).to(tl.int32), 1)
    if is_scattered:
        length = tokens // ranks
        is_listed = ((count > 0) | (token % length == 0)) & (is_incoming | (token // length == rank))
    else:
        is_listed = is_incoming & (token >= 0)
    tl.store(table + row.to(tl.int64) * tokens + token, tl.where(is_expert | is_load, count, is_listed), token < tokens)


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def _list(
    index: tl.tensor,
    tally: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    cells: tl.tensor,
    pair_places: tl.tensor,
    sent: tl.tensor,
    sent_places: tl.tensor,
    tokens: int,
    choices: tl.constexpr,
    padded_choices: tl.constexpr,
    first: tl.constexpr,
    own: tl.constexpr,
    rank: tl.constexpr,
    ranks: tl.constexpr,
    is_scattered: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Puts a block of tokens into each list."""
    token = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    choice, inside = tl.arange(0, padded_choices), token < tokens
    row = _place_in(tally, own + ranks, own + ranks, token, tokens, inside)[:, None]
    is_cell, cell = (row >= 0) & (choice[None, :] < choices), token[:, None] * choices + choice[None, :]
    expert = tl.load(index + cell, is_cell, other=-1) - first
    is_own = is_cell & (expert >= 0) & (expert < own)
    # The tally has counted all of a token's choices of an expert, which may be several.
    are_left = (expert[:, :, None] == expert[:, None, :]) & (choice[:, None] <= choice[None, :])[None]
    place = tl.load(tally + expert * tokens + token[:, None], is_own) - tl.sum(are_left.to(tl.int32), 2)
    tl.store(experts + place, expert, is_own)
    tl.store(rows + place, row, is_own)
    tl.store(cells + place, cell, is_own)
    tl.store(pair_places + row * choices + choice[None, :], tl.where(is_own, place, -1), is_cell)
    if is_scattered:
        local = token - rank * (tokens // ranks)
        is_in_shard = (local >= 0) & (local < tokens // ranks)
        for target in tl.static_range(ranks):
            entry = _place_in(tally, own, own + target, token, tokens, is_in_shard)
            tl.store(sent + entry, local, entry >= 0)
            tl.store(sent_places + local * ranks + target, entry, is_in_shard)


@triton.jit
def _place_in(
    tally: tl.tensor, first_row: tl.constexpr, row: tl.constexpr, token: tl.tensor, tokens: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Returns the tokens' places in the list that starts at `first_row`, or -1 for those that `row` has not counted."""
    start = tl.load(tally + first_row * tokens.to(tl.int64) - 1)
    entry = tally + row * tokens.to(tl.int64) + token
    before, after = tl.load(entry - 1, mask, other=0), tl.load(entry, mask, other=0)
    return tl.where(after > before, before - start, -1).to(tl.int64)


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
