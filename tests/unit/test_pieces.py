"""The choice of how to hide a collective."""

from itertools import pairwise

from hypothesis import given
from hypothesis.strategies import builds, integers

from hf_autotp.parallel.matmul.pieces import TILE, Sizes, gather_overlap, scatter_overlap

SIZES = builds(Sizes, integers(1, 2**17), integers(1, 2**14), integers(1, 2**15), integers(2, 8))


@given(SIZES)
def test_the_pieces_hold_each_token_once(sizes):
    for pieces in gather_overlap(sizes).pieces, scatter_overlap(sizes).pieces:
        assert (pieces[0].start, pieces[-1].stop) == (0, sizes.tokens)
        assert all(piece.stop > piece.start and piece.start % TILE == 0 for piece in pieces)
        assert all(first.stop == second.start for first, second in pairwise(pieces))


def test_a_short_collective_stays_whole():
    qwen_at_micro_batch_1 = Sizes(1024, 3584, 9472, 4)
    assert gather_overlap(qwen_at_micro_batch_1).is_none
    assert scatter_overlap(qwen_at_micro_batch_1).is_none


def test_a_ranks_own_tokens_hide_a_gather_among_few_ranks():
    assert gather_overlap(Sizes(4096, 3584, 9472, 4)).own_tokens_first


def test_among_many_ranks_a_gather_starts_with_its_smallest_piece():
    counts = [piece.stop - piece.start for piece in gather_overlap(Sizes(4096, 4096, 3584, 8)).pieces]
    assert len(counts) > 2
    assert counts == sorted(counts)
