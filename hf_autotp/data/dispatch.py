"""Dispatches the batches of one process to the DP replicas, round-robin. Only each replica's first rank reads.

The job's first rank fixes the order, so each row is seen once an epoch whatever the ranks' seeds. Where the last
round is short, the remaining replicas get a padding batch: they run it for the collectives, at a weight of 0.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import partial
from itertools import chain, islice, tee
from typing import Any, NamedTuple, Protocol

from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_pt_utils import find_batch_size

from hf_autotp.mesh import Group
from hf_autotp.rng import continuing_from, get_rng_states

CHUNK_ROUNDS = 1024


class Dispatched(NamedTuple):
    batch: Any
    rows: int  # 0 for a padding batch


class Dispatcher(Protocol):
    def epoch(self, skip: int) -> Iterator[Dispatched]:
        """Yields this replica's batches for one epoch, without the first `skip` rounds.

        The order is drawn, and the rounds are skipped, at once; each batch is made when it is asked for.
        """


def make_dispatcher(loader: Iterable[Any], dp: Group) -> Dispatcher:
    is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    if isinstance(loader, DataLoader) and is_indexed and hasattr(loader.batch_sampler, "__len__"):
        return _IndexDispatcher(loader, dp)
    return _StreamDispatcher(loader, dp)


def _pad(round_: list[Dispatched], replicas: int) -> list[Dispatched]:
    return round_ + [Dispatched(round_[0].batch, 0)] * (replicas - len(round_))


class _IndexDispatcher:
    """Dispatches lists of row numbers, many rounds at a time; each replica loads and collates its own rows."""

    def __init__(self, loader: DataLoader[Any], dp: Group) -> None:
        self.sampler: Any = loader.batch_sampler
        self.dp = dp
        self.own_batches: Iterator[Dispatched] = iter(())  # for the loader
        self.loader = DataLoader(
            loader.dataset,
            batch_sampler=self,
            collate_fn=loader.collate_fn,
            generator=loader.generator,
            multiprocessing_context=loader.multiprocessing_context,
            num_workers=loader.num_workers,
            persistent_workers=loader.persistent_workers,
            pin_memory=loader.pin_memory,
            prefetch_factor=loader.prefetch_factor,
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn,
        )

    def epoch(self, skip: int) -> Iterator[Dispatched]:
        # The order is drawn when the loader first asks, so random numbers are used in the order of one process.
        self.own_batches, counted = tee(self._own_batches(skip))
        batches = iter(self.loader)
        counted = chain(list(islice(counted, 1)), counted)
        return (Dispatched(batch, dispatched.rows) for batch, dispatched in zip(batches, counted, strict=True))

    def __iter__(self) -> Iterator[list[int]]:
        """Serves as the loader's batch sampler. One loader serves all epochs, so that persistent workers stay alive."""
        for dispatched in self.own_batches:
            yield dispatched.batch

    def _own_batches(self, skip: int) -> Iterator[Dispatched]:
        chunks = self._chunks(skip)  # lazy, so it never starts on the other replicas
        while chunk := self.dp.scatter(lambda: next(chunks)):
            yield from chunk

    def _chunks(self, skip: int) -> Iterator[list[list[Dispatched]]]:
        """Yields each replica's next batches, and none once the epoch has ended."""
        replicas = self.dp.size
        order = islice(self.sampler, skip * replicas, None)
        batches = list(islice(order, CHUNK_ROUNDS * replicas))
        rng_states = get_rng_states()  # a sampler that draws as it goes must draw the same after a resume
        while True:
            chunk = [Dispatched(list(rows), len(rows)) for rows in batches]
            if short := len(chunk) % replicas:
                chunk[-short:] = _pad(chunk[-short:], replicas)
            yield [chunk[replica::replicas] for replica in range(replicas)]
            with continuing_from(rng_states):
                batches = list(islice(order, CHUNK_ROUNDS * replicas))


class _StreamDispatcher:
    """Dispatches collated batches of a stream, which can be read only in order, so the job's first rank reads all."""

    def __init__(self, loader: Iterable[Any], dp: Group) -> None:
        self.loader, self.dp = loader, dp
        if isinstance(loader, DataLoader) and loader.batch_sampler is not None:
            self.loader = counting = copy(loader)
            counting.collate_fn = partial(_collate_and_count, loader.collate_fn)

    def epoch(self, skip: int) -> Iterator[Dispatched]:
        rounds = self._rounds()
        self.dp.broadcast(lambda: deque(islice(rounds, skip), maxlen=0))
        ended: list[Dispatched | None] = [None] * self.dp.size
        return iter(lambda: self.dp.scatter(lambda: next(rounds, ended)), None)

    def _rounds(self) -> Iterator[list[Any]]:
        batches = (
            item if isinstance(item, Dispatched) else Dispatched(item, find_batch_size(item) or 1)
            for item in self.loader
        )
        while round_ := list(islice(batches, self.dp.size)):
            yield _pad(round_, self.dp.size)


def _collate_and_count(collate: Callable[[list[Any]], Any], rows: list[Any]) -> Dispatched:
    """Returns a batch with its number of rows.

    Its shape does not tell: padding-free rows become one, and a preference pair two.
    """
    return Dispatched(collate(rows), len(rows))
