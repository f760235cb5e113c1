"""Runs launchers and scripts as a user would, with a time limit."""

import os
import runpy
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial
from io import StringIO
from pathlib import Path

import psutil
import pytest
from processes import TIME_LIMIT, Ranks, free_port
from typer.testing import CliRunner

from hf_autotp.cli import app

ROOT = Path(__file__).parents[2]

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="DeepSpeed compiles its CPU Adam with g++")


def accelerate(*flags):
    return ["accelerate", "launch", "--main_process_port", free_port(), *flags]


def torchrun(ranks):
    return ["torchrun", "--nproc_per_node", ranks, "--master_addr", "127.0.0.1", "--master_port", free_port()]


def start(command, **environment):
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": programs, **{name: str(value) for name, value in environment.items()}}
    words = [str(word) for word in command]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(words, env=environment, text=True, **pipes)


def output_of(process, succeeds=True):
    try:
        output, _ = process.communicate(timeout=TIME_LIMIT)
    except subprocess.TimeoutExpired:
        parent = psutil.Process(process.pid)
        for member in [*parent.children(recursive=True), parent]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        raise
    assert (process.returncode == 0) == succeeds, output
    return output


def example(name, *words, ranks=2, typed=""):
    """The first rank's output. The ranks are new, but share the imports that a launcher's would each repeat."""

    def run():
        sys.argv, sys.stdin = [name, *map(str, words)], StringIO(typed)
        sys.path.insert(0, str(ROOT / "examples"))
        with redirect_stdout(output := StringIO()), redirect_stderr(output):
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return output.getvalue()

    with Ranks(ranks) as job:
        return job.run(run)[0]


def hf_autotp(*words, code=0):
    """The output of `hf-autotp`, run in this process."""
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


export, plan = partial(hf_autotp, "export"), partial(hf_autotp, "plan")
