"""The surroundings in which a framework loads its model."""

from collections.abc import Iterator
from contextlib import contextmanager

from hf_autotp import _upstream
from hf_autotp.weights.deferring import deferring


@contextmanager
def leaving_weights_unread() -> Iterator[None]:
    """Has `from_pretrained` read no weight, and ignore the `device_map` that would put all of them on each GPU."""
    with deferring(), _upstream.without_device_maps():
        yield
