"""The checkpoints in an output folder. Each appears, changes and goes by a rename, so a kill never leaves half of one.

    _staging/rank-3/checkpoint-8/   what rank 3 has written and synced
    _staging/checkpoint-8/          all parts on this disk with their manifest, about to be renamed into place
    _staging/replaced/checkpoint-8/ an earlier save of the same step, kept until the new one has its name
    checkpoint-8/_amendment/        new versions of some small files with their manifest, about to be moved up

The ranks may see one folder or several (each node its own). On each disk, only the first rank, its leader, renames.
"""

import re
import shutil
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

from hf_autotp.checkpoint.manifest import MANIFEST_NAME, JobLayout, Manifest, Progress, read_manifest
from hf_autotp.durable import FileRecord, files_in, move, save_pickle, storages_in, sync
from hf_autotp.mesh import Mesh
from hf_autotp.progress import showing_progress

T = TypeVar("T")
Records = dict[str, FileRecord]
_Stamp = tuple[str, int, int, int]

_STAGING, _AMENDMENT = "_staging", "_amendment"  # a push to the Hub leaves out names that start with "_"


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """Returns a folder's checkpoints by step, the oldest first."""
    matches = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*") if path.is_dir())
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def has_unfinished_save(folder: Path) -> bool:
    return (folder / _STAGING).exists()


def finish_amendment(checkpoint: Path) -> None:
    """Moves an amendment's files into place, if there is one. After a kill, calling it again does the rest."""
    if (amendment := checkpoint / _AMENDMENT).is_dir():
        for name in files_in(amendment):
            move(name, amendment, checkpoint)
        shutil.rmtree(amendment)
        sync(checkpoint)


class Store:
    """A folder of checkpoints.

    All ranks must make it, and call its methods, together. What fails on one rank raises on all.
    """

    def __init__(self, folder: Path, mesh: Mesh) -> None:
        self.folder, self._mesh = folder, mesh
        self._staging = folder / _STAGING
        disks = self._find_disks()
        self.neighbours = [rank for rank, disk in enumerate(disks) if disk == disks[mesh.rank]]
        self.is_leader = mesh.rank == self.neighbours[0]
        self._records: dict[_Stamp, FileRecord] = {}

    def save(
        self, write: Callable[[Path], None], layout: JobLayout, progress: Progress, settings: dict[str, Any]
    ) -> Path:
        """Saves `checkpoint-<step>` from the ranks' parts. `write` gets a path of that name that is this rank's own."""
        name, save_id = f"checkpoint-{progress.step}", self._mesh.broadcast(lambda: uuid4().hex)

        def write_part() -> Records:
            part = self._part(self._mesh.rank, name)
            write(part)
            return self._seal(part, files_in(part))

        def assemble(parts: list[Records]) -> None:
            files = self._merge(name, parts)
            self._records |= {_stamp(self._staging / name / file): record for file, record in files.items()}
            elsewhere = self._on_other_disks(parts, files)
            manifest = Manifest(
                save_id=save_id, layout=layout, progress=progress, files=files, elsewhere=elsewhere, settings=settings
            )
            _close(self._staging / name, manifest)

        doing = f"{name} could not be saved in"
        self.tidy()
        try:
            parts = self._on_all(write_part, doing)
            self._on_leaders(lambda: assemble(parts), doing)
            self._on_leaders(lambda: self._put_in_place(name), doing)
        except OSError:
            self.tidy()  # which frees the space
            raise
        self.tidy()
        return self.folder / name

    def write_pickle(self, value: object, path: Path) -> None:
        """Writes and checksums a file on one rank alone, inside a `write`.

        That spares `save` the reading of a large file.
        """
        with showing_progress(f"Saving {path.name}", sum(map(len, storages_in(value)))) as advance:
            record = save_pickle(value, path, advance)
        self._records[_stamp(path)] = record

    def amend(self, checkpoint: Path, write: Callable[[Path], None], progress: Progress) -> None:
        """Replaces files of the checkpoint just saved, all or none, with those that `write` makes in its folder.

        What a callback has rewritten since the save is taken into the manifest too.
        """
        save_id = self._mesh.broadcast(lambda: uuid4().hex)

        def prepare() -> None:
            if (manifest := read_manifest(checkpoint)) is None:
                return  # a callback has moved the checkpoint away
            (draft := self._staging / _AMENDMENT).mkdir(parents=True, exist_ok=True)
            write(draft)
            amended = self._seal(draft, files_in(draft))
            manifest.files |= self._seal(checkpoint, manifest.files.keys() & files_in(checkpoint)) | amended
            manifest.elsewhere = {file: each for file, each in manifest.elsewhere.items() if file not in amended}
            _close(draft, manifest.model_copy(update={"save_id": save_id, "progress": progress}))

        def apply() -> None:
            if (self._staging / _AMENDMENT).exists():
                move(_AMENDMENT, self._staging, checkpoint)
                sync(checkpoint)
                finish_amendment(checkpoint)
            self._clear_staging()

        for action in (prepare, apply):
            self._on_leaders(action, f"{checkpoint.name} could not be completed in")

    def rotate(self, limit: int, step: int, protected: Collection[Path]) -> None:
        """Keeps `limit` checkpoints, or the `protected` ones if they are more. The run is at `step`."""

        def remove_surplus() -> None:
            found, spared = checkpoints_in(self.folder), {path.resolve() for path in protected}
            # One from a later step was left by a run that this one has not continued.
            oldest_first = sorted(found, key=lambda each: (each <= step, each))
            candidates = [found[each] for each in oldest_first if found[each].resolve() not in spared]
            for checkpoint in candidates[: max(0, len(found) - limit)]:
                (removed := self._staging / "removed").mkdir(parents=True, exist_ok=True)
                checkpoint.rename(removed / uuid4().hex)
            self._clear_staging()

        self._on_leaders(remove_surplus, "Old checkpoints could not be removed from")

    def tidy(self) -> None:
        """Clears away an unfinished save, and put back the checkpoint that it was about to replace."""

        def restore_and_clear() -> None:
            for replaced in checkpoints_in(self._staging / "replaced").values():
                if not (self.folder / replaced.name).exists():
                    replaced.rename(self.folder / replaced.name)
            self._clear_staging()

        self._on_leaders(restore_and_clear, "An unfinished save could not be cleared from")

    def _find_disks(self) -> list[int]:
        """Returns a number for each rank, which it shares with exactly those that see the same folder."""
        marker = self.folder / self._mesh.broadcast(lambda: f"_disk-{uuid4().hex}")

        def claim() -> None:
            self.folder.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError), marker.open("x") as file:  # succeeds for one rank on each disk
                file.write(str(self._mesh.rank))

        try:
            self._mesh.run_on_all(claim, lambda reason: unwritable(self.folder, reason))
            return self._mesh.run_on_all(
                lambda: int(marker.read_text()), lambda reason: unwritable(self.folder, reason)
            )
        finally:
            with suppress(OSError):
                marker.unlink()

    def _part(self, rank: int, name: str) -> Path:
        return self._staging / f"rank-{rank}" / name

    def _seal(self, folder: Path, names: Iterable[str]) -> Records:
        """Syncs the files, and meanwhile take the checksums that are not known."""

        def record(path: Path) -> FileRecord:
            return self._records.get(_stamp(path)) or FileRecord.of(path)

        paths = {name: folder / name for name in names}
        with ThreadPoolExecutor() as pool:
            syncs = pool.map(sync, paths.values())
            records = dict(zip(paths, pool.map(record, paths.values()), strict=True))
            list(syncs)  # which raises their errors
        return records

    def _merge(self, name: str, parts: list[Records]) -> Records:
        """Moves this disk's parts into one folder. Where ranks have written the same file, the first rank's stays."""
        files: Records = {}
        for rank in self.neighbours:
            for file in parts[rank].keys() - files.keys():
                move(file, self._part(rank, name), self._staging / name)
                files[file] = parts[rank][file]
        return dict(sorted(files.items()))

    def _on_other_disks(self, parts: list[Records], files: Records) -> dict[str, list[FileRecord]]:
        """Lists the other disks' files, so that they can be checked after someone has copied the folders together."""
        versions: dict[str, list[FileRecord]] = {}
        for rank, part in enumerate(parts):
            for file, record in part.items():
                if rank not in self.neighbours and record not in (files.get(file), *versions.get(file, ())):
                    versions.setdefault(file, []).append(record)
        return versions

    def _put_in_place(self, name: str) -> None:
        if (self.folder / name).exists():
            move(name, self.folder, self._staging / "replaced")
        move(name, self._staging, self.folder)
        sync(self.folder)

    def _clear_staging(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)  # NFS keeps a file for as long as it is open

    def _on_leaders(self, action: Callable[[], None], failed: str) -> None:
        self._on_all(action if self.is_leader else lambda: None, failed)

    def _on_all(self, action: Callable[[], T], failed: str) -> list[T]:
        way_out = "Earlier checkpoints are intact: mend the cause, and resume with resume_from_checkpoint=True."
        return self._mesh.run_on_all(action, lambda reason: OSError(f"{failed} {self.folder}: {reason}. {way_out}"))


def unwritable(output_dir: Path, reason: str) -> OSError:
    return OSError(f"output_dir {output_dir} cannot be written: {reason}. Choose a folder that all ranks can write to.")


def _stamp(path: Path) -> _Stamp:
    """Returns a mark that stays when a file is moved, and changes when the file is written."""
    status = path.stat()
    return path.name, status.st_ino, status.st_size, status.st_mtime_ns


def _close(folder: Path, manifest: Manifest) -> None:
    manifest.write(folder)
    for path in (folder / MANIFEST_NAME, *filter(Path.is_dir, folder.rglob("*")), folder):
        sync(path)
