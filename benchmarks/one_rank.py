"""Runs rank 0 of a job alone on one GPU, over collectives that take a modelled time and move no data.

Memory and compute time are that rank's real ones, and the loss means nothing.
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
from fake_job import WithoutPeers, join_fake_job, require_steps
from shapes import LORA, MODELS
from wire import NVLINK, PCIE, Traffic, Wire
from wire_counter import WireCounter
from works import RANKS, Run

WARM_UP_STEPS, TIMED_STEPS = 2, 7
SLOW_TIMED_STEPS, SLOW_SECONDS = 3, 5  # so many will do, once they have taken this long
KERNELS = {"attention": "flash|sdpa|fmha", "matmul": "gemm|nvjet|cutlass", "waiting": "spin_kernel", "other": ""}
CONTROL_BYTES = 2**20  # of a step, for the batches and barriers, which go between the hosts
LINKS = {link.name: link for link in (NVLINK, PCIE)}

WIRE = Wire(get_accelerator().device_name())
WIRE.install()  # before hf_autotp is imported, which keeps references to two collectives


class Meter(transformers.TrainerCallback):
    """Times the steps after the warm-up. If it `inspects`, it then looks at the operations of one more."""

    def __init__(self, inspects: bool) -> None:
        self.inspects = inspects
        self.ends: list[float] = []
        self.peak_bytes, self.traffic = 0, Traffic()
        self.unmodelled, self.inspecting = WireCounter(WIRE.device_type), ExitStack()  # it sees what the wire does not
        self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        get_accelerator().synchronize()
        if self.peak_bytes:
            self.inspecting.close()
            control.should_training_stop = True
        elif state.global_step >= WARM_UP_STEPS:
            self.ends.append(time.perf_counter())
            timed, seconds = len(self.ends) - 1, self.ends[-1] - self.ends[0]
            if timed == 0:
                get_accelerator().reset_peak_memory_stats()
            elif timed == TIMED_STEPS or (timed >= SLOW_TIMED_STEPS and seconds > SLOW_SECONDS):
                self.peak_bytes, self.traffic = get_accelerator().max_memory_allocated(), WIRE.traffic
                if self.inspects:
                    self.inspecting.enter_context(self.profile)
                    self.inspecting.enter_context(self.unmodelled)
                else:
                    control.should_training_stop = True
        WIRE.traffic = Traffic()

    def kernel_seconds(self) -> dict[str, float]:
        seconds = dict.fromkeys(KERNELS, 0.0)
        for event in self.profile.profiler.kineto_results.events():  # `events()` would take longer than the run
            if event.device_type() == torch.autograd.DeviceType.CUDA:
                kind = next(kind for kind, pattern in KERNELS.items() if re.search(pattern, event.name()))
                seconds[kind] += event.duration_ns() / 1e9
        return seconds


def make_trainer(run: Run, folder: str, meter: Meter) -> Any:
    library, is_sft = import_module(run.setup.library), run.setup.library == "hf_autotp.trl"
    config = transformers.AutoConfig.for_model(**MODELS[run.model], max_position_embeddings=run.length, use_cache=False)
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
    if run.setup.liger and "moe" in config.model_type:
        args.liger_kernel_config = {"swiglu": False}  # with Liger's kernel for experts, a run takes minutes
    if run.setup.compiles_layers:
        for layer in model.model.layers:
            layer.compile()
    if run.lora_dropout is not None:
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA | {"lora_dropout": run.lora_dropout}))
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
    WIRE.link = LINKS.get(run.link)
    WIRE.fills_in_place_gathers = run.setup.fsdp or run.setup.zero_stage == 3
    meter = Meter(inspects=run.setup.is_ours)
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(run, folder, meter)
        trainer.train()
    if not run.setup.fsdp:  # which never skips a step in bf16
        require_steps(trainer.model_wrapped, trainer.state.global_step)
    if meter.unmodelled.sent > CONTROL_BYTES:
        raise RuntimeError("A step has collectives that wire.py does not model, so they would look free.")
    seconds = statistics.median(end - start for start, end in pairwise(meter.ends))
    return {
        "peak_gib": meter.peak_bytes / 2**30,
        "seconds": seconds,
        "tokens_per_second": run.rows * run.length / RANKS / seconds,
        "wire": meter.traffic.seconds,
        "sent_gib": meter.traffic.sent / 2**30,
        "collectives": meter.traffic.collectives,
        **(meter.kernel_seconds() if meter.inspects else {}),
    }
