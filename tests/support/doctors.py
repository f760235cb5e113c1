"""Runs `hf-autotp doctor` on ranks that are started by hand, so that each can have an environment of its own."""

import sys

from commands import output_of, start
from processes import free_port


def doctor_on(environments, *flags, succeeds=True, ranks=None):
    """Each rank's output. With more `ranks` than environments, the others never come."""
    job = {"WORLD_SIZE": ranks or len(environments), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, "-m", "hf_autotp", "doctor", *flags]
    started = [start(command, **job, RANK=rank, **own) for rank, own in enumerate(environments)]
    return [output_of(process, succeeds) for process in started]


def passed(output):
    return [line.split()[1].rstrip(":") for line in output.splitlines() if line.startswith("ok ")]
