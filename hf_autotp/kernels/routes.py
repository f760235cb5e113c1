"""Numbers the rows that a mixture's tokens become, in plain PyTorch. T tokens choose k experts each, over n ranks.

A tally is the running sum, row after row, of a table with a column for each token:

| Rows | Each has                                                                  |
|------|---------------------------------------------------------------------------|
| E    | The token's choices of one of this rank's experts                         |
| n    | 1 if the token is in this rank's shard, and goes to that rank             |
| 1    | 1 if the token comes to this rank                                         |
| n    | The token's choices of that rank's experts                                |

So it gives the host each count in one reading, and gives each token its place in each list.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Deal(NamedTuple):
    """The way in which a TP group holds the experts and the tokens."""

    edges: tuple[int, ...]  # each rank's first expert, and the number of all
    rank: int = 0
    is_scattered: bool = False  # or else each rank has all tokens, and none is sent

    @property
    def ranks(self) -> int:
        return len(self.edges) - 1

    @property
    def own(self) -> range:
        return range(*self.edges[self.rank : self.rank + 2])


class Counts(NamedTuple):
    pairs: int  # S, of a token and one of this rank's experts
    received: int  # R, the tokens that come to this rank
    sent: int = 0


class Routes(NamedTuple):
    """A rank's lists. Each of `places` has the entries of a list that a token has become, or -1."""

    pairs: Tensor  # [3, S]: the expert among the rank's, the token among the R, and the cell in [T, k]
    pair_places: Tensor  # [R, k]
    sent: Tensor  # the tokens of the shard, by the rank that they go to
    sent_places: Tensor  # [T/n, n]


def tally_routes(index: Tensor, deal: Deal) -> Tensor:
    """Returns the tally of the tokens' experts [T, k], as [E + 2n + 1, T] in int32."""
    tokens, edges = torch.arange(len(index), device=index.device), index.new_tensor(deal.edges)[:, None, None]
    loads, length = ((index >= edges[:-1]) & (index < edges[1:])).sum(2), len(index) // deal.ranks
    if deal.is_scattered:
        goes = (loads > 0) | (tokens % length == 0)  # so that no rank is left without a row
        outgoing, incoming = goes & (tokens // length == deal.rank), goes[deal.rank]
    else:
        outgoing, incoming = torch.zeros_like(loads), torch.ones_like(tokens)
    table = torch.cat([_hits(index, deal).sum(2), outgoing, incoming[None], loads])
    return table.view(-1).cumsum(0, dtype=torch.int32).view(table.shape)


def list_routes(index: Tensor, tally: Tensor, deal: Deal, counts: Counts) -> Routes:
    """Returns the lists that a tally has counted. If the rank has no pairs, that list has one entry of zeros."""
    table = tally.view(-1).diff(prepend=tally.new_zeros(1)).view(tally.shape)[len(deal.own) :]
    experts, tokens, choices = _hits(index, deal).nonzero().unbind(1)
    rows, cells = table[deal.ranks].cumsum(0)[tokens] - 1, tokens * index.size(1) + choices
    pairs = torch.stack([experts, rows, cells]) if counts.pairs else index.new_zeros(3, 1)
    length = len(index) // deal.ranks if deal.is_scattered else 0
    targets, sent = table[: deal.ranks, deal.rank * length : (deal.rank + 1) * length].nonzero().unbind(1)
    pair_places = _places(rows, choices, (counts.received, index.size(1)))
    return Routes(pairs, pair_places, sent, _places(sent, targets, (length, deal.ranks)))


def sum_rows(copies: Tensor, places: Tensor, scales: Tensor | None) -> Tensor:
    """Returns [R, H]: for each row of `places` [R, c], the sum of those `copies` [S, H] times their scales [S]."""
    total = copies.new_zeros(len(places), copies.size(1), dtype=torch.promote_types(copies.dtype, torch.float32))
    for column in places.unbind(1):
        term = copies[column] if scales is None else copies[column] * scales[column, None].to(total.dtype)
        total += term.masked_fill_(column[:, None] < 0, 0)
    return total.to(copies.dtype)


def _hits(index: Tensor, deal: Deal) -> Tensor:
    """Tells of each of the rank's experts which choices are for it: [E, T, k]."""
    return index == torch.arange(deal.own.start, deal.own.stop, device=index.device)[:, None, None]


def _places(rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> Tensor:
    places = rows.new_full(shape, -1)
    places[rows, columns] = torch.arange(len(rows), device=rows.device)
    return places
