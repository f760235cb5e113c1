"""The thread that completes checkpoints while training goes on, and the channel over which the ranks' threads agree.

The threads need nothing of the main ones. So a save is completed also when one rank has raised and the others wait for
it in a collective, and when a script ends: Python waits for the thread before it exits.
"""

import atexit
import os
import pickle
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from threading import Event
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hf_autotp.launch import naming_the_network
from hf_autotp.log import logger
from hf_autotp.mesh import PATIENCE, Mesh, run_and_share

T = TypeVar("T")


class Channel:
    """A gloo group of all ranks. It is not registered with torch, so it outlives `destroy_process_group`."""

    def __init__(self, mesh: Mesh) -> None:
        self._size = mesh.size
        self._group: Any = None
        if mesh.size > 1 and not (mesh.tp.is_simulated or mesh.dp.is_simulated):
            world: Any = dist.group.WORLD
            store = dist.PrefixStore("hf_autotp.background", world.get_group_store())
            with naming_the_network():
                self._group = dist.ProcessGroupGloo(store, mesh.rank, mesh.size, PATIENCE)

    def run_on_all(self, action: Callable[[], T], failure: Callable[[str], Exception]) -> list[T]:
        """Does what `Mesh.run_on_all` does. The main thread hears of a failure here before the other ranks are done."""

        def act() -> T:
            try:
                return action()
            except Exception:
                background.has_failed.set()
                raise

        return run_and_share(act, failure, self._all_gather)

    def _all_gather(self, item: T) -> list[T]:
        if self._group is None:
            return [item] * self._size
        pickled = bytearray(pickle.dumps(item))
        longest = max(map(int, self._exchange(torch.tensor([len(pickled)], device="cpu"))))
        everyone = self._exchange(torch.frombuffer(pickled.ljust(longest), dtype=torch.uint8))
        return [pickle.loads(each.numpy().data) for each in everyone]

    def _exchange(self, mine: torch.Tensor) -> list[torch.Tensor]:
        everyone = [torch.empty_like(mine) for _ in range(self._size)]
        self._group.allgather([everyone], [mine]).wait()
        return everyone


@cache
def channel_of(mesh: Mesh) -> Channel:
    """Returns the process's channel. The first call connects it, and all ranks must make that."""
    return Channel(mesh)


class Background:
    """Runs jobs one after the other. All ranks must give it the same ones, and each job fails on all ranks or none."""

    def __init__(self) -> None:
        self.has_failed = Event()  # on this rank, before the others' threads have heard of it
        self.is_abandoned = Event()  # because it has failed on some rank
        self._thread = ThreadPoolExecutor(1, "hf_autotp.checkpoints")
        self._last: Future[None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def submit(self, job: Callable[[], object]) -> None:
        """Queues a job. It is left out if an earlier one fails, so that a lost save rotates nothing."""
        earlier = self._last

        def run() -> None:
            if earlier is not None:
                earlier.result()
            job()

        self._last = self._thread.submit(run)

    def poll(self, mesh: Mesh) -> bool:
        """Tells whether all ranks' jobs are done, and raises on all if one has failed. All ranks must call it."""
        is_busy, has_failed = mesh.any([self.is_busy, self.has_failed.is_set()])
        if has_failed:
            self.is_abandoned.set()
        if is_busy and not has_failed:
            return False
        self.wait()
        return True

    def wait(self) -> None:
        """Waits for the jobs, and raises the error of one that has failed. A rank may call it alone."""
        if self._last is None:
            return
        error = self._last.exception()
        self._last = None
        self.has_failed.clear()
        self.is_abandoned.clear()
        if error is not None:
            raise error


def _fail_the_process_for_an_unheard_error() -> None:
    try:
        background.wait()
    except Exception as error:
        logger.error("hf_autotp: %s", error)
        sys.stderr.flush()
        os._exit(1)  # an exception here would leave the exit status at 0


background = Background()  # one for the process, so that two runs' messages cannot cross on the channel
atexit.register(_fail_the_process_for_an_unheard_error)
