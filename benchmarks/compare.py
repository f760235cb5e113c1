"""Measures each work and its peer, and gives Markdown tables and a chart.

A machine with several GPUs runs real ranks. With one GPU, that is rank 0 of eight, and the wire is modelled.
"""

import argparse
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import torch
from chart import draw
from series import Series
from standby import Figures
from works import CHECK, RANKS, WORKS, Run, Work

Results = Mapping[Run, Figures | str]


def print_table(header: str, rows: Iterable[list[str]]) -> None:
    print(f"\n| {header} |\n" + "|---" * (header.count("|") + 1) + "|")
    for row in rows:
        print("|", " | ".join(row), "|")


def memory_and_speed(result: Figures | str) -> str:
    return result if isinstance(result, str) else f"{result['peak_gib']:.1f} / {result['tokens_per_second']:,.0f}"


def ratios(work: Work, results: Results) -> tuple[float, float] | None:
    """Returns our memory and speed over the peer's, if both ran."""
    ours, peer = results[work.ours], "none" if work.peer is None else results[work.peer]
    if isinstance(ours, str) or isinstance(peer, str):
        return None
    return ours["peak_gib"] / peer["peak_gib"], ours["tokens_per_second"] / peer["tokens_per_second"]


def comparison(name: str, work: Work, results: Results) -> list[str]:
    peer = ["", ""] if work.peer is None else [work.peer.setup.label, memory_and_speed(results[work.peer])]
    shares = [f"{each:.2f}x" for each in ratios(work, results) or ()]
    return [name, *peer, memory_and_speed(results[work.ours]), *(shares or ["", ""])]


def breakdown(name: str, figures: Figures) -> list[str]:
    seconds = (figures[key] for key in ("seconds", "matmul", "attention", "other", "wire"))
    return [name, *(f"{1000 * each:,.0f}" for each in seconds), f"{figures['sent_gib']:.1f}"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", choices=[*WORKS, "check"], nargs="+", help="check is tiny, to try the set-up")
    parser.add_argument("--chart", type=Path, default="out/benchmark.png")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--gpus", type=int, nargs="+", help="each rank's GPU; ranks that share one give no true times")
    where.add_argument("--modelled", action="store_true", help="use one GPU and the modelled wire, even with several")
    chosen, count = parser.parse_args(), torch.cuda.device_count()
    if chosen.gpus is None and count == 0:
        parser.error("The benchmark needs CUDA GPUs with 80 GB.")
    if chosen.gpus is None and count > 1 and not chosen.modelled:
        chosen.gpus = list(range(min(count, RANKS)))
    if chosen.gpus is not None and count and not all(0 <= gpu < count for gpu in chosen.gpus):
        parser.error(f"--gpus takes numbers from 0 to {count - 1}, which are this machine's GPUs.")
    return chosen


def chosen_works(names: Sequence[str] | None, gpus: Sequence[int] | None) -> dict[str, Work]:
    if names is None:  # real GPUs have only their own link
        names = [name for name, work in WORKS.items() if gpus is None or work.ours.link == "NVLink"]
    works = {name: CHECK if name == "check" else WORKS[name] for name in names}
    return works if gpus is None else {name: work.on_real_ranks(len(gpus)) for name, work in works.items()}


def describe_setting(gpus: Sequence[int] | None) -> str:
    device = torch.cuda.get_device_name() if torch.cuda.device_count() else "CPU"
    ranks = f"as rank 0 of {RANKS} with a modelled wire" if gpus is None else f"with {len(gpus)} real ranks"
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "deepspeed", "transformers"))
    return f"{device} {ranks}, bf16; {versions}."


def main() -> None:
    chosen = parse_arguments()
    works = chosen_works(chosen.works, chosen.gpus)
    print(caption := describe_setting(chosen.gpus), flush=True)
    runs = [run for work in works.values() for run in (work.ours, work.peer) if run is not None]
    series = Series(runs, chosen.chart.with_suffix(".jsonl"), chosen.gpus)
    results = {run: series.measure(run) for run in runs}

    header = "Work | Peer | Its GiB / tokens a second | Ours | Memory | Speed"
    print_table(header, (comparison(name, work, results) for name, work in works.items()))
    ours = {name: results[work.ours] for name, work in works.items()}
    rows = (breakdown(name, figures) for name, figures in ours.items() if not isinstance(figures, str))
    print_table("Work | Step, ms | Matmuls | Attention | Other kernels | Wire | GiB sent", rows)
    draw({name: ratios(work, results) for name, work in works.items()}, caption, chosen.chart)
    if "failed" in results.values():
        sys.exit("Some runs failed. Their errors are above.")


if __name__ == "__main__":
    main()
