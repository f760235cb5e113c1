"""Measures the GPU memory of each big job, ours beside the stock stack's, and prints a Markdown table.

Each is a process of its own, with its own pool and context, so several can share the GPU.
"""

import argparse
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import torch
from big_jobs import JOBS, Job

Figures = dict[str, float]


class Gpu:
    def __init__(self) -> None:
        self._free = 0.95 * torch.cuda.get_device_properties().total_memory / 1e9
        self._changed = threading.Condition()

    def run(self, index: int, library: str) -> Figures | None:
        """None, and the reason on stderr, if the job does not run."""
        command = [sys.executable, str(Path(__file__).with_name("big_rank.py")), str(index), library]
        room = JOBS[index].room_gb
        with self._changed:
            self._changed.wait_for(lambda: self._free >= room)
            self._free -= room
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        with self._changed:
            self._free += room
            self._changed.notify_all()
        report = result.stderr[-1500:] if result.returncode else result.stdout.splitlines()[-1]
        print(f"{library}, {JOBS[index]}: {report}", file=sys.stderr, flush=True)
        return None if result.returncode else json.loads(report)


def in_use(figures: Figures | None) -> str:
    if figures is None:
        return "failed"
    # When an allocation fails, PyTorch gives its pool back and tries again, which would lower the figure.
    return (
        "disturbed by another job" if figures["retries"] else f"{(figures['reserved'] + figures['context']) / 1e9:.1f}"
    )


def row(job: Job, ours: Figures | None, stock: str) -> str:
    size = f"{ours['parameters'] / 1e9:.1f}B" if ours else ""
    training = job.training + (f", TP {job.tp_size}, ZeRO-1" if job.tp_size > 1 else "")
    return f"| {job.model} | {size} | {training} | {job.gpus} | {job.published_gb or ''} | {stock} | {in_use(ours)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=range(len(JOBS)), help="their places in big_jobs.py")
    parser.add_argument("--without-stock", action="store_true")
    chosen = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs one CUDA GPU with 48 GB or more, and 100 GB of host memory.")
    gpu, largest_first = Gpu(), sorted(chosen.jobs, key=lambda index: -JOBS[index].room_gb)
    with ThreadPoolExecutor(2 * len(JOBS)) as pool:
        ours = {index: pool.submit(gpu.run, index, "hf_autotp") for index in largest_first}
        compared = (index for index in largest_first if JOBS[index].tp_size == 1 and not chosen.without_stock)
        stock = {index: pool.submit(gpu.run, index, "transformers") for index in compared}
    packages = ", ".join(f"{package} {version(package)}" for package in ("torch", "deepspeed", "transformers", "peft"))
    print(f"GB a GPU: peak reserved plus the CUDA context, on {torch.cuda.get_device_name()} as rank 0; {packages}.\n")
    print("| Model | Parameters | Training | GPUs | Published | Stock ZeRO-3 | hf_autotp |\n" + "|---" * 7 + "|")
    for index in chosen.jobs:
        print(row(JOBS[index], ours[index].result(), in_use(stock[index].result()) if index in stock else ""))


if __name__ == "__main__":
    main()
