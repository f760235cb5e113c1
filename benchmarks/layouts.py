"""Measures layouts of many kinds, and sets the planner's predictions beside them."""

from pathlib import Path

from series import Series
from works import Run, ours

RUNS = [
    Run("Qwen3-30B-A3B, 12 layers", ours(4), 4096, 2),
    Run("Flan-T5-xl", ours(2, 2), 512, 8),
    Run("Qwen2.5-7B", ours(1, 1), 4096, 1),
    Run("Qwen2.5-7B", ours(2, 3), 4096, 2),
    Run("Qwen2.5-7B", ours(2), 4096, 2),
    Run("Mixtral, 4 layers", ours(8), 4096, 4, checkpointing=True),
    Run("Flan-T5-xxl", ours(8), 512, 16, checkpointing=True),
    Run("Pythia-2.8b", ours(2), 2048, 4),
    Run("Qwen2.5-7B", ours(1, 3), 4096, 1),
    Run("Pythia-6.9b", ours(1, 2), 2048, 1, lora=True),
    Run("Qwen3-30B-A3B, 12 layers", ours(2, 3), 4096, 1, 2, checkpointing=True),
    Run("Llama-3-8B", ours(2, 2), 4096, 1, 2),
]

if __name__ == "__main__":
    series = Series(RUNS, Path("out/layouts.jsonl"))
    for run in RUNS:
        print(run, series.measure(run), flush=True)
