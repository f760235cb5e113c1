"""Refuses the optimizers that would make other updates on ZeRO's flat slices than on full weights."""

import re
from copy import deepcopy

import torch

from hf_autotp import _upstream
from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import lookup
from hf_autotp.errors import RefusalError

# These read a weight's shape or a statistic of the full tensor, or step outside the engine.
_NEEDS_WHOLE_TENSORS = re.compile(r"adafactor|apollo|galore|grok|lamb|lomo|muon|schedule_?free|stable_?adam|^mu", re.I)
_ELEMENTWISE_PACKAGES = ("bitsandbytes.", "deepspeed.", "torchao.")


def check_configured_optimizer(config: Config) -> None:
    if not (name := lookup(config, "optimizer.type")):
        return
    setting = f"optimizer.type {name!r} in the DeepSpeed config"
    check_optimizer_name(name, setting)
    if (kind := getattr(torch.optim, name, None)) and not _is_elementwise(kind([torch.zeros(1, device="cpu")])):
        raise _wrong_on_shards(setting)


def check_given_once(config: Config, receiver: str, **given: object) -> None:
    """Refuses a second optimizer or scheduler, which transformers and DeepSpeed would drop in silence."""
    for section, value in given.items():
        if value is not None and section in config:
            raise RefusalError(f"{receiver} was given its own {section}, and the DeepSpeed config has one. Keep one.")


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    kind = type(optimizer)
    check_optimizer_name(kind.__name__, f"The optimizer {kind.__name__}")
    if _upstream.has_step_hooks(optimizer):
        raise RefusalError(
            f"The optimizer {kind.__name__} has a step hook, which under ZeRO would run for each flat slice, before "
            "the model has its new weights. Use a callback's on_pre_optimizer_step or on_optimizer_step."
        )
    if not kind.__module__.startswith(_ELEMENTWISE_PACKAGES) and not _is_elementwise(optimizer):
        raise _wrong_on_shards(f"The optimizer {kind.__name__}")


def check_optimizer_name(name: str, setting: str) -> None:
    if _NEEDS_WHOLE_TENSORS.search(name):
        raise _wrong_on_shards(setting)


def _wrong_on_shards(setting: str) -> RefusalError:
    return RefusalError(
        f"{setting} needs whole weight matrices, but under TP and ZeRO it would get flat slices of them and make other "
        "updates. Use an optimizer that treats each element alone, such as optim='adamw_torch' or 'sgd'."
    )


def _is_elementwise(optimizer: torch.optim.Optimizer) -> bool:
    """Tells whether a copy of `optimizer` moves a small matrix as it moves two flat slices of it."""
    group = next(group for group in optimizer.param_groups if group["params"])
    settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    values = torch.linspace(-1, 2, 48, device=group["params"][0].device)

    def stepped(parts: list[torch.Tensor]) -> torch.Tensor:
        parameters = [torch.nn.Parameter(part.clone()) for part in parts]
        twin = object.__new__(type(optimizer))
        vars(twin).update({name: value for name, value in vars(optimizer).items() if name != "step"})
        twin.state = type(optimizer.state)(dict)
        twin.param_groups = [{**deepcopy(settings), "params": parameters, "lr": 0.1}]
        for step in (1, 2):
            for parameter, part in zip(parameters, parts, strict=True):
                parameter.grad = (7 * step * part).sin() * (2 + part)
            twin.step()
        return torch.cat([parameter.detach().flatten() for parameter in parameters])

    try:
        return torch.allclose(stepped([values.view(6, 8)]), stepped([values[:17], values[17:]]), atol=1e-5)
    except (RuntimeError, TypeError, ValueError, IndexError):  # it wants matrices, or a closure
        return False
    except KeyError:  # as Adagrad does before torch 2.13
        raise RefusalError(
            f"The optimizer {type(optimizer).__name__} makes its state in its constructor, for weights that ZeRO then "
            "replaces with flat slices. Use one that makes it in its first step, such as optim='adamw_torch'."
        ) from None
