"""Keeps two running jobs from saving into one folder, where each would replace and rotate the other's checkpoints."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from hf_autotp.checkpoint.store import checkpoints_in
from hf_autotp.errors import RefusalError

_WAY_OUT = "Give each job an output_dir of its own"


class Claim:
    """One job's hold on a folder, on one disk.

    The lock is the system's, and ends with the process, so a killed job blocks nothing. Some network file systems keep
    it to one machine. There, the other job shows by its checkpoints.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None
        self.note_checkpoints()
        _claims.add(self)

    def lock(self) -> None:
        if self._descriptor is None:
            self._descriptor = os.open(self._folder, os.O_RDONLY)
        with suppress(OSError):  # a file system without locks
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RefusalError(f"another job is saving into it. {_WAY_OUT}, or end that one") from None
        if new := self._checkpoints() - self._known:
            raise RefusalError(f"another job has saved {min(new)[0]} there while this one was running. {_WAY_OUT}")

    def unlock(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def note_checkpoints(self) -> None:
        self._known = self._checkpoints()

    def _checkpoints(self) -> set[tuple[str, int]]:
        return {(path.name, path.stat().st_ino) for path in checkpoints_in(self._folder).values()}


def _leave_locks_to_parent() -> None:
    """Closes a child's copies of the locks, or a loader's worker that outlives a killed rank would hold them."""
    for claim in _claims:
        claim.unlock()


_claims = WeakSet[Claim]()
os.register_at_fork(after_in_child=_leave_locks_to_parent)
