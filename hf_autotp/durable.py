"""File operations whose results outlive a crash of the machine, with errors that give the system's reason."""

import errno
import io
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch
import xxhash
from pydantic import BaseModel

from hf_autotp import _upstream
from hf_autotp.progress import Advance, unseen

_READ_BYTES = 2**20
_WRITE_BYTES = 2**25


class FileRecord(BaseModel):
    size: int
    xxh3_128: str

    @classmethod
    def of(cls, path: Path, advance: Advance = unseen) -> Self:
        digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(_READ_BYTES))
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                digest.update(buffer[:count])
                advance(count)
            return cls(size=file.tell(), xxh3_128=digest.hexdigest())


def sync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def files_in(folder: Path) -> list[str]:
    """Returns the names of the files at any depth, relative to `folder`."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def move(name: str, source: Path, target: Path) -> None:
    """Moves a file from one folder to another, replacing any of that name in one step."""
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    (source / name).replace(target / name)


def save_pickle(value: Any, path: Path, advance: Advance = unseen) -> FileRecord:
    """Runs `torch.save` with our checksum in place of the zip format's CRC."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("wb") as file, without_crcs():
            writer: Any = RecordingWriter(file, advance)
            torch.save(value, writer)
            return writer.record()
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch reports a full disk as an "unexpected pos"
            raise error.__context__ from None
        raise


@contextmanager
def without_crcs() -> Iterator[None]:
    """Has `torch.save` leave out the zip format's CRC, which is slow and which nothing checks."""
    computes_crc = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(computes_crc)


def storages_in(value: Any) -> list[torch.UntypedStorage]:
    """Returns the memory of the tensors in `value`, in the order in which `torch.save` would write it."""
    storages = []

    class Finder(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if not torch.is_storage(part):
                return None
            storages.append(_upstream.untyped(part))
            return 0

    Finder(io.BytesIO(), torch.serialization.DEFAULT_PROTOCOL).dump(value)
    return [storage for storage in dict.fromkeys(storages) if storage.nbytes()]


class RecordingWriter:
    """Checksums bytes on their way to the disk, and sends them on at once.

    So the disk works while we copy, the last sync has little to wait for, and the page cache does not fill up.
    """

    def __init__(self, file: BinaryIO, advance: Advance) -> None:
        self._file, self.flush, self._advance = file, file.flush, advance
        self._digest, self._unsent = xxhash.xxh3_128(), 0

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data)
        for start in range(0, len(view), _WRITE_BYTES):
            self._digest.update(chunk := view[start : start + _WRITE_BYTES])
            self._unsent += self._file.write(chunk)
            self._advance(len(chunk))
            if self._unsent >= _WRITE_BYTES and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                self._unsent = 0
        return len(view)

    def record(self) -> FileRecord:
        return FileRecord(size=self._file.tell(), xxh3_128=self._digest.hexdigest())
