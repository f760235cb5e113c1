"""Measures for how long a checkpoint stops rank 0 of a 7B job, and how much a write in the background slows its steps.

That rank has the most to save: its shards, and the whole weights.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import transformers
from deepspeed.accelerator import get_accelerator
from fake_job import WithoutPeers, join_fake_job, require_steps
from one_rank import LINKS, WIRE
from timing import make_trainer
from works import CHECK, MICRO_1, Run, ours

MODES = "foreground", "background"
WARM_UP_STEPS, QUIET_STEPS = 2, 5  # the second come before each save, and after the last


class Stopwatch(transformers.TrainerCallback):
    """Asks for a save whenever some steps have had the machine to themselves, and times all that happens."""

    def __init__(self, saves: int, background: Any) -> None:
        self.saves, self.background = saves, background
        self.pauses: list[float] = []  # each save's: after its own step, and after the one that completes it
        self.until_whole: list[float] = []
        self.quiet_steps: list[float] = []
        self.overlapping_steps: list[float] = []
        self.is_pausing, self.is_overlapping, self.in_a_row = False, False, 0
        self.step_start = self.step_end = self.save_start = 0.0

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.step_start = now()
        if self.is_pausing:
            self.pauses[-1] += self.step_start - self.step_end
        else:  # so that what happens between two steps counts for one of them
            self.step_start = self.step_end
        self.is_pausing, self.is_overlapping = False, self.background.is_busy

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.step_end = now()
        if state.global_step <= WARM_UP_STEPS:
            return
        (self.overlapping_steps if self.is_overlapping else self.quiet_steps).append(self.step_end - self.step_start)
        self.in_a_row = 0 if self.is_overlapping else self.in_a_row + 1
        if self.in_a_row == QUIET_STEPS and len(self.pauses) == self.saves:
            control.should_training_stop = True
        elif self.in_a_row == QUIET_STEPS:
            control.should_save, self.is_pausing, self.in_a_row, self.save_start = True, True, 0, self.step_end
            self.pauses.append(0)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.is_pausing = True
        self.until_whole.append(time.perf_counter() - self.save_start)


def now() -> float:
    get_accelerator().synchronize()
    return time.perf_counter()


def measure(run: Run, mode: str, saves: int, parent: Path | None) -> None:
    # Only now, since the wire must be installed first.
    from hf_autotp import hardware
    from hf_autotp.checkpoint.background import background
    from hf_autotp.checkpoint.snapshot import Snapshot

    def timed_reserve(snapshot: Snapshot, size: int) -> str | None:
        start = time.perf_counter()
        obstacle = reserve(snapshot, size)
        print(f"{mode}: {size / 1e9:.1f} GB of buffers took {time.perf_counter() - start:.1f} s at start-up")
        return obstacle

    join_fake_job(run.ranks)
    WIRE.link, reserve, stopwatch = LINKS.get(run.link), Snapshot.reserve, Stopwatch(saves, background)
    run = replace(run, setup=ours(run.setup.tp_size, autotp_async_save=mode == "background"))
    with (
        tempfile.TemporaryDirectory(dir=parent) as folder,
        # The job's other ranks seem to be on this host and as large as this one, but take nothing.
        patch.object(hardware, "free_host_bytes", return_value=run.ranks * hardware.free_host_bytes()),
        patch.object(Snapshot, "reserve", timed_reserve),
    ):
        trainer = make_trainer(run, folder, [stopwatch, WithoutPeers()])
        trainer.args.max_steps, trainer.args.save_total_limit = 10**6, 1
        trainer.train()
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    require_steps(trainer.model_wrapped, trainer.state.global_step)
    print(f"{mode}: {size / 1e9:.1f} GB a checkpoint; pauses of {seconds(stopwatch.pauses)}")
    print(f"{mode}: on_save came after {seconds(stopwatch.until_whole)}")
    for name, steps in (("quiet", stopwatch.quiet_steps), ("overlapping", stopwatch.overlapping_steps)):
        if steps:
            figures = seconds([statistics.mean(steps), statistics.median(steps), max(steps)], digits=3)
            print(f"{mode}: {len(steps)} {name} steps, with a mean, median and maximum of {figures}")


def seconds(values: list[float], digits: int = 2) -> str:
    return ", ".join(f"{value:.{digits}f}" for value in values) + " s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="A folder on the disk to measure. It needs 62 GB.")
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--mode", choices=MODES, help="By default both, each in a process of its own.")
    parser.add_argument("--check", action="store_true", help="Take a tiny model, to see that the benchmark runs.")
    chosen = parser.parse_args()
    if chosen.mode:
        measure(CHECK.ours if chosen.check else MICRO_1, chosen.mode, chosen.saves, chosen.folder)
        return
    for mode in MODES:
        subprocess.run([sys.executable, *sys.argv, "--mode", mode], check=True)


if __name__ == "__main__":
    main()
