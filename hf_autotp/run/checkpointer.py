"""Finds, restores and saves a run's checkpoints, for every front."""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from deepspeed import DeepSpeedEngine

from hf_autotp.checkpoint.claim import Claim
from hf_autotp.checkpoint.integrity import (
    Checkpoint,
    check_has_optimizer,
    check_same_optimizer,
    check_same_steps,
    newest_intact,
    verify_named,
)
from hf_autotp.checkpoint.manifest import Progress
from hf_autotp.checkpoint.restoring import Restorer
from hf_autotp.checkpoint.rng_states import gather_rng_states, restore_rng_states, write_rng_states
from hf_autotp.checkpoint.settings import changed_settings, settings_of
from hf_autotp.checkpoint.shards import open_shards
from hf_autotp.checkpoint.store import Store, has_unfinished_save
from hf_autotp.checkpoint.writing import job_layout, writing_afterwards
from hf_autotp.data.loader import LoaderState
from hf_autotp.engine.groups import Regrouping
from hf_autotp.engine.sharded_model import updater_of
from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Mesh

Write = Callable[[Path], None]


class Batching(NamedTuple):
    """The way in which a run cuts its data into steps."""

    global_batch: int
    accumulation: int
    steps_per_epoch: int | None  # None for a stream


class Position(NamedTuple):
    """The point that a run has come to."""

    step: int
    loader_state: LoaderState
    batching: Batching


class Checkpointer:
    """Reads and writes one run's checkpoints.

    All ranks must call its methods together. What fails on one rank raises on all.
    """

    _store: Store

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._claims: dict[Path, Claim] = {}  # for the folders that this rank is its disk's leader in
        self.holds_claims = False  # until `release`, and not only during each save
        self.settings: dict[str, Any] = {}  # a front's, which a checkpoint records and a resume compares

    def open(self, folder: Path) -> None:
        """Makes `folder` the one that is saved to and rotated, and raises unless all ranks can write to it."""
        self._store = Store(folder, self._mesh)

    def claim(self) -> None:
        """Refuses the open folder if another job is saving into it, and keeps others out until `release`."""
        folder = self._store.folder

        def lock() -> None:
            if self._store.is_leader:
                self._claims.setdefault(folder.resolve(), Claim(folder)).lock()

        self._mesh.run_on_all(lock, lambda reason: RefusalError(f"No checkpoint can be saved in {folder}: {reason}."))

    def release(self) -> None:
        for claim in self._claims.values():
            claim.unlock()

    def tidy(self, folder: Path) -> None:
        """Clears away an unfinished save. A folder that has none is not written to."""
        if not any(self._mesh.all_gather(has_unfinished_save(folder))):
            return
        self.open(folder)
        with self._claiming():  # or the save may be a running job's
            self._store.tidy()

    def find_newest(self, folder: Path) -> Checkpoint:
        """Returns the newest intact checkpoint in `folder`, or raises if that cannot be resumed."""
        return self._resumable(newest_intact(folder, self._mesh))

    def find_named(self, path: Path, way_out: str) -> Checkpoint:
        """Returns the checkpoint at `path`, or raises if it is damaged or cannot be resumed."""
        return self._resumable(verify_named(path, self._mesh, way_out))

    def find_place(self, checkpoint: Checkpoint, batching: Batching) -> LoaderState | None:
        """Returns the checkpoint's place in the data, or None for a stock one, which has only its step."""
        global_batch, accumulation, steps_per_epoch = batching
        self.load(checkpoint, partial(check_same_steps, checkpoint, global_batch, steps_per_epoch, self._mesh.dp.size))
        if checkpoint.manifest is None:
            return None
        progress = checkpoint.manifest.progress
        return LoaderState(progress.epoch, progress.steps_in_epoch * accumulation)

    def restore(self, engine: DeepSpeedEngine, checkpoint: Checkpoint) -> Regrouping:
        """Loads the weights, the optimizer's state and the engine's counters, and warns of changed settings."""
        optimizer, manifest, updater = engine.optimizer.optimizer, checkpoint.manifest, updater_of(engine)
        regroupings, changes, missed = list[Regrouping](), list[str](), dict[str, int]()

        def load() -> None:
            check_same_optimizer(checkpoint, type(optimizer).__name__, optimizer.defaults)
            if self._mesh.rank == 0:
                changes.extend(changed_settings(checkpoint, engine, self.settings | settings_of(engine)))
            restorer = Restorer(engine, shards := open_shards(checkpoint.folder), self._mesh)
            restorer.load_weights()
            regroupings.append(restorer.load_optimizer(manifest.progress.learning_rates if manifest else None))
            missed.update(shards.missed_steps)

        with updater.watch.paused():
            self.load(checkpoint, load)
            layout = job_layout(engine, self._mesh)
            # The master weights may have more digits. ZeRO-3 has taken its weights from them already.
            if layout.zero_stage < 3 and (manifest is None or manifest.layout.dtype != layout.dtype):
                engine.optimizer.update_lp_params()
            updater.after_restore(missed)
        for change in dict.fromkeys(changes):
            warnings.warn(f"This run differs from that of {checkpoint.folder}: {change}", stacklevel=2)
        return regroupings[0]

    def restore_weights(self, engine: DeepSpeedEngine, path: Path, way_out: str) -> None:
        """Loads the weights alone from the checkpoint at `path`."""
        checkpoint = verify_named(path, self._mesh, way_out)

        def load() -> None:
            Restorer(engine, open_shards(checkpoint.folder), self._mesh).load_weights()
            engine.optimizer.refresh_fp32_params()

        with updater_of(engine).watch.paused():
            self.load(checkpoint, load)

    def restore_rng(self, checkpoint: Checkpoint, loader_state: LoaderState) -> LoaderState:
        """Sets the global generators, and returns `loader_state` with the random states that the loader needs."""
        if checkpoint.manifest is None:
            return loader_state
        return restore_rng_states(checkpoint.folder, loader_state, self._mesh)

    def load(self, checkpoint: Checkpoint, action: Callable[[], None]) -> None:
        """Runs an action that reads or checks the checkpoint, and refuses that on all ranks if it fails on any."""
        self._mesh.run_on_all(action, lambda reason: RefusalError(f"{checkpoint.folder} cannot be loaded: {reason}."))

    def save(
        self, engine: DeepSpeedEngine, folder: Path, position: Position, write: Write, write_state: Write | None = None
    ) -> Path:
        """Writes `folder/checkpoint-<step>` atomically, and returns that path.

        Args:
            write: Runs on every rank, and writes its part into the checkpoint folder that it gets. It calls
                `engine.save_checkpoint` inside `writing_shards`.
            write_state: Runs once on each disk, and writes the front's small files, which `amend` can replace.
        """
        self._mesh.barrier_without_timeout("save a checkpoint")
        self.open(folder)
        updater_of(engine).take_edits()
        settings = self._mesh.broadcast(lambda: self.settings | settings_of(engine))
        write_small_files = self._small_files_writer(position, write_state)

        def write_part(checkpoint: Path) -> None:
            write(checkpoint)
            if self._store.is_leader:
                write_small_files(checkpoint)

        with self._claiming():
            return self._store.save(write_part, job_layout(engine, self._mesh), _progress(engine, position), settings)

    def writing_shards(self, engine: DeepSpeedEngine) -> AbstractContextManager[None]:
        return writing_afterwards(engine, self._store, self._mesh)

    def amend(self, engine: DeepSpeedEngine, checkpoint: Path, position: Position, write_state: Write) -> None:
        """Replaces the small files of the checkpoint just saved, all or none, after an evaluation has changed them."""
        self._store.amend(checkpoint, self._small_files_writer(position, write_state), _progress(engine, position))

    def rotate(self, limit: int, step: int, protected: Collection[Path]) -> None:
        """Removes old checkpoints from the open folder, until `limit` or the `protected` ones are left."""
        self._store.rotate(limit, step, protected)

    @contextmanager
    def _claiming(self) -> Iterator[None]:
        try:
            self.claim()
            yield
            if self._store.is_leader:
                self._claims[self._store.folder.resolve()].note_checkpoints()
        finally:
            if not self.holds_claims:
                self.release()

    def _resumable(self, checkpoint: Checkpoint) -> Checkpoint:
        self.load(checkpoint, partial(check_has_optimizer, checkpoint))
        return checkpoint

    def _small_files_writer(self, position: Position, write_state: Write | None) -> Write:
        rng_states = gather_rng_states(position.loader_state, self._mesh)

        def write(folder: Path) -> None:
            write_rng_states(rng_states, folder)
            if write_state is not None:
                write_state(folder)

        return write


def _progress(engine: DeepSpeedEngine, position: Position) -> Progress:
    step, loader_state, batching = position
    return Progress(
        step=step,
        epoch=loader_state.epoch,
        steps_in_epoch=loader_state.batches // batching.accumulation,
        steps_per_epoch=batching.steps_per_epoch,
        global_batch=batching.global_batch,
        learning_rates=[float(group["lr"]) for group in engine.optimizer.param_groups],
    )
