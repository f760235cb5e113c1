"""Measures the GPU memory of each big job, ours beside the stock stack's, and prints a Markdown table.

Each is a process of its own, with its own pool and context, so several can share the GPU. Those with offload need
100 GB of host memory.
"""

import argparse
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from importlib.metadata import version

from big_jobs import JOBS, OFFLOAD, Job
from standby import Figures, Standby, first_gpu

STOCK_EXTRA_GB = 3  # it keeps more weights gathered


class Gpu:
    def __init__(self) -> None:
        self.name, size = first_gpu()
        self._free = 0.95 * size / 1e9
        self._changed = threading.Condition()
        self._cores = threading.Semaphore(8)  # so that the first jobs start sooner
        self._host = threading.Semaphore(3)  # more offloading jobs would not fit in its memory

    def run(self, job: Job, library: str) -> Figures | str:
        with self._cores:
            process = Standby("big_rank", library)
            process.wait_for_imports()
        with self._host if job.training == OFFLOAD else nullcontext():
            return self._in_turn(process, job, library)

    def _in_turn(self, process: Standby, job: Job, library: str) -> Figures | str:
        room = job.room_gb + STOCK_EXTRA_GB * (library == "transformers")
        with self._changed:
            self._changed.wait_for(lambda: self._free >= room)
            self._free -= room
        result = process.measure(job, library)
        with self._changed:
            self._free += room
            self._changed.notify_all()
        print(f"{library}, {job}: {result}", file=sys.stderr, flush=True)
        return result


def in_use(figures: Figures | str) -> str:
    if isinstance(figures, str):
        return figures
    # When an allocation fails, PyTorch gives its pool back and tries again, which would lower the figure.
    return (
        "disturbed by another job" if figures["retries"] else f"{(figures['reserved'] + figures['context']) / 1e9:.1f}"
    )


def row(job: Job, ours: Figures | str, stock: str) -> str:
    size = "" if isinstance(ours, str) else f"{ours['parameters'] / 1e9:.1f}B"
    training = job.training + (f", TP {job.tp_size}, ZeRO-1" if job.tp_size > 1 else "")
    return f"| {job.model} | {size} | {training} | {job.gpus} | {job.published_gb or ''} | {stock} | {in_use(ours)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=range(len(JOBS)), help="their places in big_jobs.py")
    parser.add_argument("--without-stock", action="store_true")
    chosen = parser.parse_args()
    gpu = Gpu()
    longest_first = sorted(chosen.jobs, key=lambda index: (JOBS[index].training != OFFLOAD, -JOBS[index].room_gb))
    with ThreadPoolExecutor(2 * len(JOBS)) as pool:
        ours = {index: pool.submit(gpu.run, JOBS[index], "hf_autotp") for index in longest_first}
        compared = (index for index in longest_first if JOBS[index].is_as_published and not chosen.without_stock)
        stock = {index: pool.submit(gpu.run, JOBS[index], "transformers") for index in compared}
    packages = ", ".join(f"{package} {version(package)}" for package in ("torch", "deepspeed", "transformers", "peft"))
    print(f"GB a GPU: peak reserved plus the CUDA context, on {gpu.name} as rank 0; {packages}.\n")
    print("| Model | Parameters | Training | GPUs | Published | Stock ZeRO-3 | hf_autotp |\n" + "|---" * 7 + "|")
    for index in chosen.jobs:
        print(row(JOBS[index], ours[index].result(), in_use(stock[index].result()) if index in stock else ""))


if __name__ == "__main__":
    main()
