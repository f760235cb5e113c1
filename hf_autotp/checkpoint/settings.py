"""Finds the settings that a resumed run has changed, though its checkpoint still loads."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from deepspeed import DeepSpeedEngine
from torch import nn
from transformers import PreTrainedConfig

from hf_autotp._upstream import shape_of
from hf_autotp.checkpoint.integrity import Checkpoint
from hf_autotp.checkpoint.manifest import files_of
from hf_autotp.checkpoint.shards import open_shards
from hf_autotp.engine.groups import origins_of
from hf_autotp.engine.zero3 import held_values
from hf_autotp.sharding.peft import adapter_configs, without_adapters

_WITHOUT_EFFECT = (
    "_",
    "architectures",
    "auto_map",
    "dtype",
    "inference_mode",
    "peft_version",
    "transformers_",
    "use_cache",
)
_SAMPLED_VALUES = 4


def settings_of(model: nn.Module) -> dict[str, Any]:
    """Returns what the checkpoint's own files would not tell of a model. Only the first rank's result counts."""
    if not adapter_configs(model):
        return {}
    # The first values of each matrix are the first rank's on any layout.
    frozen = [each for each in model.parameters() if not each.requires_grad and len(shape_of(each)) > 1]
    corners = [held_values(each).flatten()[:_SAMPLED_VALUES].cpu() for each in frozen if each.is_floating_point()]
    if not corners:
        return {}
    values = torch.cat([corner.float() for corner in corners])
    # A digest from another precision goes by another name, and so is not compared.
    return {f"the digest of the adapter's base in {corners[0].dtype}": xxhash.xxh32_hexdigest(values.numpy().tobytes())}


def changed_settings(checkpoint: Checkpoint, engine: DeepSpeedEngine, settings: Mapping[str, Any]) -> Iterator[str]:
    """Describes each difference between a checkpoint's run and this one, which must not have loaded it yet."""
    if checkpoint.manifest is not None:
        yield from _differences(checkpoint.manifest.settings, settings, "This run's value applies")
    model = engine.module
    if isinstance(config := getattr(without_adapters(model), "config", None), PreTrainedConfig):
        yield from _differences(_read(checkpoint.folder, "config.json"), config.to_dict(), "This run's value applies")
    if adapter := getattr(model, "peft_config", {}).get("default"):
        yield from _differences(
            _read(checkpoint.folder, "adapter_config.json"), adapter.to_dict(), "This run's value applies"
        )
    saved, live = open_shards(checkpoint.folder).optimizer_groups, engine.optimizer.param_groups
    by_origin = dict(zip(origins_of(saved), saved, strict=True))
    for origin, group in zip(origins_of(live), live, strict=True):
        old = _hyperparameters(by_origin.get(origin, {}))
        yield from _differences(old, _hyperparameters(group), "The checkpoint's value applies, as in one process")


def _hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    own = {key: group[key] for key in ("weight_decay", "eps") if key in group}
    # Without a scheduler's mark, `lr` may be any point of the schedule.
    return own | ({"the learning rate": float(group["initial_lr"])} if "initial_lr" in group else {})


def _read(folder: Path, name: str) -> dict[str, Any]:
    return json.loads((folder / name).read_bytes()) if name in files_of(folder) else {}


def _differences(old: Mapping[str, Any], new: Mapping[str, Any], outcome: str) -> Iterator[str]:
    for key, before in old.items():
        now = new.get(key)
        if key.startswith(_WITHOUT_EFFECT) or before is None or now is None:
            continue
        if isinstance(before, Mapping) and isinstance(now, Mapping):
            yield from _differences(before, now, outcome)
        elif isinstance(before, int | float | str) and before != now:
            yield f"{key} was {before!r}, and is {now!r}. {outcome}."
