"""Decides from their sizes alone how a collective is hidden behind the matmul next to it, or is left out.

So all ranks of a group decide alike, and so does every run. Times are counted in the values that a rank could send.
"""

from functools import lru_cache
from itertools import accumulate, pairwise, starmap
from math import ceil
from typing import NamedTuple

BALANCE = 2000  # a rank's features at which a matmul takes as long as sending all its tokens: an H100 with NVLink
PIECE_COST = 2 * 10**7  # some 110 microseconds: a further collective's latency, and its launches on the host
FP8_TIME = 0.55  # of a matmul, as a share of its time in 16 bits
TILE = 128  # tokens, of which a piece has a multiple, to fill the matmul's tiles
KEPT_FROM = 2**18  # values; a model's tiny copy is to show what the real one keeps of long rows
REMADE_ABOVE = 2**23  # values of a shard, for whose memory a norm's second launch is a small price
LARGEST_HELD = 2**28  # values of a full [T, H]; in longer rows attention takes the time, and memory is short
_MOST_PIECES = 4
_MOST_LONG_PIECES = 16  # each adds to the weights' gradients in 16 bits, as a micro-batch does
_MOST_GROWTH = 3  # from one piece to the next; more would hide little on a slower link


class Sizes(NamedTuple):
    """The sizes of a matmul between [T, H] and [T, F/n], and of the collective of [T, H]."""

    tokens: int  # T/n
    width: int  # H
    features: int  # F/n, as the mean over the ranks
    ranks: int

    @property
    def wire(self) -> int:
        return self.tokens * (self.ranks - 1) * self.width

    @property
    def matmul(self) -> float:
        return self.tokens * self.ranks * self.width * self.features / BALANCE

    @property
    def is_long(self) -> bool:
        """Tells whether hiding all of the collective gains clearly more than it costs the host."""
        return self.wire > PIECE_COST

    @property
    def suits_keeping(self) -> bool:
        """Tells whether to keep the gathered input for backward, and not to gather it again.

        `features` are those of a whole block here. It is kept if that takes at most half as much as its weights do.
        """
        return self.wire >= KEPT_FROM and self.wire <= self.width * self.features / 2

    @property
    def suits_backlog(self) -> bool:
        """Tells whether backward should hold a few more [T, H] in order to put off the weights' gradients."""
        return self.is_long and self.tokens * self.ranks * self.width <= LARGEST_HELD


class Overlap(NamedTuple):
    """A way to run the two side by side."""

    sizes: Sizes
    pieces: tuple[slice, ...]  # of each rank's tokens, in the order of a gather; a scatter takes them in reverse
    own_tokens_first: bool = False  # which a rank multiplies while it gathers the others, in one piece

    @property
    def is_none(self) -> bool:
        return len(self.pieces) == 1 and not self.own_tokens_first

    def hidden(self, wire: float, matmul: float) -> float:
        """Returns the time saved, given what the collective and the matmul would take by themselves."""
        if self.own_tokens_first:
            return min(wire, matmul / self.sizes.ranks)
        arrived = multiplied = 0.0
        for piece in self.pieces:
            share = (piece.stop - piece.start) / max(1, self.sizes.tokens)
            arrived += share * wire
            multiplied = max(multiplied, arrived) + share * matmul
        return wire + matmul - multiplied

    def gain(self) -> float:
        if self.is_none:
            return 0
        cost = PIECE_COST / 2 if self.own_tokens_first else PIECE_COST * (len(self.pieces) - 1)
        return self.hidden(self.sizes.wire, self.sizes.matmul) - cost


def is_long_row(tokens: int, width: int) -> bool:
    """Tells whether a micro-batch is too large for a rank to hold a whole [T, H], if memory is being saved."""
    return tokens * width > LARGEST_HELD


def piece_length(tokens: int, width: int, ranks: int) -> int:
    """Returns how many of a rank's tokens go into one piece of a long row."""
    count = min(_MOST_LONG_PIECES, ceil(2 * tokens * ranks * width / LARGEST_HELD))
    return TILE * ceil(tokens / count / TILE)


@lru_cache
def scatter_overlap(sizes: Sizes) -> Overlap:
    """Returns the best way to hide a reduce-scatter behind the matmul that makes its input."""
    counts = range(1, min(_MOST_PIECES, max(1, sizes.tokens // (2 * TILE))) + 1)
    return max((_in_pieces(sizes, count) for count in counts), key=Overlap.gain)


@lru_cache
def gather_overlap(sizes: Sizes, in_one_piece: bool = False) -> Overlap:
    """Returns the best way to hide an all-gather behind the matmul that reads its result."""
    whole = _in_pieces(sizes, 1)
    ways = [whole if in_one_piece else scatter_overlap(sizes)]
    if sizes.is_long:
        ways.append(whole._replace(own_tokens_first=True))
    return max(ways, key=Overlap.gain)


def _in_pieces(sizes: Sizes, count: int) -> Overlap:
    """Sizes each piece so that it arrives just as the one before has been multiplied."""
    if count == 1 or not sizes.wire:
        return Overlap(sizes, (slice(0, sizes.tokens),))
    growth = min(max(sizes.matmul / sizes.wire, 1 / _MOST_GROWTH), _MOST_GROWTH)
    shares = [growth**index for index in range(count)]
    ends = (TILE * round(sizes.tokens / TILE * share / sum(shares)) for share in accumulate(shares[:-1]))
    bounds = sorted({0, *(min(end, sizes.tokens) for end in ends), sizes.tokens})
    return Overlap(sizes, tuple(starmap(slice, pairwise(bounds))))
