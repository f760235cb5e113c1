"""The last changes to a config, which need to know the batch and the model. Trainers and loops make the same ones."""

import warnings
from collections.abc import Collection

import torch

from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import lookup, tp_size_of

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def settle_engine_choices(config: Config) -> None:
    # accelerate would swap any optimizer for CPU Adam under offload, SGD too.
    config["zero_force_ds_cpu_optimizer"] = False
    config["zero_allow_untested_optimizer"] = True  # we test it ourselves
    # These choose among DeepSpeed's ways to write and read shards, and our checkpoints have one format.
    config.pop("checkpoint", None)
    config["zero_optimization"].pop("elastic_checkpoint", None)


def settle_global_batch(
    config: Config, micro_batch: int, accumulation: int, dp_size: int, micro_batch_name: str
) -> None:
    """DeepSpeed wants train_batch_size times the TP size, so the true value is checked here and not passed on."""
    given, config["train_batch_size"] = config["train_batch_size"], "auto"
    true_size = micro_batch * accumulation * dp_size
    if given in ("auto", true_size):
        return
    explanation = (
        f"train_batch_size is {given} in the DeepSpeed config, but a step has {true_size} rows: "
        f"{micro_batch_name} {micro_batch} x gradient_accumulation_steps {accumulation} x {dp_size} "
        'data-parallel replicas. Set it to "auto", and choose the batch with those two settings.'
    )
    if given != true_size * tp_size_of(config):  # the only number that stock DeepSpeed accepts, so configs have it
        raise ValueError(explanation)
    warnings.warn(explanation, stacklevel=2)


def settle_precision(config: Config, flags: Collection[str], model_dtype: torch.dtype | None) -> str | None:
    """What the `flags` or the config ask for; else a 16-bit model keeps its type, as it would in one process."""
    enabled = {name: lookup(config, f"{name}.enabled") for name in HALF_TYPES}
    asked = [name for name in HALF_TYPES if enabled[name] or name in flags]
    if len(asked) > 1:
        raise ValueError("Both bf16 and fp16 are set, between the arguments and the DeepSpeed config. Keep one.")
    if asked and enabled[name := asked[0]] is False:
        raise ValueError(f'{name} is set, but {name}.enabled is false in the DeepSpeed config. Make that "auto".')
    kept = (name for name, dtype in HALF_TYPES.items() if dtype == model_dtype and enabled[name] is None)
    precision = next(iter(asked or kept), None)
    for name in HALF_TYPES:
        config.setdefault(name, {})["enabled"] = name == precision
    return precision
