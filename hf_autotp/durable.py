"""File operations whose results outlive a crash of the machine, with errors that give the system's reason."""

import errno
import os
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch
import xxhash
from pydantic import BaseModel

_READ_BYTES = 2**20
_WRITE_BYTES = 2**25


class FileRecord(BaseModel):
    size: int
    xxh3_128: str

    @classmethod
    def of(cls, path: Path) -> Self:
        digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(_READ_BYTES))
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                digest.update(buffer[:count])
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


def save_pickle(value: Any, path: Path) -> FileRecord:
    """Runs `torch.save` with our checksum in place of the zip format's CRC, which is slow and which nothing checks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    computes_crc = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        with path.open("wb") as file:
            writer: Any = _Writer(file)
            torch.save(value, writer)
            return FileRecord(size=file.tell(), xxh3_128=writer.digest.hexdigest())
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch reports a full disk as an "unexpected pos"
            raise error.__context__ from None
        raise
    finally:
        torch.serialization.set_crc32_options(computes_crc)


class _Writer:
    """Checksums bytes on their way to the disk, and sends them on at once.

    So the disk works while we copy, the last sync has little to wait for, and the page cache does not fill up.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.flush, self.digest = file, file.flush, xxhash.xxh3_128()
        self._unsent = 0

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data)
        for start in range(0, len(view), _WRITE_BYTES):
            self.digest.update(chunk := view[start : start + _WRITE_BYTES])
            self._unsent += self._file.write(chunk)
            if self._unsent >= _WRITE_BYTES and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                self._unsent = 0
        return len(view)
