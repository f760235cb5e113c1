"""The progress bar of a long load, save, resume or export."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from transformers.utils.logging import tqdm

DELAY = 2.0  # seconds, so that short work shows nothing

Advance = Callable[[int], object]  # takes the bytes since its last call


@contextmanager
def showing_progress(description: str, total_bytes: int) -> Iterator[Advance]:
    """Shows how far the first rank has come with its own share, unless transformers' bars are switched off."""
    is_first_rank = os.environ.get("RANK", "0") == "0"
    timing = {"delay": DELAY, "mininterval": DELAY / 2}  # a job's log file keeps each update
    with tqdm(
        desc=description, total=total_bytes, unit="B", unit_scale=True, disable=not is_first_rank, **timing
    ) as bar:
        yield bar.update


def unseen(count: int) -> None:
    """Takes the place of a bar where there is none."""
