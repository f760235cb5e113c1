"""Works out which rows go to which rank and expert, and moves them. T tokens choose k experts each, over n ranks."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from hf_autotp.kernels.choice import kernels_for
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_to_all, exchange
from hf_autotp.sharding.spec import ShardSpec


class Copies(NamedTuple):
    """A choice of S copies of R rows, with at most c of each. Summing them is the gradient of making them."""

    sources: Tensor  # [S], the row of each copy
    places: Tensor  # [R, c], the copies of each row, or -1

    @classmethod
    def of(cls, sources: Tensor, columns: Tensor, shape: Sequence[int]) -> Self:
        """Numbers the copies that have these cells in a table [R, c]."""
        places = sources.new_full(shape, -1)
        places[sources, columns] = torch.arange(len(sources), device=sources.device)
        return cls(sources, places)

    def make(self, rows: Tensor) -> Tensor:
        """Returns the copies: [R, H] -> [S, H]."""
        return rows.index_select(0, self.sources)

    def sum(self, copies: Tensor, scales: Tensor | None = None) -> Tensor:
        """Adds up each row's copies in a fixed order, each times its scale: [S, H] -> [R, H]."""
        return kernels_for(copies.device).sum_rows(copies, self.places, scales)


class Pairs(NamedTuple):
    """The S pairs of a token and an expert that a rank computes, in the order of the experts."""

    copies: Copies  # of the tokens
    experts: Tensor  # [S], counted from the rank's first
    ends: Tensor  # of each expert's pairs
    scales: Tensor  # [S], the routing weights

    @classmethod
    def of(cls, index: Tensor, weights: Tensor, own: range, count: int) -> Self:
        """Picks the `count` pairs whose expert is among the `own`, from the tokens' experts and weights [R, k].

        A rank with none gets one of weight 0, so that it stays in the graph and its experts' gradients are zeros.
        """
        numbers = (index.flatten() - own.start).int()
        numbers, cells = numbers.masked_fill_(numbers < 0, len(own)).sort(stable=True)
        numbers, cells = numbers[: max(count, 1)], cells[: max(count, 1)]
        experts = numbers.clamp(max=len(own) - 1)
        ends = torch.searchsorted(
            experts, torch.arange(len(own), device=index.device, dtype=torch.int32), right=True, out_int32=True
        )
        copies = Copies.of(cells // index.size(1), cells % index.size(1), index.shape)
        return cls(copies, experts, ends, weights.flatten().gather(0, cells) * (numbers == experts))


class Dispatch:
    """The way of one call's tokens to the ranks that own their experts, and back.

    A token goes to a rank once, however many of its experts are there. So no more is sent than by a gather.
    """

    def __init__(self, index: Tensor, owned: ShardSpec, group: Group, is_scattered: bool) -> None:
        """Reads all ranks' choices [T, k]. If the tokens are not scattered, each rank has all, and none is sent."""
        ranks, self._group = group.size, group
        owners = torch.bucketize(index.T.contiguous(), _stops(owned.spans, index.device), right=True)  # n for no expert
        loads = owners.new_zeros(ranks + 1, len(index)).scatter_(0, owners, 1, reduce="add")[:ranks]
        self._goes = (loads > 0).view(ranks, ranks if is_scattered else 1, -1)  # [to, from, tokens]
        self._goes[:, :, 0] = True  # so that no rank is left without a row
        counts = torch.cat([loads.sum(1, keepdim=True), self._goes.sum(2)], 1).tolist()  # the one wait for the GPU
        self.pairs_by_rank: list[int] = [row[0] for row in counts]
        self._counts = [row[1:] for row in counts]

    def send(self, shard: Tensor) -> Tensor:
        """Returns the tokens that have an expert on this rank: [T/n, H] on each -> [R, H]."""
        rank = self._group.rank
        self._sent, self._received = [row[rank] for row in self._counts], self._counts[rank]
        targets, tokens = self._goes[:, rank].nonzero_static(size=sum(self._sent)).unbind(1)
        self._copies = Copies.of(tokens, targets, (len(shard), self._group.size))
        return exchange(shard, self._there, self._back)

    def received_of(self, *tables: Tensor) -> list[Tensor]:
        """Returns the rows of each table [T, k] that belong to the tokens from `send`."""
        tokens = self._goes[self._group.rank].flatten().nonzero_static(size=sum(self._received))[:, 0]
        return [table.index_select(0, tokens) for table in tables]

    def bring_back(self, terms: Tensor) -> Tensor:
        """Sums each token's terms on the rank that it came from: [R, H] on each -> [T/n, H]."""
        return exchange(terms, self._back, self._there)

    def _there(self, shard: Tensor) -> Tensor:
        return all_to_all(self._copies.make(shard), self._sent, self._received, self._group)

    def _back(self, rows: Tensor) -> Tensor:
        return self._copies.sum(all_to_all(rows, self._received, self._sent, self._group))


def copy_rows(rows: Tensor, copies: Copies) -> Tensor:
    return exchange(rows, copies.make, copies.sum)


def sum_copies(rows: Tensor, copies: Copies) -> Tensor:
    return exchange(rows, copies.sum, copies.make)


@cache
def _stops(spans: tuple[range, ...], device: torch.device) -> Tensor:
    return torch.tensor([span.stop for span in spans], device=device)
