"""Reads DeepSpeed's own settings for which layers are sharded: `preset_model` and `partition_config`."""

import re
from dataclasses import fields
from typing import Any

from deepspeed.module_inject.autotp_config import AutoTPConfig, AutoTPPresets, TPLayerSpec
from deepspeed.runtime.tensor_parallel.config import TPTrainingConfig
from pydantic import TypeAdapter

from hf_autotp.config.normalise import Config
from hf_autotp.errors import RefusalError


def users_tp_specs(config: Config) -> AutoTPConfig | None:
    """Returns the specs that the config asks for, or None if it has neither setting."""
    section = config["tensor_parallel"]
    preset, custom = section.get("preset_model"), section.get("partition_config")
    if preset and AutoTPPresets.get_preset(preset) is None:
        raise RefusalError(f"tensor_parallel.preset_model is {preset!r}, which DeepSpeed does not know. Delete it.")
    try:
        if custom:
            custom = _checked(custom, AutoTPConfig)
            custom["layer_specs"] = [_checked(spec, TPLayerSpec) for spec in custom.get("layer_specs", [])]
        tp_specs = TPTrainingConfig(preset_model=preset, partition_config=custom).get_partition_config_object()
        if tp_specs and not tp_specs.layer_specs:
            raise ValueError("it has no layer_specs")
        for spec in tp_specs.layer_specs if tp_specs else ():
            if not isinstance(spec.patterns, list) or not [re.compile(pattern) for pattern in spec.patterns]:
                raise ValueError("a spec has no list of patterns")
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise RefusalError(
            f"tensor_parallel.partition_config cannot be read: {error}. Each of its layer_specs needs a list of "
            'regular expressions in "patterns", and a "partition_type" of "column", "row" or "skip".'
        ) from None
    return tp_specs


def _checked(settings: dict[str, Any], kind: Any) -> dict[str, Any]:
    """Checks a spec, since DeepSpeed would pass over a misspelt key, and take "false" for true."""
    types = {field.name: field.type for field in fields(kind)}
    if unknown := settings.keys() - types.keys():
        raise ValueError(f"{min(unknown)} is none of the keys {', '.join(types)}")
    switches = (key for key in settings if types[key] is bool)
    return settings | {key: TypeAdapter(bool).validate_python(settings[key]) for key in switches}
