"""The checkpoints in an output folder. Each appears, changes and goes by a rename, so a kill never leaves half of one.

    _staging/rank-3/checkpoint-8/   what rank 3 has written and synced
    _staging/checkpoint-8/          all parts on this disk with their manifest, about to be renamed into place
    _staging/replaced/checkpoint-8/ an earlier save of the same step, kept until the new one has its name
    checkpoint-8/_amendment/        new versions of some small files with their manifest, about to be moved up

The ranks may see one folder or several (each node its own). On each disk, only the first rank, its leader, renames.
"""

import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar
from uuid import uuid4

from hf_autotp.checkpoint.background import Channel
from hf_autotp.checkpoint.manifest import MANIFEST_NAME, Manifest, Progress, read_manifest
from hf_autotp.durable import FileRecord, files_in, move, save_pickle, storages_in, sync
from hf_autotp.mesh import Mesh
from hf_autotp.progress import showing_progress

T = TypeVar("T")
Records = dict[str, FileRecord]
_Stamp = tuple[str, int, int, int]

_STAGING, _AMENDMENT = "_staging", "_amendment"  # a push to the Hub leaves out names that start with "_"
_MARKER = "_disk-"  # starts the name of the file by which ranks find out that they share a disk


class Amendment(NamedTuple):
    """New versions of a checkpoint's small files. Only a disk's leader has them."""

    files: dict[str, bytes]
    progress: Progress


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
        self.folder, self._mesh = folder.absolute(), mesh  # a script may change its directory during a save
        self._ranks: Mesh | Channel = mesh
        self._staging = self.folder / _STAGING
        disks = self._find_disks()
        self.neighbours = [rank for rank, disk in enumerate(disks) if disk == disks[mesh.rank]]
        self.is_leader = mesh.rank == self.neighbours[0]
        self._records: dict[_Stamp, FileRecord] = {}
        self._earlier_files: set[_Stamp] = set()  # of a checkpoint that is being replaced

    def over(self, channel: Channel) -> Self:
        """Returns this store for the background thread, which may `commit` and `rotate`."""
        twin = copy(self)
        twin._ranks = channel
        return twin

    def stage(self, name: str, write: Callable[[Path], None]) -> None:
        """Has each rank write its part of a checkpoint. `write` gets a path of that name that is the rank's own."""

        def note_earlier_files() -> None:
            self._earlier_files = {_stamp(self.folder / name / file) for file in files_in(self.folder / name)}

        self.tidy()
        with self._tidying_after_failure():
            self._on_leaders(note_earlier_files, _unsaved(name))
            self._on_all(lambda: write(self._part(self._mesh.rank, name)), _unsaved(name))

    def commit(self, name: str, draft: Manifest, write_rest: Callable[[], dict[Path, FileRecord]] = dict) -> None:
        """Syncs the staged parts, joins them under their manifest, and gives the checkpoint its name.

        Args:
            draft: The manifest, but for its files.
            write_rest: Writes what this rank's part still lacks, and returns the checksums of that.
        """

        def seal_part() -> Records:
            self._records |= {_stamp(path): record for path, record in write_rest().items()}
            part = self._part(self._mesh.rank, name)
            return self._seal(part, files_in(part))

        def assemble(parts: list[Records]) -> None:
            files = self._merge(name, parts)
            self._records |= {_stamp(self._staging / name / file): record for file, record in files.items()}
            manifest = draft.model_copy(update={"files": files, "elsewhere": self._on_other_disks(parts, files)})
            _close(self._staging / name, manifest)

        with self._tidying_after_failure():
            parts = self._on_all(seal_part, _unsaved(name))
            self._on_leaders(lambda: assemble(parts), _unsaved(name))
            self._on_leaders(lambda: self._put_in_place(name), _unsaved(name))
        self.tidy()

    def write_pickle(self, value: object, path: Path) -> None:
        """Writes and checksums a file on one rank alone, inside a `write`.

        That spares `commit` the reading of a large file.
        """
        with showing_progress(f"Saving {path.name}", sum(map(len, storages_in(value)))) as advance:
            record = save_pickle(value, path, advance)
        self._records[_stamp(path)] = record

    def amend(self, checkpoint: Path, amendment: Amendment) -> None:
        """Replaces files of the checkpoint just saved, all or none.

        What a callback has rewritten since the save is taken into the manifest too.
        """
        save_id = self._mesh.broadcast(lambda: uuid4().hex)

        def prepare() -> None:
            if (manifest := read_manifest(checkpoint)) is None:
                return  # a callback has moved the checkpoint away
            (draft := self._staging / _AMENDMENT).mkdir(parents=True, exist_ok=True)
            for file, content in amendment.files.items():
                (draft / file).write_bytes(content)
            amended = self._seal(draft, files_in(draft))
            manifest.files |= self._seal(checkpoint, manifest.files.keys() & files_in(checkpoint)) | amended
            manifest.elsewhere = {file: each for file, each in manifest.elsewhere.items() if file not in amended}
            _close(draft, manifest.model_copy(update={"save_id": save_id, "progress": amendment.progress}))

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
        """Clears away an unfinished save, and puts back the checkpoint that it was about to replace."""

        def restore_and_clear() -> None:
            for replaced in checkpoints_in(self._staging / "replaced").values():
                if not (self.folder / replaced.name).exists():
                    replaced.rename(self.folder / replaced.name)
            for marker in self.folder.glob(f"{_MARKER}*"):  # left by a kill
                marker.unlink(missing_ok=True)
            self._clear_staging()

        self._on_leaders(restore_and_clear, "An unfinished save could not be cleared from")

    def _find_disks(self) -> list[int]:
        """Returns a number for each rank, which it shares with exactly those that see the same folder."""
        marker = self.folder / self._mesh.broadcast(lambda: _MARKER + uuid4().hex)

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
        """Syncs the files, and meanwhile takes the checksums that are not known."""

        def record(path: Path) -> FileRecord:
            return self._records.get(_stamp(path)) or FileRecord.of(path)

        paths = {name: folder / name for name in names}
        with ThreadPoolExecutor() as pool:
            # The background thread works alone: it may run after the script's end, when no other can be started.
            run: Any = pool.map if self._ranks is self._mesh else map
            syncs = run(sync, paths.values())
            records = dict(zip(paths, run(record, paths.values()), strict=True))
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
        checkpoint, replaced = self.folder / name, self._staging / "replaced" / name
        if checkpoint.exists():
            move(name, self.folder, replaced.parent)
        move(name, self._staging, self.folder)
        for file in files_in(replaced):  # a script may have put files of its own there since the save began
            if _stamp(replaced / file) not in self._earlier_files and not (checkpoint / file).exists():
                move(file, replaced, checkpoint)
        sync(self.folder)

    @contextmanager
    def _tidying_after_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self.tidy()  # which frees the space
            raise

    def _clear_staging(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)  # NFS keeps a file for as long as it is open

    def _on_leaders(self, action: Callable[[], None], failed: str) -> None:
        self._on_all(action if self.is_leader else lambda: None, failed)

    def _on_all(self, action: Callable[[], T], failed: str) -> list[T]:
        way_out = "Earlier checkpoints are intact: mend the cause, and resume with resume_from_checkpoint=True."
        return self._ranks.run_on_all(action, lambda reason: OSError(f"{failed} {self.folder}: {reason}. {way_out}"))


def unwritable(output_dir: Path, reason: str) -> OSError:
    return OSError(f"output_dir {output_dir} cannot be written: {reason}. Choose a folder that all ranks can write to.")


def _unsaved(name: str) -> str:
    return f"{name} could not be saved in"


def _stamp(path: Path) -> _Stamp:
    """Returns a mark that stays when a file is moved, and changes when the file is written."""
    status = path.stat()
    return path.name, status.st_ino, status.st_size, status.st_mtime_ns


def _close(folder: Path, manifest: Manifest) -> None:
    manifest.write(folder)
    for path in (folder / MANIFEST_NAME, *filter(Path.is_dir, folder.rglob("*")), folder):
        sync(path)
