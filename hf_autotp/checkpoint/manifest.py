"""`manifest.json`, which says what a checkpoint holds. docs/checkpoints.md describes the format."""

import json
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import xxhash
from pydantic import AfterValidator, BaseModel, ValidationError

from hf_autotp.durable import FileRecord, files_in
from hf_autotp.errors import RefusalError

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
RANDOM_STATE_NAME = "random_state.pt"


class DamageError(RefusalError):
    """The error for a checkpoint that is not as it was written."""


def inside_folder(name: str) -> str:
    """Returns the name of a file in a checkpoint, or refuses one that leads out of the checkpoint's folder."""
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise DamageError(f"it names the file {name!r}, which is outside its folder")
    return name


Name = Annotated[str, AfterValidator(inside_folder)]


class JobLayout(BaseModel):
    tp_size: int
    dp_size: int
    zero_stage: int
    dtype: str
    optimizer: str  # the name of its class


class Progress(BaseModel):
    step: int
    epoch: int  # that the next step belongs to
    steps_in_epoch: int  # done so far
    steps_per_epoch: int | None  # None for a stream
    global_batch: int
    learning_rates: list[float]  # by group. An evaluation can change them after the shards are written.


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    save_id: str  # the same on all disks that hold a part of this save
    layout: JobLayout
    progress: Progress
    files: dict[Name, FileRecord]
    elsewhere: dict[Name, list[FileRecord]]  # what other disks got that this one lacks, or has in another version
    settings: dict[str, Any] = {}  # of the run, which a resume compares with its own

    @property
    def names(self) -> set[str]:
        return {*self.files, *self.elsewhere}

    def versions(self, name: str) -> list[FileRecord]:
        return [*([self.files[name]] if name in self.files else []), *self.elsewhere.get(name, [])]

    def write(self, folder: Path) -> None:
        content = self.model_dump()
        (folder / MANIFEST_NAME).write_text(json.dumps({**content, "checksum": _checksum(content)}, indent=2) + "\n")


def read_manifest(folder: Path) -> Manifest | None:
    """Returns a checkpoint's manifest, or None for one of the stock Trainer, which has none."""
    try:
        content = json.loads((folder / MANIFEST_NAME).read_bytes())
    except FileNotFoundError:
        if (folder / RANDOM_STATE_NAME).exists():  # only we write that
            raise DamageError(f"{MANIFEST_NAME} is missing") from None
        return None
    except ValueError as error:
        raise DamageError(f"{MANIFEST_NAME} is not valid JSON ({error})") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise RefusalError(
            f"it has format version {version}, and this release of hf_autotp reads versions up to {FORMAT_VERSION}. "
            "Upgrade hf_autotp."
        )
    if version is None or content.pop("checksum", None) != _checksum(content):
        raise DamageError(f"{MANIFEST_NAME} does not match its checksum")
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        if isinstance(cause := first.get("ctx", {}).get("error"), DamageError):
            raise cause from None
        raise DamageError(f"{MANIFEST_NAME} lacks a valid {first['loc'][0]}") from None


def files_of(folder: Path) -> list[str]:
    """Returns the names of a checkpoint's files on this disk: those that its manifest lists, or a stock one's all."""
    if (manifest := read_manifest(folder)) is None:
        return files_in(folder)
    return sorted(name for name in manifest.names if (folder / name).is_file())


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
