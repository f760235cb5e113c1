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
from hf_autotp.checkpoint.zero_state import ZeroState
from hf_autotp.compressed import Compressed
from hf_autotp.engine.groups import origins_of
from hf_autotp.engine.zero3 import held_values
from hf_autotp.four_bit.record import quantization_of
from hf_autotp.sharding.peft import adapter_configs, without_adapters
from hf_autotp.sharding.quantization import is_params4bit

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
_RATE, _RESTORED = "the learning rate", ("eps", "weight_decay")
_SAMPLED_VALUES = 4


def settings_of(engine: DeepSpeedEngine) -> dict[str, Any]:
    """Returns what a checkpoint's other files would not tell of a run. Only the first rank's result counts."""
    rate = engine.optimizer.optimizer.defaults.get("lr")
    settings = {_RATE: None if rate is None else float(rate)} | _digest_of_base(engine.module)
    if adapter_configs(engine.module):
        settings["the quantization of the adapter's base"] = str(quantization_of(engine.module) or "none")
    return settings


def changed_settings(checkpoint: Checkpoint, engine: DeepSpeedEngine, settings: Mapping[str, Any]) -> Iterator[str]:
    """Describes each difference between a checkpoint's run and this one, which must not have loaded it yet."""
    if checkpoint.manifest is not None:
        yield from _differences(checkpoint.manifest.settings, settings)
    model = engine.module
    if isinstance(config := getattr(without_adapters(model), "config", None), PreTrainedConfig):
        yield from _differences(_read(checkpoint.folder, "config.json"), config.to_dict())
    if adapter := getattr(model, "peft_config", {}).get("default"):
        yield from _differences(_read(checkpoint.folder, "adapter_config.json"), adapter.to_dict())
    saved, live = open_shards(checkpoint.folder).optimizer_groups, ZeroState(engine.optimizer.state_dict()).groups
    by_origin = {origin: group for origin, group in zip(origins_of(saved), saved, strict=True) if group["params"]}
    for origin, group in zip(origins_of(live), live, strict=True):
        old = _hyperparameters(by_origin.get(origin, {}))
        yield from _differences(old, _hyperparameters(group))


def _digest_of_base(model: nn.Module) -> dict[str, str]:
    """Identifies the weights under an adapter by each matrix's first values, which the first rank has on any layout."""
    if not adapter_configs(model):
        return {}
    floats = (each for each in model.parameters() if each.is_floating_point() and not isinstance(each, Compressed))
    matrices = (each for each in floats if len(shape_of(each)) > 1 and not is_params4bit(each))
    if not (frozen := [each for each in matrices if not each.requires_grad]):
        return {}
    values = torch.cat([held_values(each).flatten()[:_SAMPLED_VALUES].float().cpu() for each in frozen])
    # A digest from another precision goes by another name, and so is not compared.
    return {f"the digest of the adapter's base in {frozen[0].dtype}": xxhash.xxh32_hexdigest(values.numpy().tobytes())}


def _hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    own = {key: group[key] for key in _RESTORED if key in group}
    # Without a scheduler's mark, `lr` may be any point of the schedule.
    return own | ({_RATE: float(group["initial_lr"])} if "initial_lr" in group else {})


def _read(folder: Path, name: str) -> dict[str, Any]:
    return json.loads((folder / name).read_bytes()) if name in files_of(folder) else {}


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key, before in old.items():
        now = new.get(key)
        if key.startswith(_WITHOUT_EFFECT) or before is None or now is None:
            continue
        if isinstance(before, Mapping) and isinstance(now, Mapping):
            yield from _differences(before, now)
        elif isinstance(before, int | float | str) and before != now:
            winner = "The checkpoint's" if key in (_RATE, *_RESTORED) else "This run's"  # as in one process
            yield f"{key} was {before!r}, and is {now!r}. {winner} value applies."
