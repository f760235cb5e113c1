"""A hand-written loop's checkpoints. They have the trainers' format, without the trainers' own state files."""

from functools import partial
from pathlib import Path
from typing import Any

from hf_autotp.checkpoint.fit import check_has_optimizer, check_same_steps
from hf_autotp.checkpoint.integrity import Checkpoint, newest_whole, verify_named
from hf_autotp.checkpoint.loading import load_everything, on_all_ranks
from hf_autotp.checkpoint.manifest import Progress
from hf_autotp.checkpoint.random_state import collect_random_states, restore_random_states, write_random_states
from hf_autotp.checkpoint.shards import open_shards, shard_folder
from hf_autotp.checkpoint.store import Store, checkpoints_in
from hf_autotp.checkpoint.writing import job_layout, writing_afterwards
from hf_autotp.data.bookmark import Bookmark

_OWN_STATE = "loop_state"  # a key in the shards


def save_checkpoint(engine: Any, folder: Path, client_state: dict[str, Any], keep: int | None) -> Path:
    mesh, steps = engine.mesh, engine.steps
    if keep is not None and keep < 1:
        raise ValueError(f"keep is {keep}. Give the number of checkpoints to keep, or leave it out to keep all.")
    mesh.meet_patiently("save a checkpoint")
    store, bookmark = Store(folder, mesh), Bookmark() if steps is None else steps.bookmark
    random_states = collect_random_states(bookmark, mesh)
    progress = Progress(
        step=engine.global_steps,
        epoch=bookmark.epoch,
        steps_in_epoch=bookmark.batches // engine.gradient_accumulation_steps(),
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
        if store.is_keeper:
            write_random_states(random_states, checkpoint)

    saved = store.save(write, job_layout(engine, mesh), progress)
    if keep is not None:
        store.rotate(keep, progress.step, [saved])
    return saved


def load_checkpoint(engine: Any, path: Path, ignore_data_skip: bool) -> tuple[str | None, dict[str, Any] | None]:
    mesh = engine.mesh
    mesh.meet("load a checkpoint")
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
        bookmark = restore_random_states(checkpoint.folder, Bookmark(manifest.progress.epoch, batches), mesh)
        if engine.steps is not None:
            engine.steps.resume_at(bookmark)
    state = open_shards(checkpoint.folder).engine_state.get(_OWN_STATE, {})
    engine.seed = state.get("seed", engine.seed)
    return str(checkpoint.folder), state.get("client_state", {})


def _find(engine: Any, path: Path) -> Checkpoint | None:
    mesh = engine.mesh
    if path.name.startswith("checkpoint-") or any(mesh.collect(shard_folder(path) is not None)):
        return verify_named(path, mesh, "Name another, or the folder that holds the checkpoints.")
    if any(mesh.collect((path / "_staging").exists())):
        Store(path, mesh).tidy()
    return newest_whole(path, mesh) if any(mesh.collect(checkpoints_in(path))) else None


def _global_batch(engine: Any) -> int:
    return engine.train_micro_batch_size_per_gpu() * engine.gradient_accumulation_steps() * engine.mesh.dp.size
