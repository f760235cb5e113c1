"""Measures for how long a checkpoint stops training, on real CPU ranks, and prints a Markdown table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import accelerate
import torch
import torch.distributed as dist
import transformers

from hf_autotp import _upstream

TP_SIZE, ROUNDS, WARM_UP_SAVES, TIMED_SAVES = 2, 3, 1, 5
MODEL = {
    "vocab_size": 32_000,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "tie_word_embeddings": False,
}
# The library, and whether its checkpoint holds whole weights. Ours always does.
SETUPS = {
    "stock AutoTP, with whole weights": ("transformers", True),
    "stock AutoTP, shards only": ("transformers", False),
    "hf_autotp": ("hf_autotp", True),
}


class Stopwatch(transformers.TrainerCallback):
    """A pause runs from when all ranks have ended a step until all are ready for the next."""

    def __init__(self) -> None:
        self.pauses: list[float] = []
        self.start = 0.0

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        os.sync()  # a real run has minutes between saves, in which the last one reaches the disk
        dist.barrier()
        self.start = time.perf_counter()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        dist.barrier()
        if self.start:
            self.pauses.append(time.perf_counter() - self.start)

    on_epoch_end = on_step_begin  # which follows the last step


def measure(setup: str, folder: Path) -> None:
    name, whole_weights = SETUPS[setup]
    automatic = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"
    config = {
        **dict.fromkeys(automatic, "auto"),
        "bf16": {"enabled": True},
        "tensor_parallel": {"autotp_size": TP_SIZE},
        "zero_optimization": {"stage": 1, "stage3_gather_16bit_weights_on_model_save": whole_weights},
    }
    with ExitStack() as on_cpu:
        if name == "transformers":  # which otherwise runs DeepSpeed only on GPUs
            backend = "gloo", accelerate.DistributedType.MULTI_CPU
            on_cpu.enter_context(patch.object(accelerate.PartialState, "_prepare_backend", return_value=backend))
            on_cpu.enter_context(patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True))
            on_cpu.enter_context(_upstream.without_shared_memory_op())
        library, stopwatch = import_module(name), Stopwatch()
        args = library.TrainingArguments(
            folder / "run",
            deepspeed=config,
            bf16=True,
            per_device_train_batch_size=1,
            max_steps=WARM_UP_SAVES + TIMED_SAVES,
            save_steps=1,
            save_total_limit=1,
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**MODEL), dtype=torch.bfloat16)
        rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 64
        library.Trainer(model=model, args=args, train_dataset=rows, callbacks=[stopwatch]).train()
    if dist.get_rank() == 0:
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        (folder / "figures.json").write_text(json.dumps({"pauses": stopwatch.pauses[WARM_UP_SAVES:], "bytes": size}))


def launch(setup: str, parent: Path | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        ranks = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc_per_node={TP_SIZE}",
            "--master_addr=127.0.0.1",
        ]
        command = [*ranks, __file__, "--setup", setup, "--folder", folder]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if not (figures := Path(folder, "figures.json")).exists():
            sys.exit(f"{setup} failed:\n{result.stderr[-4000:]}")
        return json.loads(figures.read_text())


def compare(parent: Path | None) -> None:
    """The setups take turns, because a disk's speed drifts."""
    rounds = [{setup: launch(setup, parent) for setup in SETUPS} for _ in range(ROUNDS)]
    pauses = {setup: [pause for each in rounds for pause in each[setup]["pauses"]] for setup in SETUPS}
    print("| Setup | GB written | Median pause, s | Range, s | hf_autotp's pause against it |\n|---|---|---|---|---|")
    for setup, seconds in pauses.items():
        median = statistics.median(seconds)
        print(
            f"| {setup} | {rounds[0][setup]['bytes'] / 1e9:.2f} | {median:.2f} "
            f"| {min(seconds):.2f} to {max(seconds):.2f} | {statistics.median(pauses['hf_autotp']) / median:.2f}x |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="A folder on the disk to measure. It needs 8 GB.")
    parser.add_argument("--setup", choices=SETUPS, help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    measure(chosen.setup, chosen.folder) if chosen.setup else compare(chosen.folder)
