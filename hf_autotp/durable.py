"""File operations whose results outlive a crash of the machine, with errors that give the system's reason."""

import errno
import os
from pathlib import Path
from typing import Any

import torch


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def files_in(folder: Path) -> list[str]:
    """The names of the files at any depth, relative to `folder`."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def move(name: str, source: Path, target: Path) -> None:
    """Move a file from one folder to another, replacing any of that name in one step."""
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    (source / name).replace(target / name)


def save_pickle(value: Any, path: Path) -> None:
    """`torch.save` without the zip format's CRC, which takes most of its time and which `torch.load` never checks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    computes_crc = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        with path.open("wb") as file:
            torch.save(value, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch reports a full disk as an "unexpected pos"
            raise error.__context__ from None
        raise
    finally:
        torch.serialization.set_crc32_options(computes_crc)
