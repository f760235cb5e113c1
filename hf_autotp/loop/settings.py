"""Fills in the "auto" values of a config that has no Trainer to do it."""

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_autotp.config.completion import settle_engine_choices, settle_global_batch, settle_precision
from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import lookup
from hf_autotp.mesh import Mesh

_MICRO_BATCH, _ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


def fill_without_arguments(config: Config, loaders_batch: int | None, dtype: torch.dtype | None, mesh: Mesh) -> None:
    """Of the global batch, the micro-batch and the accumulation, any two give the third, as in DeepSpeed."""
    total, micro_batch, accumulation = (
        None if config[key] == "auto" else config[key] for key in ("train_batch_size", _MICRO_BATCH, _ACCUMULATION)
    )
    replicas_rows = (total or 0) // mesh.dp.size
    micro_batch = micro_batch or loaders_batch or max(1, replicas_rows // (accumulation or 1))
    accumulation = accumulation or max(1, replicas_rows // micro_batch)
    settle_global_batch(config, micro_batch, accumulation, mesh.dp.size, micro_batch_name=_MICRO_BATCH)
    config.update({_MICRO_BATCH: micro_batch, _ACCUMULATION: accumulation})
    del config["train_batch_size"]
    if config["gradient_clipping"] == "auto":
        del config["gradient_clipping"]
    settle_precision(config, flags=(), model_dtype=dtype)
    settle_engine_choices(config)


def fill_from_model(config: Config, model: nn.Module) -> None:
    """With transformers' values. What is left could only come from a Trainer, and is refused."""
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
                raise ValueError(
                    f'{section}.params.{key} is "auto" in the DeepSpeed config, and a hand-written loop has nothing to '
                    "take it from. Write its value there."
                )
