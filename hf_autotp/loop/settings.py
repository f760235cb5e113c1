"""Fills in the "auto" values of a config that has no Trainer to do it."""

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import lookup
from hf_autotp.errors import RefusalError
from hf_autotp.run.job import ACCUMULATION, MICRO_BATCH, Job


def complete_without_arguments(
    job: Job, loaders_batch: int | None, model_dtype: torch.dtype | None, keeps_global_batch: bool
) -> Job:
    """Completes a job from its config alone. Any two of the three batch sizes give the third, as in DeepSpeed."""
    if keeps_global_batch:
        job = job.keeping_global_batch()
    total, micro_batch, accumulation = (
        None if job.config[key] == "auto" else job.config[key]
        for key in ("train_batch_size", MICRO_BATCH, ACCUMULATION)
    )
    replicas_rows = (total or 0) // job.mesh.dp.size
    default_accumulation = job.mesh.tp.size if keeps_global_batch else 1
    micro_batch = micro_batch or loaders_batch or max(1, replicas_rows // (accumulation or default_accumulation))
    accumulation = accumulation or replicas_rows // micro_batch or default_accumulation
    job = job.completed(micro_batch, accumulation, precision_flags=(), model_dtype=model_dtype)
    del job.config["train_batch_size"]
    if job.config["gradient_clipping"] == "auto":
        del job.config["gradient_clipping"]
    return job


def fill_from_model(config: Config, model: nn.Module) -> None:
    """Fills the "auto" values that transformers takes from the model. Any other needs a Trainer, and is refused."""
    if isinstance(model, PreTrainedModel) and (width := getattr(model.config.get_text_config(), "hidden_size", None)):
        sizes = {
            "reduce_bucket_size": width**2,
            "stage3_prefetch_bucket_size": int(0.9 * width**2),
            "stage3_param_persistence_threshold": 10 * width,
        }
        zero = config["zero_optimization"]
        zero.update({key: size for key, size in sizes.items() if zero.get(key) == "auto"})
    for section in ("optimizer", "scheduler"):
        for key, value in (lookup(config, f"{section}.params") or {}).items():
            if value == "auto":
                raise RefusalError(
                    f'{section}.params.{key} is "auto" in the DeepSpeed config, and a hand-written loop has nothing to '
                    "take it from. Write its value there."
                )
