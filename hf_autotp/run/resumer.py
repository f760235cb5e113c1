"""Finds, checks and restores a run's checkpoints, for every front."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from deepspeed import DeepSpeedEngine

from hf_autotp.checkpoint.integrity import (
    Checkpoint,
    check_has_optimizer,
    check_same_optimizer,
    check_same_steps,
    newest_intact,
    verify_named,
)
from hf_autotp.checkpoint.restoring import Restorer
from hf_autotp.checkpoint.rng_states import restore_rng_states
from hf_autotp.checkpoint.settings import changed_settings, settings_of
from hf_autotp.checkpoint.shards import open_shards
from hf_autotp.checkpoint.writing import job_layout
from hf_autotp.data.loader import LoaderState
from hf_autotp.engine.groups import Regrouping
from hf_autotp.engine.sharded_model import updater_of
from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Mesh
from hf_autotp.run.checkpointer import Batching


class Resumer:
    """Reads checkpoints.

    All ranks must call its methods together. What fails on one rank raises on all.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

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

    def restore(self, engine: DeepSpeedEngine, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Regrouping:
        """Loads the weights, the optimizer's state and the engine's counters, and warns of changed `settings`."""
        optimizer, manifest, updater = engine.optimizer.optimizer, checkpoint.manifest, updater_of(engine)
        regroupings, changes, missed = list[Regrouping](), list[str](), dict[str, int]()

        def load() -> None:
            check_same_optimizer(checkpoint, type(optimizer).__name__, optimizer.defaults)
            if self._mesh.rank == 0:
                changes.extend(changed_settings(checkpoint, engine, {**settings, **settings_of(engine)}))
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

    def _resumable(self, checkpoint: Checkpoint) -> Checkpoint:
        self.load(checkpoint, partial(check_has_optimizer, checkpoint))
        return checkpoint
