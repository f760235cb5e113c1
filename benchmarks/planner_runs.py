"""Measures runs for checking the planner, and prints their lines for measured.jsonl.

`fitted` are the runs that, beside compare.py's and big_models.py's, its constants were set by. `held-out` set none of
those for memory. `jobs` times the layout that it recommends for each of three jobs, beside the best ones of
other kinds.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from predictions import record_of, skeleton
from series import Series
from shapes import LORA
from wire import LINKS
from works import OUR_TRL, Run, ours, with_fp8

from hf_autotp import plan_layouts
from hf_autotp.planner.report import Report
from hf_autotp.planner.terms import Choice

AT_ONCE = 5  # of the runs without a link, of which only memory and traffic count
LAYOUTS_OF_A_JOB = 5
DROPOUT = LORA["lora_dropout"]
SMALL, MEDIUM, MOE = "Llama-3.2-1B", "Llama-3.2-3B", "Qwen3-30B-A3B, 4 layers"


def untimed(*runs: Run) -> list[Run]:
    return [replace(run, link=None) for run in runs]


FITTED = [
    *untimed(
        Run(MOE, ours(4, 2), 2048, 2),
        Run(MOE, ours(2, 3), 4096, 1, 2, checkpointing=True),
        Run("Mixtral, 2 layers", ours(8), 4096, 2),
        Run("GPT-OSS-20B, 6 layers", ours(4), 2048, 2, first_ranks_share=1),
        Run("Flan-T5-xl", ours(2, 2), 512, 2),
        Run("Pythia-1b", ours(2), 2048, 4),
        Run("Pythia-1b", ours(1, 2), 2048, 2),
        Run("Pythia-2.8b", ours(4, 3), 2048, 2, lora_dropout=DROPOUT),
        Run("Qwen3-VL-2B", ours(2), 2048, 2, patches=4096),
        Run("Qwen3-VL-2B", ours(4), 2048, 4, checkpointing=True, patches=4096),
        *(Run(SMALL, ours(2), 1024, 1, optimizer=name) for name in ("sgd", "adamw_bnb_8bit", "rmsprop")),
        Run(SMALL, ours(2, 3), 1024, 1, optimizer="sgd"),
        Run(SMALL, ours(2, 3), 2048, 4, 2, checkpointing=True),
        Run(SMALL, ours(4, 3, "all"), 2048, 2),
        Run(SMALL, ours(2, 2, "optimizer"), 2048, 2, 2),
    ),
    Run(MEDIUM, ours(2, 3), 4096, 2),
    Run(MEDIUM, ours(1, 3), 4096, 1, 2, checkpointing=True),
    Run(MEDIUM, ours(1, 3, "all"), 4096, 1, checkpointing=True),
    Run(MEDIUM, ours(2, 3, "optimizer"), 4096, 2, checkpointing=True),
    Run(MEDIUM, ours(1, 3, "all"), 4096, 1, checkpointing=True, lora_dropout=DROPOUT, link="PCIe", ranks=4),
    Run(MEDIUM, ours(2, 3), 4096, 2, checkpointing=True, lora_dropout=DROPOUT, link="PCIe", ranks=4),
    Run("Llama-2-70B, 16 layers", ours(1, 3, "all"), 2048, 1, 1, True, DROPOUT, "PCIe", ranks=4),
    Run("Llama-3-8B", ours(1, 3), 4096, 2, checkpointing=True),
]
MISTRAL, QWEN_3B = "Mistral-7B, 16 layers", "Qwen2.5-3B"
HELD_OUT = untimed(
    Run(MISTRAL, ours(4, 3), 4096, 1, 2),
    Run("Qwen3-14B, 10 layers", ours(2, 3), 8192, 1, checkpointing=True, ranks=16),
    Run(QWEN_3B, ours(2, 3, "all"), 2048, 2, checkpointing=True),
    Run(MISTRAL, ours(1, 3, "all"), 2048, 1, lora_dropout=DROPOUT, ranks=4),
    Run("Qwen3.5-4B, 12 layers", ours(2), 2048, 2),
    Run("Qwen2.5-VL-3B", ours(4), 1024, 2, patches=1024),
    Run("OLMoE-1B-7B, 8 layers", ours(4), 2048, 4, 2),
    Run(MISTRAL, ours(2), 2048, 2, lora_dropout=DROPOUT, four_bit=True),
    Run(MISTRAL, with_fp8(ours(4)), 2048, 4),
    Run(QWEN_3B, replace(OUR_TRL, tp_size=2), 1024, 1, 2, method="DPO"),
    Run(QWEN_3B, ours(2), 2048, 1, 2, optimizer="adamw_bnb_8bit"),
    Run(QWEN_3B, ours(4, 2), 2048, 4, 2, checkpointing=True, ranks=16, optimizer="sgd"),
)


class Job(NamedTuple):
    model: str
    gpus: int
    gpu_memory: float
    link: str
    seq_len: int
    global_batch: int
    lora_dropout: float | None = None

    def plan(self) -> Report:
        sizes = {name: getattr(self, name) for name in ("gpus", "gpu_memory", "seq_len", "global_batch")}
        return plan_layouts(skeleton(self.model, self.lora_dropout), **sizes, interconnect=LINKS[self.link].rate / 1e9)

    def layouts(self) -> list[Choice]:
        """Returns the recommended layout, and then the fastest that fit, one for each TP size and ZeRO stage."""
        report, by_kind = self.plan(), {}
        fitting = sorted((each for each in report.layouts if each.fits), key=lambda each: each.step_seconds)
        for each in (report.recommended, *fitting):
            by_kind.setdefault((each.choice.tp_size, each.choice.zero_stage == 3), each.choice)
        return list(dict.fromkeys([report.recommended.choice, fitting[0].choice, *by_kind.values()]))[:LAYOUTS_OF_A_JOB]

    def run_of(self, choice: Choice) -> Run:
        setup = ours(choice.tp_size, choice.zero_stage, choice.offload)
        batching = choice.micro_batch, choice.accumulation, choice.checkpointing
        return Run(self.model, setup, self.seq_len, *batching, self.lora_dropout, self.link, self.gpus)


JOBS = {
    # A fifth of the layers on a quarter of 48 GiB, so that its slow layouts take seconds a step and not a minute.
    "70B LoRA over PCIe": Job("Llama-2-70B, 16 layers", 4, 12, "PCIe", 2048, 4, DROPOUT),
    "8B in 40 GiB": Job("Llama-3-8B", 8, 40, "NVLink", 4096, 16),
    "mixture in 24 GiB": Job("OLMoE-1B-7B, 8 layers", 8, 24, "NVLink", 4096, 32),
}


def notes_by_run(group: str) -> dict[Run, dict[str, object]]:
    if group == "jobs":
        pairs = ((name, job.run_of(choice)) for name, job in JOBS.items() for choice in job.layouts())
        return {run: {"held_out": run not in FITTED, "job": name} for name, run in pairs}
    return {run: {"held_out": group == "held-out"} for run in (FITTED if group == "fitted" else HELD_OUT)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", choices=["fitted", "held-out", "jobs"], nargs="+")
    parser.add_argument("--file", type=Path, default="out/planner-runs.jsonl", help="for all their figures")
    chosen = parser.parse_args()
    runs = {run: notes for group in chosen.groups for run, notes in notes_by_run(group).items()}
    series = Series(runs, chosen.file)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(series.measure, [run for run in runs if run.link is None]))
    for run, notes in runs.items():
        figures = series.measure(run)
        print(
            f"{run}: {figures}" if isinstance(figures, str) else json.dumps(record_of(run, figures, **notes)),
            flush=True,
        )


if __name__ == "__main__":
    main()
