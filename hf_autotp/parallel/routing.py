"""Works out which rows go to which rank and expert, and moves them. T tokens choose k experts each, over n ranks."""

from itertools import chain, pairwise
from typing import NamedTuple, Self

from torch import Tensor

from hf_autotp.kernels.choice import kernels_for
from hf_autotp.kernels.routes import Counts, Deal, Routes
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_to_all, exchange


class Copies(NamedTuple):
    """A choice of S copies of R rows, with at most c of each. Summing them is the gradient of making them."""

    sources: Tensor  # [S], the row of each copy
    places: Tensor  # [R, c], the copies of each row, or -1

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
    def of(cls, routes: Routes, ends: Tensor, weights: Tensor) -> Self:
        experts, tokens, cells = routes.pairs.unbind()
        return cls(Copies(tokens, routes.pair_places), experts, ends.contiguous(), weights.flatten().gather(0, cells))

    @classmethod
    def of_all(cls, index: Tensor, weights: Tensor, experts: int) -> Self:
        """Returns the pairs of a rank that has all tokens and all experts, from the tokens' choices [T, k]."""
        kernels, deal = kernels_for(index.device), Deal((0, experts))
        tally = kernels.tally_routes(index, deal)
        routes = kernels.list_routes(index, tally, deal, Counts(index.numel(), len(index)))
        return cls.of(routes, tally[:experts, -1], weights)


class Dispatch:
    """The way of one call's tokens to the ranks that own their experts, and back.

    A token goes to a rank once, however many of its experts are there. So no more is sent than by a gather.
    """

    def __init__(self, deal: Deal, group: Group) -> None:
        self._deal, self._group = deal, group

    def route(self, index: Tensor, weights: Tensor) -> Pairs:
        """Reads all ranks' choices and their weights [T, k], and returns this rank's pairs. It waits for the GPU."""
        deal, kernels, own = self._deal, kernels_for(index.device), len(self._deal.own)
        tally = kernels.tally_routes(index, deal)
        by_shard = _counts_by_shard(tally[own - 1 :], deal.ranks if deal.is_scattered else 1)
        self._sent, self._received = list(map(sum, by_shard[: deal.ranks])), by_shard[deal.ranks]
        self.pairs_by_rank = list(map(sum, by_shard[deal.ranks + 1 :]))
        counts = Counts(self.pairs_by_rank[deal.rank], sum(self._received), sum(self._sent))
        routes = kernels.list_routes(index, tally, deal, counts)
        self._copies = Copies(routes.sent, routes.sent_places)
        if counts.pairs:
            return Pairs.of(routes, tally[:own, -1], weights)
        # One pair of weight 0 keeps the rank in the graph, and gives its experts gradients of zeros.
        return Pairs.of(routes, tally.new_ones(own), 0 * weights)

    def send(self, shard: Tensor) -> Tensor:
        """Returns the tokens that have an expert on this rank: [T/n, H] on each -> [R, H]."""
        return exchange(shard, self._there, self._back)

    def bring_back(self, terms: Tensor) -> Tensor:
        """Sums each token's terms on the rank that it came from: [R, H] on each -> [T/n, H]."""
        return exchange(terms, self._back, self._there)

    def _there(self, shard: Tensor) -> Tensor:
        return all_to_all(self._copies.make(shard), self._sent, self._received, self._group)

    def _back(self, rows: Tensor) -> Tensor:
        return self._copies.sum(all_to_all(rows, self._received, self._sent, self._group))


def _counts_by_shard(tally: Tensor, shards: int) -> list[list[int]]:
    """Returns what each row of a tally but the first has counted in each shard of the tokens."""
    length = tally.size(1) // shards
    first, *rows = tally[:, length - 1 :: length].tolist()
    counts = [after - before for before, after in pairwise(chain(first[-1:], *rows))]
    return [counts[start : start + shards] for start in range(0, len(counts), shards)]


def copy_rows(rows: Tensor, copies: Copies) -> Tensor:
    return exchange(rows, copies.make, copies.sum)


def sum_copies(rows: Tensor, copies: Copies) -> Tensor:
    return exchange(rows, copies.sum, copies.make)
