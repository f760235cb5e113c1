"""Runs rank 0 of a job alone on one GPU, over collectives that move no data, and prints its figures as JSON.

Memory and compute time are that rank's real ones. Wire time is left out, and the loss means nothing.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import pairwise
from typing import Any

import peft
import tokenizers
import torch
import torch.distributed as dist
import transformers
from big_jobs import LORA
from datasets import Dataset
from deepspeed.accelerator import get_accelerator
from fake_job import WithoutPeers, answer_with_own_values, join_fake_job, require_steps
from torch.utils._python_dispatch import TorchDispatchMode
from works import MODELS, RANKS, WORKS, Setup, Work

WARM_UP_STEPS, TIMED_STEPS = 2, 7


class WireCounter(TorchDispatchMode):
    """Adds up what this rank would send under ring algorithms."""

    def __init__(self) -> None:
        super().__init__()
        self.sent = self.collectives = 0

    def __torch_dispatch__(self, op: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if str(op).startswith("c10d.") and any(kind in str(op) for kind in ("reduce", "allgather")):
            tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            ranks = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject))).size()
            # An all-reduce sends its tensor twice. The others list one whole tensor and one share of it.
            whole = sum(tensor.nbytes for tensor in tensors) * (2 if "allreduce" in str(op) else ranks / (ranks + 1))
            if tensors[0].is_cuda and ranks > 1:
                self.sent += round(whole * (ranks - 1) / ranks)
                self.collectives += 1
        return op(*args, **(kwargs or {}))


class Meter(transformers.TrainerCallback):
    """Times the steps after the warm-up, and then counts the traffic of one more, since counting slows it."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.peak_bytes = 0
        self.wire = WireCounter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        get_accelerator().synchronize()
        if state.global_step == WARM_UP_STEPS:
            get_accelerator().reset_peak_memory_stats()
        if WARM_UP_STEPS <= state.global_step <= WARM_UP_STEPS + TIMED_STEPS:
            self.ends.append(time.perf_counter())
        if state.global_step == WARM_UP_STEPS + TIMED_STEPS:
            self.peak_bytes = get_accelerator().max_memory_allocated()
            self.wire.__enter__()
        elif state.global_step == state.max_steps:
            self.wire.__exit__(None, None, None)


def make_trainer(work: Work, setup: Setup, folder: str, meter: Meter) -> Any:
    library, is_sft = import_module(setup.library), setup.library == "hf_autotp.trl"
    config = transformers.AutoConfig.for_model(**MODELS[work.model], max_position_embeddings=work.length)
    with torch.device(get_accelerator().device_name()):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    micro_batch, accumulation = work.batches(setup)
    args = (partial(library.SFTConfig, max_length=None) if is_sft else library.TrainingArguments)(
        folder,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=accumulation,
        activation_checkpointing=work.checkpointing,
        max_steps=WARM_UP_STEPS + TIMED_STEPS + 1,
        learning_rate=1e-6,
        bf16=True,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        **setup.arguments(),
    )
    if work.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA))
    ids = torch.randint(config.vocab_size, (work.length,))
    rows = [{"input_ids": ids, "labels": ids}] * 1024
    options = {"model": model, "args": args, "callbacks": [WithoutPeers(), meter]}
    if not is_sft:
        return library.Trainer(train_dataset=rows, **options)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, "<end>"))  # SFT asks it only how to pad
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    return library.SFTTrainer(train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **options)


def measure(work: Work, setup: Setup) -> dict[str, float]:
    join_fake_job(RANKS)
    if setup.zero_stage == 3:
        answer_with_own_values()
    meter = Meter()
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(work, setup, folder, meter)
        trainer.train()
    require_steps(trainer.model_wrapped, trainer.args.max_steps)
    seconds = statistics.median(end - start for start, end in pairwise(meter.ends))
    return {
        "peak_gib": meter.peak_bytes / 2**30,
        "seconds": seconds,
        "tokens_per_second": math.prod(work.batches(setup)) * work.length / setup.tp_size / seconds,
        "sent_gib": meter.wire.sent / 2**30,
        "collectives": meter.wire.collectives,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("setup", type=int, help="its place among the work's setups")
    chosen = parser.parse_args()
    print(json.dumps(measure(WORKS[chosen.work], WORKS[chosen.work].setups[chosen.setup])))
