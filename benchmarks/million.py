"""Takes one optimizer step of all of Llama-3-8B on a row of a million tokens, as rank 0 of a TP group of eight.

A step on a short row comes first, so that the optimizer's state is there.
"""

import argparse
import resource
import tempfile
import time
from dataclasses import replace
from typing import Any

import torch
import transformers
from fake_job import WithoutPeers, join_fake_job, require_steps
from one_rank import WIRE
from timing import make_trainer
from works import HALF_A_MILLION, LLAMA, LONG_ROWS

SHORT_ROW = 4096


class LastStep(transformers.TrainerCallback):
    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self.held, self.start = torch.cuda.memory_allocated(), time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self.start
        self.peak, self.reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2**20)
    run = replace(HALF_A_MILLION, model=LLAMA, setup=LONG_ROWS, length=parser.parse_args().tokens)
    step = LastStep()
    join_fake_job(run.ranks)
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(run, folder, [step, WithoutPeers()])
        long_row = trainer.train_dataset[0]
        trainer.train_dataset = [{key: ids[:SHORT_ROW] for key, ids in long_row.items()}, long_row]
        trainer.args.train_sampling_strategy, trainer.args.max_steps = "sequential", 2
        trainer.train()
    require_steps(trainer.model_wrapped, 2)
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    sizes = {"before the step": step.held, "peak": step.peak, "reserved": step.reserved, "on the host": host}
    gibibytes = ", ".join(f"{name} {size / 2**30:.1f}" for name, size in sizes.items())
    print(f"{torch.cuda.get_device_name()}, {run.length:,} tokens: {step.seconds:.0f} s; GiB {gibibytes}")
    print(f"In both steps the modelled wire took {WIRE.traffic.seconds:.1f} s, hidden or not.")


if __name__ == "__main__":
    main()
