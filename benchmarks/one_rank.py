"""Runs rank 0 of a job alone on one GPU, over collectives that take a modelled time and move no data.

Memory and compute time are that rank's real ones, and the loss means nothing.
"""

from typing import Any

import transformers
from deepspeed.accelerator import get_accelerator
from fake_job import WithoutPeers, join_fake_job
from timing import Meter, time_run
from wire import LINKS, Traffic, Wire
from works import Run

ENOUGH_SECONDS = 5
CONTROL_BYTES = 2**20  # of a step, for the batches and barriers, which go between the hosts

WIRE = Wire(get_accelerator().device_name())
WIRE.install()  # before hf_autotp is imported, which keeps references to two collectives


class TrafficOfAStep(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.last = Traffic()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.last, WIRE.traffic = WIRE.traffic, Traffic()


def measure(run: Run) -> dict[str, float]:
    join_fake_job(run.ranks)
    WIRE.link = LINKS.get(run.link)
    WIRE.fills_in_place_gathers = run.setup.fsdp or run.setup.zero_stage == 3
    meter, traffic = Meter(run.setup.is_ours, ENOUGH_SECONDS), TrafficOfAStep()
    figures = time_run(run, meter, WithoutPeers(), traffic)
    if meter.counter.sent > CONTROL_BYTES:  # it sees only what the wire has not taken
        raise RuntimeError("A step has collectives that wire.py does not model, so they would look free.")
    step = traffic.last
    return figures | {"wire": step.seconds, "sent_gib": step.sent / 2**30, "collectives": step.collectives}
