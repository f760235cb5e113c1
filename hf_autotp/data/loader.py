"""The data loader of a rank: the same batches on all ranks of a TP group, because only the first one makes them."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from math import ceil
from typing import Any, Self

from accelerate.data_loader import DataLoaderShard, prepare_data_loader
from accelerate.utils import DataLoaderConfiguration, send_to_device
from torch.utils.data import DataLoader
from transformers.trainer_utils import has_length

from hf_autotp import _upstream
from hf_autotp.data.coverage import check_coverage, refuse_sharded_data
from hf_autotp.data.dispatch import Dispatched, make_dispatcher
from hf_autotp.data.workers import shield_workers
from hf_autotp.mesh import Mesh
from hf_autotp.parallel.masks import note_padding
from hf_autotp.rng import RngStates, get_rng_states, set_rng_states


@dataclass
class LoaderState:
    epoch: int = 0
    batches: int = 0  # that each replica has been given in this epoch
    # Samplers, datasets and collators draw from the global generators. Only a rank that loads batches has these.
    at_epoch_start: RngStates = field(default_factory=list)
    at_last_fetch: RngStates = field(default_factory=list)

    def advance(self, ends_epoch: bool) -> None:
        self.epoch, self.batches = (self.epoch + 1, 0) if ends_epoch else (self.epoch, self.batches + 1)


class GroupLoader:
    """Wraps the loader that one process would use. All ranks must make it, and iterate over it, together."""

    rows = 0  # real rows in the batch last given; none in a padding batch
    rows_seen = 0  # by this replica, since iteration began
    end_of_dataloader = False

    def __init__(self, loader: DataLoader[Any], mesh: Mesh, settings: DataLoaderConfiguration) -> None:
        refuse_sharded_data(loader)
        self._mesh, self._non_blocking, self._skip = mesh, settings.non_blocking, 0
        self._state = LoaderState()
        if isinstance(loader, DataLoader) and not isinstance(loader, DataLoaderShard):
            # Gives the sampler the seeding and `set_epoch` that it has under the plain Trainer.
            loader = prepare_data_loader(
                loader,
                num_processes=1,
                process_index=0,
                use_seedable_sampler=settings.use_seedable_sampler,
                data_seed=settings.data_seed,
            )
        self._loader = loader
        plain = getattr(loader, "base_dataloader", loader)
        if isinstance(plain, DataLoader):
            shield_workers(plain)
        self._dispatcher = make_dispatcher(plain, mesh.dp)
        self._next_epoch = 0
        mesh.barrier("make a data loader")
        check_coverage(plain, mesh)
        self._rounds = mesh.broadcast(lambda: ceil(len(loader) / mesh.dp.size) if has_length(loader) else None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        if self._rounds is None:
            raise TypeError("A stream has no length.")
        return max(0, self._rounds - self._skip)

    @property
    def is_full(self) -> bool:
        """Tells whether the batch last given has as many rows as a batch may have."""
        return self.rows == getattr(getattr(self._loader, "batch_sampler", None), "batch_size", None)

    def set_epoch(self, epoch: int) -> None:
        self._next_epoch = epoch

    def without_first(self, batches: int) -> Self:
        resumed = copy(self)
        resumed._skip = batches
        return resumed

    def tracking(self, state: LoaderState) -> Self:
        """Returns a copy that keeps `state` at the place that it has reached."""
        tracked = copy(self)
        tracked._state = state
        return tracked

    def gather(self, results: Sequence[Any]) -> list[Any]:
        """Returns all replicas' results for the rows of the batch last given, in order and without padding batches."""
        mine = send_to_device(list(results[: self.rows]), "cpu")
        self._mesh.barrier("gather results")
        return [result for each in self._mesh.dp.all_gather(mine) for result in each]

    def __iter__(self) -> Iterator[Any]:
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(self._next_epoch)
        self.rows_seen, self.end_of_dataloader = 0, False
        batches = _mark_last(self._fetch())  # lazy, so it never starts on the other ranks
        self._state.epoch, self._state.batches = self._next_epoch, self._skip
        with _upstream.as_running_loader(self):
            while not self.end_of_dataloader:
                self._mesh.barrier("load a batch")
                dispatched, self.end_of_dataloader = self._mesh.tp.broadcast(partial(self._next, batches))
                if dispatched is not None:
                    self.rows = dispatched.rows
                    self.rows_seen += dispatched.rows
                    self._state.advance(ends_epoch=self.end_of_dataloader)
                    batch = send_to_device(dispatched.batch, self._mesh.device, non_blocking=self._non_blocking)
                    note_padding(dispatched.batch, batch)
                    yield batch
        self._next_epoch += 1

    def _next(self, batches: Iterator[tuple[Dispatched | None, bool]]) -> tuple[Dispatched | None, bool]:
        """Returns the next batch and whether it is the last. If one replica cannot make its batch, all raise."""
        try:
            item = next(batches, (None, True))
        except Exception as error:
            self._mesh.dp.first_reason(f"Rank {self._mesh.rank} failed with {type(error).__name__}: {error}")
            raise
        if reason := self._mesh.dp.first_reason(None):
            raise RuntimeError(reason)
        return item

    def _fetch(self) -> Iterator[Dispatched]:
        """Yields the dispatcher's batches, made from the random states that an unbroken run would have had."""
        state = self._state
        if self._skip and state.at_epoch_start:
            present = get_rng_states()
            set_rng_states(state.at_epoch_start)
            batches = self._dispatcher.epoch(self._skip)
            set_rng_states(state.at_last_fetch)
            ahead = list(islice(batches, 1))  # `_mark_last` had fetched this one before the checkpoint
            set_rng_states(present)
            yield from ahead
        else:
            state.at_epoch_start = get_rng_states()
            batches = self._dispatcher.epoch(self._skip)
        while True:
            state.at_last_fetch = get_rng_states()
            if (dispatched := next(batches, None)) is None:
                return
            yield dispatched


def _mark_last(batches: Iterator[Dispatched]) -> Iterator[tuple[Dispatched | None, bool]]:
    current = next(batches, None)
    while current is not None:
        following = next(batches, None)
        # A pickled GPU tensor would land on the sender's GPU.
        yield current._replace(batch=send_to_device(current.batch, "cpu")), following is None
        current = following
