"""Refuses a run that would misread a whole checkpoint. `restoring.py` checks the weights themselves."""

from collections.abc import Mapping
from typing import Any

from hf_autotp.checkpoint.integrity import Checkpoint
from hf_autotp.checkpoint.shards import open_shards, shard_folder

_ADAMS = {"Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"}  # which keep the same states
_ANYWAY = "To go on all the same, from the start of an epoch, set ignore_data_skip=True"


def check_has_optimizer(checkpoint: Checkpoint) -> None:
    if shard_folder(checkpoint.folder) is None or not open_shards(checkpoint.folder).has_optimizer:
        raise ValueError(
            "it holds no ZeRO optimizer state, as after save_only_model or a run without ZeRO. To start from its "
            "weights, run `hf-autotp export` on it and load the result with from_pretrained"
        )


def check_same_optimizer(checkpoint: Checkpoint, name: str, defaults: Mapping[str, Any]) -> None:
    """A stock checkpoint does not name its optimizer, so that is told by its settings."""
    if checkpoint.manifest is not None:
        saved = checkpoint.manifest.layout.optimizer
        fits = saved == name or {saved, name} <= _ADAMS
    else:
        numbers = {key for key, value in defaults.items() if type(value) in (int, float, tuple, list)}
        lacking = numbers - open_shards(checkpoint.folder).optimizer_settings
        saved, fits = f"one without {' or '.join(sorted(lacking))}", not lacking
    if not fits:
        raise ValueError(
            f"its optimizer was {saved}, but this run's is {name}. Use the same optim, or start from the checkpoint's "
            "weights with from_pretrained"
        )


def check_same_steps(checkpoint: Checkpoint, global_batch: int, steps_per_epoch: int | None, dp_size: int) -> None:
    """The place in the data is counted in steps, so each step must stand for the same rows as before."""
    if (manifest := checkpoint.manifest) is not None:
        old_batch, old_steps = manifest.progress.global_batch, manifest.progress.steps_per_epoch
    else:
        old_batch, old_steps = open_shards(checkpoint.folder).global_batch, steps_per_epoch
    if old_batch != global_batch:
        raise ValueError(
            f"its global batch was {old_batch} and this run's is {global_batch}, so its steps would stand for other "
            f"rows. Choose per_device_train_batch_size x gradient_accumulation_steps x {dp_size} replicas = "
            f"{old_batch}. {_ANYWAY}"
        )
    if old_steps != steps_per_epoch:
        raise ValueError(
            f"an epoch had {old_steps or 'no set number of'} steps and now has {steps_per_epoch or 'no set number'}, "
            "so its place in the data is lost. Use the same train_dataset, and with dataloader_drop_last the same "
            f"micro-batch. {_ANYWAY}"
        )
