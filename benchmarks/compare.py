"""Measures every setup of each work, in a process of its own on one GPU, and gives Markdown tables and a chart."""

import argparse
import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch
from chart import Figures, draw
from works import RANKS, WORKS

# GB/s out of one H100, as specified. Latency and contention only add to the times that these give.
LINKS = {"NVLink": 450, "PCIe 5": 64}
COLUMNS = "Setup", "Peak GiB", "tokens/s a GPU", "Speed", "Step, ms", "GiB sent", "Collectives"


def run(work: str, place: int) -> Figures | str:
    """The setup's figures, or why there are none."""
    command = [sys.executable, str(Path(__file__).with_name("one_rank.py")), work, str(place)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return json.loads(result.stdout.splitlines()[-1])
    if "OutOfMemoryError" in result.stderr:
        return "out of memory"
    print(result.stderr[-4000:], file=sys.stderr)
    return "failed"


def cells(figures: Figures, baseline: Figures) -> list[str]:
    speed = figures["tokens_per_second"]
    return [
        f"{figures['peak_gib']:.1f}",
        f"{speed:,.0f}",
        f"{speed / baseline['tokens_per_second']:.2f}x",
        f"{1000 * figures['seconds']:,.0f}",
        f"{figures['sent_gib']:.1f}",
        f"{figures['collectives']:,}",
        *(f"{figures['sent_gib'] * 2**30 / rate / 1e6:,.0f}" for rate in LINKS.values()),
    ]


def tabulate(name: str, only_ours: bool) -> dict[str, Figures | str]:
    work, columns = WORKS[name], [*COLUMNS, *(f"{link}, ms" for link in LINKS)]
    print(f"\n{name}: {work.model}, {work.rows} x {work.length:,} tokens a step, micro-batch {work.micro_batch}.\n")
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    results, baseline = {}, None
    for place, setup in enumerate(work.setups):
        if only_ours and setup.library == "transformers":
            continue
        results[setup.name] = result = run(name, place)
        row = [result] if isinstance(result, str) else cells(result, baseline := baseline or result)
        print("|", " | ".join([setup.name, *row]), "|", flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", choices=WORKS, nargs="+", default=list(WORKS))
    parser.add_argument("--without-stock", action="store_true")
    parser.add_argument("--chart", type=Path, default="out/benchmark.png")
    chosen = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs one CUDA GPU with 80 GB.")
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "deepspeed", "transformers"))
    print(hardware := f"{torch.cuda.get_device_name()} as rank 0 of {RANKS}, bf16, wire time left out; {versions}.")
    results = {name: tabulate(name, chosen.without_stock) for name in chosen.works}
    draw(results, hardware, chosen.chart)
    if any("failed" in of_work.values() for of_work in results.values()):
        sys.exit("Some setups failed. Their errors are above.")


if __name__ == "__main__":
    main()
