"""Saves and rotates a run's checkpoints, in the foreground or the background, for every front."""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from uuid import uuid4

from deepspeed import DeepSpeedEngine

from hf_autotp.checkpoint.background import Channel, background, channel_of
from hf_autotp.checkpoint.claim import Claim
from hf_autotp.checkpoint.manifest import Manifest, Progress
from hf_autotp.checkpoint.rng_states import gather_rng_states, write_rng_states
from hf_autotp.checkpoint.room import lack_of_room, model_bytes, offloaded_moment_bytes, shard_bytes
from hf_autotp.checkpoint.settings import settings_of
from hf_autotp.checkpoint.snapshot import Snapshot
from hf_autotp.checkpoint.store import Amendment, Store, has_unfinished_save
from hf_autotp.checkpoint.writing import job_layout, writing_afterwards
from hf_autotp.data.loader import LoaderState
from hf_autotp.durable import files_in
from hf_autotp.engine.sharded_model import updater_of
from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Mesh
from hf_autotp.weights.files import Put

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
    """Writes one run's checkpoints.

    All ranks must call its methods together. What fails on one rank raises on all.
    """

    _store: Store
    _channel: Channel

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._claims: dict[Path, Claim] = {}  # for the folders that this rank is its disk's leader in
        self.holds_claims = False  # until `close`, and not only during each save
        self.settings: dict[str, Any] = {}  # a front's, which a checkpoint records and a resume compares
        self._snapshot: Snapshot | None = None  # for saves in the background

    @property
    def has_background(self) -> bool:
        return self._snapshot is not None

    def open(self, folder: Path) -> None:
        """Makes `folder` the one that is saved to and rotated, and raises unless all ranks can write to it."""
        self.wait()
        self._store = Store(folder, self._mesh)

    def claim(self) -> None:
        """Refuses the open folder if another job is saving into it, and keeps others out until `close`."""
        folder = self._store.folder

        def lock() -> None:
            if self._store.is_leader:
                self._claims.setdefault(folder.resolve(), Claim(folder)).lock()

        self._mesh.run_on_all(lock, lambda reason: RefusalError(f"No checkpoint can be saved in {folder}: {reason}."))

    def tidy(self, folder: Path) -> None:
        """Clears away an unfinished save. A folder that has none is not written to."""
        if not any(self._mesh.all_gather(has_unfinished_save(folder))):
            return
        self.open(folder)
        with self._claiming():  # or the save may be a running job's
            self._store.tidy()

    def use_background(
        self,
        engine: DeepSpeedEngine,
        saves_model: bool,
        saves_shards: bool = True,
        activation_bytes: int = 0,
        obstacle: str | None = None,
    ) -> None:
        """Reserves the buffers with which saves go on in the background, or warns why they will not.

        Args:
            saves_model: Whether this rank writes the whole weights.
            activation_bytes: What this rank will offload to the host in a step.
            obstacle: The front's reason to save in the foreground, if it has one on this rank.
        """
        size = (shard_bytes(engine, self._mesh) if saves_shards else 0) + (model_bytes(engine) if saves_model else 0)
        other_bytes, snapshot = activation_bytes + offloaded_moment_bytes(engine), Snapshot(self._mesh.device)
        obstacle = self._mesh.first_reason(obstacle) or lack_of_room(self._mesh, size, other_bytes)
        if obstacle := obstacle or self._mesh.first_reason(snapshot.reserve(size)):
            snapshot.release()
            if self._mesh.rank == 0:
                warnings.warn(f"autotp_async_save is off, and saves will stop training: {obstacle}.", stacklevel=2)
        else:
            self._snapshot, self._channel = snapshot, channel_of(self._mesh)

    def save(
        self, engine: DeepSpeedEngine, folder: Path, position: Position, write: Write, write_state: Write | None = None
    ) -> Path:
        """Writes `folder/checkpoint-<step>` atomically, and returns that path.

        If it `has_background`, it returns once the state is copied, and the checkpoint is there after `wait`.

        Args:
            write: Runs on every rank, and writes its part into the checkpoint folder that it gets. It calls
                `engine.save_checkpoint` inside `writing_shards`.
            write_state: Runs once on each disk, and writes the front's small files, which `amend` can replace.
        """
        self._mesh.barrier_without_timeout("save a checkpoint")
        self.open(folder)
        updater_of(engine).take_edits()
        name, write_small_files = f"checkpoint-{position.step}", self._small_files_writer(position, write_state)
        draft = self._mesh.broadcast(partial(self._draft, engine, position))
        snapshot = self._snapshot

        def write_part(checkpoint: Path) -> None:
            with nullcontext() if snapshot is None else snapshot.filling(checkpoint):
                write(checkpoint)
            if self._store.is_leader:
                write_small_files(checkpoint)

        with ExitStack() as claim:
            claim.enter_context(self._claiming())
            self._store.stage(name, write_part)
            if snapshot is None:
                self._store.commit(name, draft)
            else:
                background.submit(partial(self._commit_in_background, name, draft, snapshot, claim.pop_all()))
        return folder / name

    def writing_shards(self, engine: DeepSpeedEngine) -> AbstractContextManager[None]:
        return writing_afterwards(engine, self._store, self._mesh, self._snapshot)

    def put_later(self, folder: Path) -> Put | None:
        """Returns what takes a model's weights, if `folder` is part of a checkpoint for the background."""
        return self._snapshot.put if self._snapshot is not None and self._snapshot.takes(folder) else None

    def amendment(self, engine: DeepSpeedEngine, position: Position, write_state: Write) -> Amendment:
        """Returns the small files as they are now, after an evaluation or a callback may have changed them."""
        write, files = self._small_files_writer(position, write_state), dict[str, bytes]()

        def take_files() -> None:
            if self._store.is_leader:
                with TemporaryDirectory() as scratch:
                    write(folder := Path(scratch))
                    files.update({name: (folder / name).read_bytes() for name in files_in(folder)})

        self._mesh.run_on_all(take_files, lambda reason: OSError(f"A checkpoint could not be completed: {reason}."))
        return Amendment(files, _progress(engine, position))

    def amend(self, checkpoint: Path, amendment: Amendment) -> None:
        """Replaces the small files of the checkpoint just saved, all or none."""
        self._store.amend(checkpoint, amendment)

    def rotate(self, limit: int, step: int, protected: Collection[Path]) -> None:
        """Removes old checkpoints from the open folder, until `limit` or the `protected` ones are left."""
        if self.has_background:  # deleting a large file takes seconds
            spared = [path.absolute() for path in protected]
            background.submit(partial(self._store.over(self._channel).rotate, limit, step, spared))
        else:
            self._store.rotate(limit, step, protected)

    def poll(self) -> bool:
        """Tells whether nothing is under way in the background, and raises if something has failed there."""
        return not self.has_background or background.poll(self._mesh)

    def wait(self) -> None:
        """Waits for what is under way in the background, and raises if that fails. A rank may call it alone."""
        background.wait()

    def close(self) -> None:
        """Gives up the folder and the buffers, at the end of a run."""
        if background.is_busy:  # the wait for it was interrupted
            return
        self.holds_claims = False
        self._release()
        if self._snapshot is not None:
            self._snapshot.release()
            self._snapshot = None

    def _commit_in_background(self, name: str, draft: Manifest, snapshot: Snapshot, claim: ExitStack) -> None:
        with claim:
            write_rest = partial(snapshot.write, f"Writing {name}", background.is_abandoned)
            self._store.over(self._channel).commit(name, draft, write_rest)

    def _draft(self, engine: DeepSpeedEngine, position: Position) -> Manifest:
        return Manifest(
            save_id=uuid4().hex,
            layout=job_layout(engine, self._mesh),
            progress=_progress(engine, position),
            files={},
            elsewhere={},
            settings=self.settings | settings_of(engine),
        )

    @contextmanager
    def _claiming(self) -> Iterator[None]:
        try:
            self.claim()
            yield
            if self._store.is_leader:
                self._claims[self._store.folder.resolve()].note_checkpoints()
        finally:
            if not self.holds_claims:
                self._release()

    def _release(self) -> None:
        for claim in self._claims.values():
            claim.unlock()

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
