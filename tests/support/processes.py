"""Real ranks for tests: processes that stay up between calls, so that one launch serves many cases."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from multiprocessing import forkserver
from multiprocessing.connection import wait
from unittest.mock import patch

import cloudpickle

from hf_autotp.cli.check_ranks import free_port

TIME_LIMIT = 600  # seconds for one call; on a slow core, compiling DeepSpeed's CPU Adam alone takes 160


@dataclass(frozen=True)
class Raised:
    """What a rank gives in place of a result when its call raises."""

    message: str
    trace: str


def spare_the_collector():
    """Each run collects several times. Walking the modules, and the engines of earlier runs, would take most of it."""
    gc.collect()
    gc.freeze()


def start_fork_server():
    """Ranks fork from a server that has done the slow imports once. It does not inherit `sys.path`."""
    multiprocessing.set_forkserver_preload(["warm_up"])
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join([os.environ.get("PYTHONPATH", ""), *sys.path])):
        forkserver.ensure_running()


def _serve(environment, pipe):
    os.environ.update(environment)
    gc.freeze()
    while True:
        function, args, kwargs, time_limit = cloudpickle.loads(pipe.recv_bytes())
        faulthandler.dump_traceback_later(time_limit - 5)  # says where a rank hangs
        try:
            result = function(*args, **kwargs)
        except (Exception, SystemExit) as error:
            result = Raised(str(error), traceback.format_exc())
        faulthandler.cancel_dump_traceback_later()
        pipe.send_bytes(cloudpickle.dumps(result))
        spare_the_collector()


class Ranks:
    """`tp` x `dp` processes that have only RANK, WORLD_SIZE and a port, as a user's own launcher would give them."""

    def __init__(self, tp, dp=1, environment=lambda rank: {}, start_method="forkserver"):
        self.tp, self.dp, self.size = tp, dp, tp * dp
        self._environment, self._context = environment, multiprocessing.get_context(start_method)
        self._processes, self._pipes = [], []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def run(self, function, *args, **kwargs):
        """Each rank's result. A failure on any rank fails the test."""
        results = self._call(function, args, kwargs, stop_at_failure=True)
        failures = [
            f"rank {rank}:\n{result.trace}" for rank, result in enumerate(results) if isinstance(result, Raised)
        ]
        assert not failures, "\n".join(failures)
        return results

    def errors(self, function, *args, **kwargs):
        """Each rank's error message. All ranks must raise."""
        results = self.outcomes(function, *args, **kwargs)
        assert all(isinstance(result, Raised) for result in results), results
        return [result.message for result in results]

    def outcomes(self, function, *args, **kwargs):
        return self._call(function, args, kwargs, stop_at_failure=False)

    def kill(self):
        """Ends the ranks in the middle of a call, from another thread."""
        self._signal(signal.SIGKILL)

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        start_fork_server()
        shared = {"WORLD_SIZE": str(self.size), "MASTER_PORT": str(free_port())}
        for rank in range(self.size):
            ours, theirs = self._context.Pipe()
            environment = {**shared, "RANK": str(rank), **self._environment(rank)}
            self._processes.append(self._context.Process(target=_serve, args=(environment, theirs)))
            # A spawned rank imports this module, and with it libraries that read the environment, before `_serve`.
            with patch.dict(os.environ, environment if self._context.get_start_method() == "spawn" else {}):
                self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def _call(self, function, args, kwargs, stop_at_failure):
        if not self._processes:
            self._start()
        self._signal(signal.SIGCONT)
        for pipe in self._pipes:
            pipe.send_bytes(cloudpickle.dumps((function, args, kwargs, TIME_LIMIT)))
        results, waiting, failed = [None] * self.size, list(self._pipes), []
        deadline = time.monotonic() + TIME_LIMIT
        while waiting and not (failed and stop_at_failure):
            if time.monotonic() > deadline:
                stuck = [self._pipes.index(pipe) for pipe in waiting]
                self.stop()
                raise TimeoutError(f"Ranks {stuck} did not finish in {TIME_LIMIT} s. The others gave {results}")
            ready = wait(waiting, timeout=2)
            if not ready:
                for rank in failed:
                    self._processes[rank].kill()  # as a script with an uncaught error would end
            for pipe in ready:
                waiting.remove(pipe)
                rank = self._pipes.index(pipe)
                results[rank] = _receive(pipe)
                if isinstance(results[rank], Raised):
                    failed.append(rank)
        if failed:
            self.stop()
        self._signal(signal.SIGSTOP)  # each of gloo's groups would wake a hundred times a second
        return results

    def _signal(self, number):
        for process in self._processes:
            os.kill(process.pid, number)


def _receive(pipe):
    try:
        return cloudpickle.loads(pipe.recv_bytes())
    except EOFError:
        return Raised("the process ended", "the process ended")
