"""A hand-written loop's checkpoints. They have the trainers' format, without the trainers' own state files."""

from functools import partial
from pathlib import Path
from typing import Any

from hf_autotp.checkpoint.integrity import (
    Checkpoint,
    check_has_optimizer,
    check_same_steps,
    newest_intact,
    verify_named,
)
from hf_autotp.checkpoint.loading import load_everything, on_all_ranks
from hf_autotp.checkpoint.manifest import Progress
from hf_autotp.checkpoint.rng_states import gather_rng_states, restore_rng_states, write_rng_states
from hf_autotp.checkpoint.shards import open_shards, shard_folder
from hf_autotp.checkpoint.store import Store, checkpoints_in
from hf_autotp.checkpoint.writing import job_layout, writing_afterwards
from hf_autotp.data.loader import LoaderState

_OWN_STATE = "loop_state"  # a key in the shards


def save_checkpoint(engine: Any, folder: Path, client_state: dict[str, Any], keep: int | None) -> Path:
    mesh, steps = engine.mesh, engine.steps
    if keep is not None and keep < 1:
        raise ValueError(f"keep is {keep}. Give the number of checkpoints to keep, or leave it out to keep all.")
    mesh.barrier_without_timeout("save a checkpoint")
    store, loader_state = Store(folder, mesh), LoaderState() if steps is None else steps.loader_state
    random_states = gather_rng_states(loader_state, mesh)
    progress = Progress(
        step=engine.global_steps,
        epoch=loader_state.epoch,
        steps_in_epoch=loader_state.batches // engine.gradient_accumulation_steps(),
        steps_per_epoch=None if steps is None else steps.steps_per_epoch,
        global_batch=_global_batch(engine),
        learning_rates=[float(group["lr"]) for group in engine.optimizer.param_groups],
    )

    def write(part: Path) -> None:
        checkpoint = part / f"checkpoint-{progress.step}"
        engine.save_model(checkpoint)
        with writing_afterwards(engine, store, mesh):
            own_state = {"seed": engine.seed, "client_state": client_state}
            engine.save_checkpoint(checkpoint, client_state={_OWN_STATE: own_state})
        if store.is_leader:
            write_rng_states(random_states, checkpoint)

    saved = store.save(write, job_layout(engine, mesh), progress)
    if keep is not None:
        store.rotate(keep, progress.step, [saved])
    return saved


def load_checkpoint(engine: Any, path: Path, ignore_data_skip: bool) -> tuple[str | None, dict[str, Any] | None]:
    mesh = engine.mesh
    mesh.barrier("load a checkpoint")
    if (checkpoint := _find(engine, path)) is None:
        return None, None
    on_all_ranks(partial(check_has_optimizer, checkpoint), checkpoint, mesh)
    follows_data = engine.steps is not None and not ignore_data_skip
    if follows_data:
        check = partial(check_same_steps, checkpoint, _global_batch(engine), engine.steps.steps_per_epoch, mesh.dp.size)
        on_all_ranks(check, checkpoint, mesh)
    load_everything(engine, checkpoint, mesh)
    if (manifest := checkpoint.manifest) is not None:
        batches = manifest.progress.steps_in_epoch * engine.gradient_accumulation_steps() if follows_data else 0
        loader_state = restore_rng_states(checkpoint.folder, LoaderState(manifest.progress.epoch, batches), mesh)
        if engine.steps is not None:
            engine.steps.resume_at(loader_state)
    state = open_shards(checkpoint.folder).engine_state.get(_OWN_STATE, {})
    engine.seed = state.get("seed", engine.seed)
    return str(checkpoint.folder), state.get("client_state", {})


def _find(engine: Any, path: Path) -> Checkpoint | None:
    mesh = engine.mesh
    if path.name.startswith("checkpoint-") or any(mesh.all_gather(shard_folder(path) is not None)):
        return verify_named(path, mesh, "Name another, or the folder that holds the checkpoints.")
    if any(mesh.all_gather((path / "_staging").exists())):
        Store(path, mesh).tidy()
    return newest_intact(path, mesh) if any(mesh.all_gather(checkpoints_in(path))) else None


def _global_batch(engine: Any) -> int:
    return engine.train_micro_batch_size_per_gpu() * engine.gradient_accumulation_steps() * engine.mesh.dp.size
