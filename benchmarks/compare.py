"""Measures each work and its peer, in a process of its own on one GPU, and gives Markdown tables and a chart."""

import argparse
import sys
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path

from chart import draw
from series import Series
from standby import Figures, first_gpu
from works import RANKS, WORKS, Run

Results = Mapping[Run, Figures | str]


def print_table(header: str, rows: Iterable[list[str]]) -> None:
    print(f"\n| {header} |\n" + "|---" * (header.count("|") + 1) + "|")
    for row in rows:
        print("|", " | ".join(row), "|")


def memory_and_speed(result: Figures | str) -> str:
    return result if isinstance(result, str) else f"{result['peak_gib']:.1f} / {result['tokens_per_second']:,.0f}"


def comparison(name: str, results: Results) -> list[str]:
    work = WORKS[name]
    ours = results[work.ours]
    if work.peer is None:
        return [name, "", "", memory_and_speed(ours), "", ""]
    peer, ratios = results[work.peer], ["", ""]
    if not isinstance(ours, str) and not isinstance(peer, str):
        ratios = [f"{ours[key] / peer[key]:.2f}x" for key in ("peak_gib", "tokens_per_second")]
    return [name, work.peer.setup.name, memory_and_speed(peer), memory_and_speed(ours), *ratios]


def breakdown(name: str, figures: Figures) -> list[str]:
    seconds = (figures[key] for key in ("seconds", "matmul", "attention", "other", "wire"))
    return [name, *(f"{1000 * each:,.0f}" for each in seconds), f"{figures['sent_gib']:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", choices=WORKS, nargs="+", default=list(WORKS))
    parser.add_argument("--chart", type=Path, default="out/benchmark.png")
    chosen = parser.parse_args()
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "deepspeed", "transformers"))
    print(caption := f"{first_gpu()[0]} as rank 0 of {RANKS}, bf16, with a modelled wire; {versions}.", flush=True)
    runs = {name: list(filter(None, (WORKS[name].ours, WORKS[name].peer))) for name in chosen.works}
    series = Series((run for pair in runs.values() for run in pair), chosen.chart.with_suffix(".jsonl"))
    by_setup = {name: {run.setup: series.measure(run) for run in pair} for name, pair in runs.items()}

    header = "Work | Peer | Its GiB / tokens a second | Ours | Memory | Speed"
    print_table(header, (comparison(name, series.results) for name in runs))
    ours = {name: series.results[WORKS[name].ours] for name in runs}
    rows = (breakdown(name, figures) for name, figures in ours.items() if not isinstance(figures, str))
    print_table("Work | Step, ms | Matmuls | Attention | Other kernels | Wire | GiB sent", rows)
    draw(by_setup, caption, chosen.chart)
    if "failed" in series.results.values():
        sys.exit("Some runs failed. Their errors are above.")


if __name__ == "__main__":
    main()
