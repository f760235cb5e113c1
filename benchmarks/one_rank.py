"""Runs rank 0 of a job alone on one GPU, over collectives that move no data.

Memory and compute time are that rank's real ones. Wire time is left out, and the loss means nothing.
"""

import re
import statistics
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from itertools import pairwise
from typing import Any

import peft
import tokenizers
import torch
import transformers
from datasets import Dataset
from deepspeed.accelerator import get_accelerator
from fake_job import WithoutPeers, answer_with_own_values, join_fake_job, require_steps
from shapes import LORA, MODELS
from wire_counter import WireCounter
from works import RANKS, Run

WARM_UP_STEPS, TIMED_STEPS = 2, 7
SLOW_TIMED_STEPS, SLOW_SECONDS = 3, 6  # so many will do, once they have taken this long
KERNELS = {"attention": "flash|sdpa|fmha", "matmul": "gemm|nvjet|cutlass", "other": ""}


class Meter(transformers.TrainerCallback):
    """Times the steps after the warm-up, and then counts the traffic and kernels of one more, since that slows it."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.peak_bytes = 0
        self.wire, self.counting = WireCounter(), ExitStack()
        self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        get_accelerator().synchronize()
        if self.peak_bytes:
            self.counting.close()
            control.should_training_stop = True
        elif state.global_step >= WARM_UP_STEPS:
            self.ends.append(time.perf_counter())
            timed, seconds = len(self.ends) - 1, self.ends[-1] - self.ends[0]
            if timed == 0:
                get_accelerator().reset_peak_memory_stats()
            elif timed == TIMED_STEPS or (timed >= SLOW_TIMED_STEPS and seconds > SLOW_SECONDS):
                self.peak_bytes = get_accelerator().max_memory_allocated()
                self.counting.enter_context(self.profile)
                self.counting.enter_context(self.wire)

    def kernel_seconds(self) -> dict[str, float]:
        seconds = dict.fromkeys(KERNELS, 0.0)
        for event in self.profile.profiler.kineto_results.events():  # `events()` would take longer than the run
            if event.device_type() == torch.autograd.DeviceType.CUDA:
                kind = next(kind for kind, pattern in KERNELS.items() if re.search(pattern, event.name()))
                seconds[kind] += event.duration_ns() / 1e9
        return seconds


def make_trainer(run: Run, folder: str, meter: Meter) -> Any:
    library, is_sft = import_module(run.setup.library), run.setup.library == "hf_autotp.trl"
    config = transformers.AutoConfig.for_model(**MODELS[run.model], max_position_embeddings=run.length)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    with torch.device(get_accelerator().device_name()):
        model = kind.from_config(config, dtype=torch.bfloat16)
    args = (partial(library.SFTConfig, max_length=None) if is_sft else library.TrainingArguments)(
        folder,
        per_device_train_batch_size=run.micro_batch,
        gradient_accumulation_steps=run.accumulation,
        activation_checkpointing=run.checkpointing,
        max_steps=WARM_UP_STEPS + TIMED_STEPS + 1,
        learning_rate=1e-6,
        bf16=True,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        **run.setup.arguments(),
    )
    if run.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA))
    ids = torch.randint(config.vocab_size, (run.length,))
    rows = [{"input_ids": ids, "labels": ids}] * 1024
    options = {"model": model, "args": args, "callbacks": [WithoutPeers(), meter]}
    if not is_sft:
        return library.Trainer(train_dataset=rows, **options)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, "<end>"))  # SFT asks it only how to pad
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    return library.SFTTrainer(train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **options)


def measure(run: Run) -> dict[str, float]:
    join_fake_job(RANKS)
    if run.setup.zero_stage == 3:
        answer_with_own_values()
    meter = Meter()
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(run, folder, meter)
        trainer.train()
    require_steps(trainer.model_wrapped, trainer.state.global_step)
    seconds = statistics.median(end - start for start, end in pairwise(meter.ends))
    return {
        "peak_gib": meter.peak_bytes / 2**30,
        "seconds": seconds,
        "tokens_per_second": run.micro_batch * run.accumulation * run.length / run.setup.tp_size / seconds,
        "sent_gib": meter.wire.sent / 2**30,
        "collectives": meter.wire.collectives,
        **meter.kernel_seconds(),
    }
