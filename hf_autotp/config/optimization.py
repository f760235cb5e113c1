"""Checks the `optimizer` and `scheduler` sections, which DeepSpeed reads only after the model has loaded."""

from collections.abc import Sequence
from difflib import get_close_matches
from inspect import Parameter, isclass, signature
from math import isfinite

import torch
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS

from hf_autotp.config.normalise import Config
from hf_autotp.errors import RefusalError

_NUMERIC_SETTINGS = "lr", "betas", "eps", "weight_decay", "momentum"
_TORCH_OPTIMIZERS = [name for name, kind in vars(torch.optim).items() if isclass(kind) and name != "Optimizer"]


def check_optimization(config: Config) -> None:
    for section, example in (("optimizer", "AdamW"), ("scheduler", "WarmupLR")):
        if section in config and not config[section].get("type"):  # DeepSpeed would go on without it
            raise RefusalError(
                f'{section}.type is missing from the DeepSpeed config. Give one, such as "{example}", or delete the '
                "section."
            )
    if optimizer := config.get("optimizer"):
        _check_optimizer(optimizer["type"], optimizer.get("params", {}))
    if scheduler := config.get("scheduler"):
        _check_scheduler(scheduler["type"], scheduler.get("params", {}))


def _check_optimizer(name: str, settings: Config) -> None:
    if name.lower() not in DEEPSPEED_OPTIMIZERS and name not in _TORCH_OPTIMIZERS:
        way_out = _did_you_mean(name, [*DEEPSPEED_OPTIMIZERS, *_TORCH_OPTIMIZERS]) or 'Use one such as "AdamW".'
        raise RefusalError(f"optimizer.type {name!r:.60} is an optimizer of neither DeepSpeed nor torch. {way_out}")
    for key in _NUMERIC_SETTINGS:
        value = settings.get(key, "auto")
        numbers = value if isinstance(value, list) else [value]
        if value != "auto" and not all(isinstance(each, int | float) and isfinite(each) for each in numbers):
            raise RefusalError(f"optimizer.params.{key} is {value!r:.60} in the DeepSpeed config. Use numbers.")


def _check_scheduler(name: str, settings: Config) -> None:
    # DeepSpeed looks among torch's schedulers too, but those refuse ZeRO's optimizer.
    if name not in (known := lr_schedules.VALID_LR_SCHEDULES):
        raise RefusalError(
            f"scheduler.type {name!r:.60} in the DeepSpeed config is none of {', '.join(known)}. For another schedule, "
            "delete the section, and set lr_scheduler_type or pass a scheduler of your own."
        )
    _, *parameters = signature(getattr(lr_schedules, name)).parameters.values()  # the first is the optimizer
    keys = [parameter.name for parameter in parameters]
    for key in settings:
        if key not in keys:
            way_out = _did_you_mean(key, keys) or f"It takes {', '.join(keys)}."
            raise RefusalError(f"scheduler.params.{key} in the DeepSpeed config is not a setting of {name}. {way_out}")
    for parameter in parameters:
        if parameter.default is Parameter.empty and parameter.name not in settings:
            raise RefusalError(
                f"scheduler.params.{parameter.name} is missing from the DeepSpeed config. {name} needs it."
            )


def _did_you_mean(word: str, known: Sequence[str]) -> str | None:
    spellings = {each.lower(): each for each in known}
    close = get_close_matches(word.lower(), spellings, n=1)
    return f"Did you mean {spellings[close[0]]}?" if close else None
