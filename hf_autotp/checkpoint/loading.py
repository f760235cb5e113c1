"""Loads a checked checkpoint into an engine. All ranks must call these, and what fails on one raises on all."""

from collections.abc import Callable
from typing import Any

from hf_autotp.checkpoint.integrity import Checkpoint, check_same_optimizer
from hf_autotp.checkpoint.restoring import Restorer
from hf_autotp.checkpoint.shards import open_shards
from hf_autotp.checkpoint.writing import job_layout
from hf_autotp.mesh import Mesh


def on_all_ranks(load: Callable[[], None], checkpoint: Checkpoint, mesh: Mesh) -> None:
    mesh.run_on_all(load, lambda reason: ValueError(f"{checkpoint.folder} cannot be loaded: {reason}."))


def load_everything(engine: Any, checkpoint: Checkpoint, mesh: Mesh) -> None:
    optimizer, manifest = engine.optimizer.optimizer, checkpoint.manifest

    def load() -> None:
        check_same_optimizer(checkpoint, type(optimizer).__name__, optimizer.defaults)
        restorer = Restorer(engine, open_shards(checkpoint.folder), mesh)
        restorer.load_weights()
        restorer.load_optimizer(manifest.progress.learning_rates if manifest else None)

    on_all_ranks(load, checkpoint, mesh)
    layout = job_layout(engine, mesh)
    # The master weights may have more digits. ZeRO-3 has taken its weights from them already.
    if layout.zero_stage < 3 and (manifest is None or manifest.layout.dtype != layout.dtype):
        engine.optimizer.update_lp_params()


def load_weights(engine: Any, checkpoint: Checkpoint, mesh: Mesh) -> None:
    def load() -> None:
        Restorer(engine, open_shards(checkpoint.folder), mesh).load_weights()
        engine.optimizer.refresh_fp32_params()

    on_all_ranks(load, checkpoint, mesh)
