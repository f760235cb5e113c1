"""Runs a function on CPU ranks of this machine."""

import multiprocessing
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from textwrap import shorten
from typing import Any, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")

TIME_LIMIT = 600  # seconds
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"  # gloo would listen on the address of the host's name
_ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": _LOOPBACK}
_OF_A_LAUNCHER = "RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "ACCELERATE_", "TORCHELASTIC_", "OMPI_", "PMI_"


class ProcessError(Exception):
    def __init__(self, kind: type[BaseException], reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


def run_on_ranks(function: Callable[[], T], ranks: int) -> list[T]:
    """Returns each rank's result. The first failure ends all of them, and is raised as a `ProcessError`."""
    context = multiprocessing.get_context("forkserver")
    # The slow imports are done once.
    context.set_forkserver_preload(["hf_autotp.cli.check_parity", "hf_autotp.training.mixin"])
    shared = {"WORLD_SIZE": str(ranks), "MASTER_PORT": str(free_port())}
    processes, pipes = [], []
    try:
        for rank in range(ranks):
            pipe, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(function, {**shared, "RANK": str(rank)}, theirs))
            with _environment_for_cpu():
                process.start()
            theirs.close()
            processes.append(process)
            pipes.append(pipe)
        return _collect(pipes)
    finally:
        for process in processes:
            process.kill()
            process.join()


def _collect(pipes: list[Any]) -> list[Any]:
    results: dict[Any, Any] = {}
    deadline = time.monotonic() + TIME_LIMIT
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        ready: Any = wait(waiting, deadline - time.monotonic())
        if not ready:
            raise ProcessError(TimeoutError, f"it did not finish in {TIME_LIMIT} s")
        try:
            failure, results[ready[0]] = ready[0].recv()
        except EOFError:
            raise ProcessError(EOFError, "a process was killed, perhaps for lack of memory") from None
        if failure is not None:
            raise ProcessError(*failure)
    return [results[pipe] for pipe in pipes]


def _serve(function: Callable[[], Any], environment: dict[str, str], pipe: Connection) -> None:
    os.environ.update(environment if environment["WORLD_SIZE"] != "1" else {})
    for stream in (sys.stdout, sys.stderr):  # the logs of a tiny model would only confuse
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leave behind
    try:
        pipe.send((None, function()))
    except Exception as error:
        is_ours = type(error).__module__.startswith("hf_autotp.")  # another's class may not survive the pipe
        reason = str(error) if is_ours else shorten(f"{type(error).__name__}: {error}", 400)
        pipe.send(((type(error) if is_ours else Exception, reason), None))
    time.sleep(TIME_LIMIT)  # if it ended, its peers would report that before the reason is read


@contextmanager
def _environment_for_cpu() -> Iterator[None]:
    """Sets the variables for CPU ranks, which the fork server takes on when the first process starts."""
    before = dict(os.environ)
    for name in [name for name in os.environ if name.startswith(_OF_A_LAUNCHER)]:
        del os.environ[name]
    os.environ.update(_ON_CPU)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
