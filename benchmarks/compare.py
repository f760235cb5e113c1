"""Measures every setup of a work, each in a process of its own on one GPU, and prints a Markdown table."""

import argparse
import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch
from works import RANKS, WORKS


def run(work: str, setup: str) -> dict[str, float] | None:
    """The setup's figures, or None if it does not fit."""
    command = [sys.executable, str(Path(__file__).with_name("one_rank.py")), work, setup]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if "OutOfMemoryError" in result.stderr:
        return None
    if result.returncode:
        sys.exit(f"{setup} failed:\n{result.stderr[-4000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=WORKS, nargs="?", default="lean")
    name = parser.parse_args().work
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs one CUDA GPU with about 60 GiB.")
    work = WORKS[name]
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "deepspeed", "transformers"))
    print(f"{name}: {work.model}, {work.rows} x {work.length:,} tokens a step, micro-batch {work.micro_batch}, bf16.")
    print(f"{torch.cuda.get_device_name()} as rank 0 of {RANKS}, wire time left out; {versions}.\n")
    print("| Setup | Peak GiB | tokens/s a GPU | Speed | GiB sent a step | Collectives |\n|---|---|---|---|---|---|")
    baseline = None
    for setup in work.setups:
        if (figures := run(name, setup)) is None:
            print(f"| {setup} | out of memory | | | | |", flush=True)
            continue
        speed = figures["tokens_per_second"]
        baseline = baseline or speed
        print(
            f"| {setup} | {figures['peak_gib']:.1f} | {speed:,.0f} | {speed / baseline:.2f}x "
            f"| {figures['sent_gib']:.1f} | {figures['collectives']:,} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
