"""Runs rank 0 of a big job alone on a GPU, from its first weight to its last step, and gives its memory."""

import os
import subprocess
import tempfile
from importlib import import_module
from typing import Any, ClassVar

import peft
import torch
import transformers
from big_jobs import LENGTH, OFFLOAD, Job
from fake_job import WithoutPeers, answer_with_own_values, join_fake_job, require_steps
from shapes import LORA, NF4, config_of

from hf_autotp.sharding.model_configs import language_model_class
from hf_autotp.sharding.quantization import unpacked_shape

STEPS = 4  # ZeRO-3 starts to prefetch in the third

# What transformers' documentation gives for ZeRO-3, and so what the stock stack's users run.
STOCK_ZERO = {
    "overlap_comm": True,
    **dict.fromkeys(
        ["reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"], "auto"
    ),
}
STOCK_CONFIG = {
    **dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"], "auto"),
    "bf16": {"enabled": "auto"},
    "zero_force_ds_cpu_optimizer": False,
}


class FlanT5(transformers.T5ForConditionalGeneration):
    """Its files hold a head of its own, where T5's config always ties it to the embedding."""

    _tied_weights_keys: ClassVar = {f"{stack}.embed_tokens.weight": "shared.weight" for stack in ("encoder", "decoder")}


def model_class_of(config: Any) -> Any:
    return FlanT5 if config.is_encoder_decoder else language_model_class(config)


def make_arguments(job: Job, library: Any, folder: str) -> Any:
    zero: dict[str, Any] = {"stage": 3 if job.tp_size == 1 else 1}
    if job.training == OFFLOAD:
        zero["offload_optimizer"] = {"device": "cpu"}
    config = {"zero_optimization": zero, "tensor_parallel": {"autotp_size": job.tp_size}}
    if library is transformers:
        config = {**STOCK_CONFIG, "zero_optimization": zero | STOCK_ZERO}
    return library.TrainingArguments(
        folder,
        deepspeed=config,
        per_device_train_batch_size=1,
        max_steps=STEPS,
        learning_rate=1e-6,
        bf16=True,
        activation_checkpointing=True,
        save_strategy="no",
        disable_tqdm=True,
    )


def context_bytes() -> int:
    """What the driver counts for this process, beyond PyTorch's pool."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    mebibytes = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    return int(mebibytes[str(os.getpid())]) * 2**20 - torch.cuda.memory_reserved()


def measure(job: Job, library_name: str) -> dict[str, float]:
    join_fake_job(job.gpus)
    answer_with_own_values()
    library, config = import_module(library_name), config_of(job.model)
    model_class = model_class_of(config)
    with tempfile.TemporaryDirectory() as folder:
        args = make_arguments(job, library, folder)
        if library is transformers:  # under zero.Init, since the arguments came first
            model = model_class._from_config(config, dtype=torch.bfloat16)
        else:
            options = {"quantization_config": transformers.BitsAndBytesConfig(**NF4)} if job.training == "QLoRA" else {}
            model = library.load_model(config, args, model_class=model_class, dtype=torch.bfloat16, **options)
        parameters = sum(unpacked_shape(parameter).numel() for parameter in model.parameters())
        if job.training.endswith("LoRA"):
            model = peft.get_peft_model(model, peft.LoraConfig(**LORA))
        ids = torch.randint(config.vocab_size, (LENGTH,))
        rows = [{"input_ids": ids, "labels": ids}] * 1024
        trainer = library.Trainer(model=model, args=args, train_dataset=rows, callbacks=[WithoutPeers()])
        trainer.train()
    require_steps(trainer.model_wrapped, STEPS)
    return {
        "parameters": parameters,
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "context": context_bytes(),
        "retries": torch.cuda.memory_stats()["num_alloc_retries"],
    }
