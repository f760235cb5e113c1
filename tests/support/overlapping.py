"""Has a tiny model hide its collectives as a large one would, and makes those collectives late."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch

from hf_autotp import _upstream
from hf_autotp.parallel.matmul import pieces

# By the features at which a matmul takes as long as a collective. Tiny layers have 4 to 50 on a rank.
LINKS = {"fast link": 2, "slow link": 40}
DELAY = 2 * 10**7  # cycles, or some 10 milliseconds: far longer than any kernel of a tiny model


@contextmanager
def overlapping(link="slow link", width=32):
    """On a slow link, gathers go in pieces. On a fast one, a rank's own tokens hide them.

    `width` is the model's hidden size.
    """
    try:
        with patch.multiple(pieces, BALANCE=LINKS[link] * width / 32, PIECE_COST=2, TILE=1, REMADE_ABOVE=0):
            _forget_choices()
            yield
    finally:
        _forget_choices()


def _forget_choices():
    pieces.gather_overlap.cache_clear()
    pieces.scatter_overlap.cache_clear()


@contextmanager
def late_collectives():
    """Has each overlapped collective read its input and write its output late. Until then the output is NaN."""
    late = {name: partial(_late, getattr(_upstream, name)) for name in ("group_all_gather", "group_reduce_scatter")}
    with patch.multiple(_upstream, **late):
        yield


def _late(collective, group, output, source, options):
    if not options.asyncOp:
        return collective(group, output, source, options)
    output.fill_(torch.nan)
    if not output.is_cuda:
        return _AtWait(partial(collective, group, output, source, options))
    # NCCL's stream waits for the one that is current. Nothing here keeps the tensors, so one freed early is reused.
    delayed = torch.cuda.Stream()
    delayed.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(delayed):
        torch.cuda._sleep(DELAY)
        return collective(group, output, source, options)


class _AtWait:
    """gloo has no streams, so the collective starts only when it is waited for."""

    def __init__(self, start):
        self.start = start

    def wait(self):
        self.start().wait()
