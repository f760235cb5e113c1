"""Runs launchers and scripts as a user would, with a time limit."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
from ranks import TIME_LIMIT, free_port
from typer.testing import CliRunner

from hf_autotp.cli import app

ROOT = Path(__file__).parents[1]

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="DeepSpeed compiles its CPU Adam with g++")


def accelerate(*flags):
    return ["accelerate", "launch", "--main_process_port", free_port(), *flags]


def torchrun(ranks):
    return ["torchrun", "--nproc_per_node", ranks, "--master_addr", "127.0.0.1", "--master_port", free_port()]


def start(command, **environment):
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": programs, **{name: str(value) for name, value in environment.items()}}
    words = [str(word) for word in command]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(words, env=environment, text=True, **pipes)


def output_of(process, succeeds=True, typed=None):
    try:
        output, _ = process.communicate(typed, timeout=TIME_LIMIT)
    except subprocess.TimeoutExpired:
        parent = psutil.Process(process.pid)
        for member in [*parent.children(recursive=True), parent]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        raise
    assert (process.returncode == 0) == succeeds, output
    return output


def hf_autotp(*words, code=0):
    """The output of `hf-autotp`, run in this process."""
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


export, plan = partial(hf_autotp, "export"), partial(hf_autotp, "plan")
