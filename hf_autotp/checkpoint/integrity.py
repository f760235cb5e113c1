"""Tells whether a checkpoint is intact and fits the run, before anything is loaded from it."""

import json
import warnings
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from safetensors import SafetensorError, safe_open
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME

from hf_autotp.checkpoint.manifest import MANIFEST_NAME, DamageError, Manifest, read_manifest
from hf_autotp.checkpoint.shards import open_shards, shard_folder
from hf_autotp.checkpoint.store import checkpoints_in, finish_amendment
from hf_autotp.durable import FileRecord, files_in
from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Mesh
from hf_autotp.progress import Advance, showing_progress

T = TypeVar("T")


class Checkpoint(NamedTuple):
    """A checkpoint that has been checked."""

    folder: Path
    manifest: Manifest | None  # None if the stock Trainer wrote it


def newest_intact(output_dir: Path, mesh: Mesh) -> Checkpoint:
    """Returns a folder's newest intact checkpoint.

    All ranks must call it, and the first warns of each that is skipped.
    """
    seen = mesh.all_gather(checkpoints_in(output_dir))
    skipped = []
    for _, name in sorted({(step, path.name) for on_disk in seen for step, path in on_disk.items()}, reverse=True):
        try:
            return _verify(output_dir / name, mesh)
        except DamageError as damage:
            skipped.append(f"{name} is damaged: {damage}.")
            if mesh.rank == 0:
                warnings.warn(f"Skipping {output_dir / name}, which is damaged: {damage}.", stacklevel=2)
    problem = f"No valid checkpoint found in output directory ({output_dir})."
    raise RefusalError(" ".join([problem, *skipped, "To train from the start, leave out resume_from_checkpoint."]))


def verify_named(folder: Path, mesh: Mesh, way_out: str) -> Checkpoint:
    """Returns the checkpoint at a path that the user has named, so that no other may stand in for it."""
    if not any(mesh.all_gather(folder.is_dir())):
        raise RefusalError(f"There is no checkpoint at {folder}. {way_out}")
    try:
        return _verify(folder, mesh)
    except DamageError as damage:
        raise RefusalError(f"{folder} is damaged: {damage}. {way_out}") from None


def _verify(folder: Path, mesh: Mesh) -> Checkpoint:
    """Raises a DamageError on all ranks unless each sees an intact checkpoint. Those on one disk share the reading."""

    def on_all(check: Callable[[], T]) -> list[T]:
        """Runs an action on all ranks, and tells damage from other failures, because only damage may be skipped."""

        def attempt() -> T | DamageError:
            try:
                return check()
            except DamageError as damage:
                return damage

        outcomes = mesh.run_on_all(attempt, lambda reason: RefusalError(f"{folder} cannot be loaded: {reason}"))
        for outcome in outcomes:
            if isinstance(outcome, DamageError):
                raise outcome
        return [outcome for outcome in outcomes if not isinstance(outcome, DamageError)]

    disks = on_all(lambda: _identity(folder))
    neighbours = [rank for rank, disk in enumerate(disks) if disk == disks[mesh.rank]]
    on_all(lambda: finish_amendment(folder) if mesh.rank == neighbours[0] else None)
    if len(set(on_all(lambda: getattr(read_manifest(folder), "save_id", None)))) > 1:
        raise DamageError(f"the nodes have {MANIFEST_NAME} files from different saves")
    manifest = read_manifest(folder)

    def check_my_share() -> None:
        check_files(folder, dict(list(expected_files(folder, manifest).items())[place :: len(neighbours)]))

    place = neighbours.index(mesh.rank)
    on_all(check_my_share)
    if manifest is None and mesh.broadcast(lambda: shard_folder(folder)) is not None:
        # Each rank names what it lacks, which another node's disk may have.
        lacking = on_all(lambda: set(open_shards(folder).missing_files()))
        if lost := set.intersection(*lacking):
            raise DamageError(f"{min(lost)} is missing")
    return Checkpoint(folder, manifest)


def expected_files(folder: Path, manifest: Manifest | None) -> dict[str, list[FileRecord]]:
    """Returns the files that a checkpoint must hold, each with the versions that it may have."""
    if manifest is None:
        pickles = [name for name in files_in(folder) if name.endswith("_states.pt") or name == SCHEDULER_NAME]
        return {name: [] for name in (TRAINER_STATE_NAME, *pickles)}  # the Trainer writes its state last
    brought_here = (name for name in manifest.elsewhere if (folder / name).exists())
    return {name: manifest.versions(name) for name in (*manifest.files, *brought_here)}


def check_files(folder: Path, files: Mapping[str, Sequence[FileRecord]]) -> None:
    """Raises a DamageError that names a damaged file. Of one with no known versions, only the format is checked."""
    total = sum((folder / name).stat().st_size for name in files if (folder / name).is_file())
    with showing_progress(f"Checking {folder.name}", total) as advance:
        for name, versions in files.items():
            _check_file(folder, name, versions, advance)


def _check_file(folder: Path, name: str, versions: Sequence[FileRecord], advance: Advance) -> None:
    path = folder / name
    try:
        size = path.stat().st_size
        if not versions:
            _check_format(path)
            advance(size)
        elif all(size != version.size for version in versions):
            raise ValueError(f"it has {size:,} bytes, but {versions[0].size:,} were written")
        elif FileRecord.of(path, advance) not in versions:
            raise ValueError("its checksum differs")
    except FileNotFoundError:
        raise DamageError(f"{name} is missing") from None
    except (ValueError, zipfile.BadZipFile, SafetensorError) as error:
        raise DamageError(f"{name} is not as it was written ({error})") from None


def _check_format(path: Path) -> None:
    if path.suffix == ".json":
        json.loads(path.read_bytes())
    elif path.suffix == ".safetensors":
        safe_open(path, "pt")
    elif path.suffix == ".pt":
        with zipfile.ZipFile(path) as archive:
            has_crcs = any(member.CRC for member in archive.infolist())  # ours have none
            if has_crcs and archive.testzip() is not None:
                raise ValueError("its checksum differs")


def _identity(folder: Path) -> tuple[int, int]:
    """Returns a value that is the same for ranks that see the same folder.

    Unlike the store's test, it needs no write.
    """
    if not folder.is_dir():
        raise DamageError("the folder is missing on at least one node")
    status = folder.stat()
    return status.st_ino, status.st_ctime_ns


_ADAMS = {"Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"}  # which keep the same states
_ANYWAY = "To go on all the same, from the start of an epoch, set ignore_data_skip=True"


def check_has_optimizer(checkpoint: Checkpoint) -> None:
    if shard_folder(checkpoint.folder) is None or not open_shards(checkpoint.folder).has_optimizer:
        raise RefusalError(
            "it holds no ZeRO optimizer state, as after save_only_model or a run without ZeRO. To start from its "
            "weights, run `hf-autotp export` on it and load the result with from_pretrained"
        )


def check_same_optimizer(checkpoint: Checkpoint, name: str, defaults: Mapping[str, Any]) -> None:
    """Refuses another optimizer's checkpoint. A stock one does not name its optimizer, so its settings tell."""
    if checkpoint.manifest is not None:
        saved = checkpoint.manifest.layout.optimizer
        fits = saved == name or {saved, name} <= _ADAMS
    else:
        numbers = {key for key, value in defaults.items() if type(value) in (int, float, tuple, list)}
        lacking = numbers - set(open_shards(checkpoint.folder).optimizer_groups[0])
        saved, fits = f"one without {' or '.join(sorted(lacking))}", not lacking
    if not fits:
        raise RefusalError(
            f"its optimizer was {saved}, but this run's is {name}. Use the same optim, or start from the checkpoint's "
            "weights with from_pretrained"
        )


def check_same_steps(checkpoint: Checkpoint, global_batch: int, steps_per_epoch: int | None, dp_size: int) -> None:
    """Refuses a run whose steps stand for other rows than before, since the place in the data is counted in steps."""
    if (manifest := checkpoint.manifest) is not None:
        old_batch, old_steps = manifest.progress.global_batch, manifest.progress.steps_per_epoch
    else:
        old_batch, old_steps = open_shards(checkpoint.folder).global_batch, steps_per_epoch
    if old_batch != global_batch:
        raise RefusalError(
            f"its global batch was {old_batch} and this run's is {global_batch}, so its steps would stand for other "
            f"rows. Choose per_device_train_batch_size x gradient_accumulation_steps x {dp_size} replicas = "
            f"{old_batch}. {_ANYWAY}"
        )
    if old_steps != steps_per_epoch:
        raise RefusalError(
            f"an epoch had {old_steps or 'no set number of'} steps and now has {steps_per_epoch or 'no set number'}, "
            "so its place in the data is lost. Use the same train_dataset, and with dataloader_drop_last the same "
            f"micro-batch. {_ANYWAY}"
        )
