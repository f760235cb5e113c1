"""Trains a run's model for a few steps, and takes this rank's figures."""

import re
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from importlib import import_module
from itertools import pairwise
from typing import Any

import peft
import post_training
import torch
import transformers
from datasets import Dataset
from deepspeed.accelerator import get_accelerator
from fake_job import require_steps
from picture_rows import with_a_picture_each
from routing import force_routing
from shapes import LORA, NF4, config_of
from transformers.quantizers import AutoHfQuantizer
from wire_counter import WireCounter
from works import Run

WARM_UP_STEPS, TIMED_STEPS = 2, 7
SLOW_TIMED_STEPS = 3  # so many will do, once they have taken `enough_seconds`
KERNELS = {"attention": "flash|sdpa|fmha", "matmul": "gemm|nvjet|cutlass", "wire": "nccl|spin_kernel", "other": ""}


class Meter(transformers.TrainerCallback):
    """Times the steps after the warm-up. If it `inspects`, it then looks at the operations of one more."""

    def __init__(self, inspects: bool, enough_seconds: float = float("inf")) -> None:
        self.inspects, self.enough_seconds = inspects, enough_seconds
        self.ends: list[float] = []
        self.peak_bytes: int | None = None
        self.counter, self.inspecting = WireCounter(get_accelerator().device_name()), ExitStack()
        self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        get_accelerator().synchronize()
        if self.peak_bytes is not None:
            self.inspecting.close()
            control.should_training_stop = True
        elif state.global_step >= WARM_UP_STEPS:
            self.ends.append(time.perf_counter())
            timed, seconds = len(self.ends) - 1, self.ends[-1] - self.ends[0]
            if timed == 0:
                get_accelerator().reset_peak_memory_stats()
            elif timed == TIMED_STEPS or (timed >= SLOW_TIMED_STEPS and seconds > self.enough_seconds):
                self.peak_bytes = get_accelerator().max_memory_allocated()
                if self.inspects:
                    self._inspect()
                else:
                    control.should_training_stop = True

    def _inspect(self) -> None:
        if torch.cuda.is_available():
            self.inspecting.enter_context(self.profile)
        self.inspecting.enter_context(self.counter)

    def kernel_seconds(self) -> dict[str, float]:
        seconds = dict.fromkeys(KERNELS, 0.0)
        # `events()` would take longer than the run.
        for event in self.profile.profiler.kineto_results.events() if torch.cuda.is_available() else ():
            if event.device_type() == torch.autograd.DeviceType.CUDA:
                kind = next(kind for kind, pattern in KERNELS.items() if re.search(pattern, event.name()))
                seconds[kind] += event.duration_ns() / 1e9
        return seconds


def use_torchao(model: Any, scaling: str) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    convert_to_float8_training(model.model.layers, config=Float8LinearConfig.from_recipe_name(scaling))


def quantize(model: Any) -> None:
    """Makes of a model on the GPU what `from_pretrained` would make of its files with a 4-bit config."""
    weights = dict(model.named_parameters())
    model.hf_quantizer = AutoHfQuantizer.from_config(transformers.BitsAndBytesConfig(**NF4), pre_quantized=False)
    model.hf_quantizer.preprocess_model(model, device_map=None)
    for name in [name for name, weight in model.named_parameters() if weight.is_meta]:
        weight = weights.pop(name)
        if name.endswith(".weight"):
            weight = model.hf_quantizer.get_quantize_ops().convert({name: weight.data}, model=model)[name]
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, weight)
    model.hf_quantizer.postprocess_model(model)


def arguments_class(run: Run, library: Any) -> Any:
    if run.method:
        return partial(getattr(library, f"{run.method}Config"), **post_training.settings_of(run))
    return partial(library.SFTConfig, max_length=None) if hasattr(library, "SFTConfig") else library.TrainingArguments


def model_kind(config: Any) -> Any:
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def make_trainer(run: Run, folder: str, callbacks: Sequence[object]) -> Any:
    library = import_module(run.setup.library)
    config = config_of(run.model, max_position_embeddings=run.length, use_cache=run.generated > 0)
    torch.manual_seed(0)  # all ranks need the same weights and rows
    kind = model_kind(config)
    with torch.device(get_accelerator().device_name()):
        model = kind.from_config(config, dtype=torch.bfloat16)
        frozen = run.method and kind.from_config(deepcopy(config), dtype=torch.bfloat16)
    args = arguments_class(run, library)(
        folder,
        per_device_train_batch_size=run.micro_batch,
        gradient_accumulation_steps=run.accumulation,
        activation_checkpointing=run.checkpointing,
        max_steps=WARM_UP_STEPS + TIMED_STEPS + 1,
        learning_rate=1e-6,
        optim=run.optimizer,
        bf16=True,
        use_cpu=get_accelerator().device_name() == "cpu",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        **run.setup.arguments(),
    )
    if run.setup.liger and "moe" in config.model_type:
        args.liger_kernel_config = {"swiglu": False}  # with Liger's kernel for experts, a run takes minutes
    if run.setup.fp8 and not run.setup.is_ours:
        use_torchao(model, run.setup.fp8)
        args.liger_kernel_config = dict.fromkeys(["rms_norm", "rope", "swiglu"], False)  # so that casts fuse with them
    if run.four_bit:
        quantize(model)
    if run.setup.compiles_layers:
        for layer in model.model.layers:
            layer.compile()
    if run.lora_dropout is not None:
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA | {"lora_dropout": run.lora_dropout}))
    ids = torch.randint(config.get_text_config().vocab_size, (run.length,))
    rows = [{"input_ids": ids, "labels": ids}] * 1024
    options = {"model": model, "args": args, "callbacks": list(callbacks)}
    if run.patches:
        options["data_collator"] = partial(with_a_picture_each, config, run.patches)
    if run.method:
        return post_training.make_trainer(run, library, frozen, **options)
    if hasattr(library, "SFTTrainer"):
        tokenizer = post_training.make_tokenizer()  # which it asks only how to pad
        return library.SFTTrainer(train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **options)
    return library.Trainer(train_dataset=rows, **options)


def time_run(run: Run, meter: Meter, *callbacks: object) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(run, folder, [meter, *callbacks])
        if run.first_ranks_share is not None:
            force_routing(trainer.model, run.first_ranks_share)
        trainer.train()
    if not run.setup.fsdp:  # which never skips a step in bf16
        require_steps(trainer.model_wrapped, trainer.state.global_step)
    assert meter.peak_bytes is not None
    seconds = statistics.median(end - start for start, end in pairwise(meter.ends))
    return {
        "peak_gib": meter.peak_bytes / 2**30,
        "seconds": seconds,
        "tokens_per_second": run.tokens / run.ranks / seconds,
        **(meter.kernel_seconds() if meter.inspects else {}),
    }
