"""Measures every setup of each work, in a process of its own on one GPU, and gives Markdown tables and a chart."""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

from chart import draw
from series import Series
from standby import Figures, first_gpu
from works import RANKS, WORKS, Setup

# GB/s out of one H100, as specified. Latency and contention only add to the times that these give.
LINKS = {"NVLink": 450, "PCIe 5": 64}
COLUMNS = "Setup", "Peak GiB", "tokens/s a GPU", "Speed", "Step, ms", "GPU busy, ms", "GiB sent", "Collectives"


def cells(figures: Figures, baseline: Figures) -> list[str]:
    speed = figures["tokens_per_second"]
    return [
        f"{figures['peak_gib']:.1f}",
        f"{speed:,.0f}",
        f"{speed / baseline['tokens_per_second']:.2f}x",
        f"{1000 * figures['seconds']:,.0f}",
        f"{1000 * (figures['matmul'] + figures['attention'] + figures['other']):,.0f}",
        f"{figures['sent_gib']:.1f}",
        f"{figures['collectives']:,}",
        *(f"{figures['sent_gib'] * 2**30 / rate / 1e6:,.0f}" for rate in LINKS.values()),
    ]


def tabulate(name: str, setups: list[Setup], series: Series) -> dict[str, Figures | str]:
    work, columns = WORKS[name], [*COLUMNS, *(f"{link}, ms" for link in LINKS)]
    print(f"\n{name}: {work.model}, {work.rows} x {work.length:,} tokens a step, micro-batch {work.micro_batch}.\n")
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    results, baseline = {}, None
    for setup in setups:
        results[setup.name] = result = series.measure(work.run_of(setup))
        row = [result] if isinstance(result, str) else cells(result, baseline := baseline or result)
        print("|", " | ".join([setup.name, *row]), "|", flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", choices=WORKS, nargs="+", default=list(WORKS))
    parser.add_argument("--without-stock", action="store_true")
    parser.add_argument("--chart", type=Path, default="out/benchmark.png")
    chosen = parser.parse_args()
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "deepspeed", "transformers"))
    print(hardware := f"{first_gpu()[0]} as rank 0 of {RANKS}, bf16, wire time left out; {versions}.")
    left_out = "transformers" if chosen.without_stock else None
    setups = {name: [setup for setup in WORKS[name].setups if setup.library != left_out] for name in chosen.works}
    runs = (WORKS[name].run_of(setup) for name in setups for setup in setups[name])
    series = Series(runs, chosen.chart.with_suffix(".jsonl"))
    results = {name: tabulate(name, of_work, series) for name, of_work in setups.items()}
    draw(results, hardware, chosen.chart)
    if "failed" in series.results.values():
        sys.exit("Some setups failed. Their errors are above.")


if __name__ == "__main__":
    main()
