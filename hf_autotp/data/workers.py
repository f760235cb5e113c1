"""Keeps a DataLoader's workers alive through a pre-emption notice, so that their rank can finish its step and save.

Schedulers and torchrun signal all of a rank's processes, and a rank raises as soon as one of its workers dies.
"""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from multiprocessing.util import Finalize
from typing import Any

from torch.utils.data import DataLoader


def shield_workers(loader: DataLoader[Any]) -> None:
    if loader.num_workers > 0 and not isinstance(loader.worker_init_fn, _Shield):
        loader.worker_init_fn = _Shield(loader.worker_init_fn, _exit_flag())


@dataclass(frozen=True)
class _Shield:
    initialize: Callable[[int], None] | None
    rank_is_exiting: ctypes.c_bool

    def __call__(self, worker: int) -> None:
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self._on_signal)
        if self.initialize is not None:
            self.initialize(worker)

    def _on_signal(self, number: int, frame: Any) -> None:
        # An exiting rank sends SIGTERM to the workers that are left, and waits for them.
        if self.rank_is_exiting.value:
            os._exit(0)


@cache
def _exit_flag() -> ctypes.c_bool:
    """Returns a flag that the workers share, and that is set just before multiprocessing ends them."""
    flag = multiprocessing.RawValue(ctypes.c_bool, False)
    Finalize(None, setattr, args=(flag, "value", True), exitpriority=0)
    return flag
