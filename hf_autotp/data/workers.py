"""Keeps a DataLoader's workers alive through a pre-emption notice, so that their rank can finish its step and save.

Schedulers and torchrun signal all of a rank's processes, and a rank raises as soon as one of its workers dies.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

_NOTICES = {signal.SIGTERM, signal.SIGUSR1}


def shield_workers(loader: DataLoader[Any]) -> None:
    if hasattr(signal, "sigwaitinfo") and not isinstance(loader.worker_init_fn, _Shield):
        loader.worker_init_fn = _Shield(loader.worker_init_fn)


@dataclass(frozen=True)
class _Shield:
    initialize: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _NOTICES)
        threading.Thread(target=_obey_only_the_rank, daemon=True).start()
        if self.initialize is not None:
            self.initialize(worker)


def _obey_only_the_rank() -> None:
    """The rank ends its workers with SIGTERM too, so the signal cannot simply be ignored."""
    rank = multiprocessing.parent_process()
    while rank is not None:
        notice = signal.sigwaitinfo(_NOTICES)
        if (notice.si_signo, notice.si_pid) == (signal.SIGTERM, rank.pid):
            os._exit(0)
