"""A process of its own for one measurement. All start at once, since their imports take longer than most runs."""

import os
import subprocess
import sys
import traceback
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

Figures = dict[str, float]


class Standby:
    def __init__(self, module: str, library: str) -> None:
        """Starts a process that imports `module`, which has the function `measure`, and then `library`."""
        context = get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(module, library, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def wait_for_imports(self) -> None:
        self._pipe.recv()

    def measure(self, *args: Any) -> Figures | str:
        """Returns the figures, or why there are none. The process then ends, which frees its GPU memory."""
        self._pipe.send(args)
        try:
            return self._pipe.recv()
        except EOFError:
            return "failed"
        finally:
            self._process.kill()
            self._process.join()


def first_gpu() -> tuple[str, float]:
    """Returns the first GPU's name and bytes."""
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        name, mebibytes = subprocess.check_output(query, text=True).splitlines()[0].split(", ")
    except (OSError, subprocess.CalledProcessError):
        sys.exit("The benchmark needs one CUDA GPU with 80 GB.")
    return name, int(mebibytes) * 2**20


def _serve(module: str, library: str, pipe: Connection) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the tables go to stdout
    measure = import_module(module).measure
    import_module("transformers.trainer")
    import_module(library)
    pipe.send("ready")
    try:
        pipe.send(measure(*pipe.recv()))
    except Exception as error:
        is_full = isinstance(error, import_module("torch").OutOfMemoryError)
        if not is_full:
            traceback.print_exc()
        pipe.send("out of memory" if is_full else "failed")
