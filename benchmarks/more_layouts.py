"""Measures kinds of models and layouts that the other benchmarks lack, for checking the planner."""

from dataclasses import replace
from pathlib import Path

from series import Series
from shapes import LORA
from works import Run, ours

RUNS = [
    Run("Qwen3-30B-A3B, 4 layers", ours(4, 2), 2048, 2),
    Run("Mixtral, 2 layers", ours(8), 4096, 2),
    Run("Flan-T5-xl", ours(2, 2), 512, 2),
    Run("Pythia-1b", ours(2), 2048, 4),
    Run("Pythia-1b", ours(1, 2), 2048, 2),
    Run("Qwen3-30B-A3B, 4 layers", ours(2, 3), 4096, 1, 2, checkpointing=True),
    Run("Pythia-2.8b", ours(4, 3), 2048, 2, lora_dropout=LORA["lora_dropout"]),
]

if __name__ == "__main__":
    runs = [replace(run, link=None) for run in RUNS]  # only memory and traffic are compared
    series = Series(runs, Path("out/more-layouts.jsonl"))
    for run in runs:
        print(run, series.measure(run), flush=True)
