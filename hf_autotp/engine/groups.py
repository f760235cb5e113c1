"""Fits an optimizer's parameter groups to ZeRO, which makes a flat buffer of each: none is empty or mixes types."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch

Scheduler = TypeVar("Scheduler")

ORIGIN = "unsplit_group"  # a key of each group, if any is split: the number that it or its source would have had

_BY_GROUP = "base_lrs _last_lr lr_lambdas min_lrs max_lrs base_momentums max_momentums org_lrs delta_lrs"


def fit_groups(optimizer: torch.optim.Optimizer, scheduler: object = None) -> None:
    """Drops the groups with nothing to train, and moves fp32 weights from among 16-bit ones to groups at the end."""
    old = dict(enumerate(optimizer.param_groups))
    kept = {index: group for index, group in old.items() if any(weight.requires_grad for weight in group["params"])}
    if not kept or any(ORIGIN in group for group in kept.values()):
        return
    groups = list(kept.items())
    widths = sorted({weight.itemsize for group in kept.values() for weight in group["params"] if weight.requires_grad})
    if len(widths) > 1:
        parts = [(index, _part_of(kept[index], width, origin)) for width in widths for origin, index in enumerate(kept)]
        groups = [(index, part) for index, part in parts if part["params"]]
    optimizer.param_groups[:] = [group for _, group in groups]
    Regrouping(len(old), [index for index, _ in groups]).apply_to(scheduler)


def _part_of(group: dict[str, Any], width: int, origin: int) -> dict[str, Any]:
    weights = [weight for weight in group["params"] if weight.requires_grad and weight.itemsize == width]
    return {key: value for key, value in group.items() if key != "param_names"} | {"params": weights, ORIGIN: origin}


def origins_of(groups: Sequence[dict[str, Any]]) -> list[int]:
    """Returns the number that each group of a state dict had before any was split.

    Empty groups are not counted, which ZeRO-3 checkpoints of version 0.3 and before may have.
    """
    numbers = accumulate((bool(group["params"]) for group in groups), initial=0)
    return [group.get(ORIGIN, number) for group, number in zip(groups, numbers, strict=False)]


class Regrouping(NamedTuple):
    """The way in which an optimizer's groups come from earlier ones."""

    old_count: int
    sources: Sequence[int]  # each group's old number

    def rearranged(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Returns a scheduler's attributes, or its state dict, with a value for each of the new groups."""
        changed: dict[str, Any] = {}
        for name in _BY_GROUP.split():
            if isinstance(values := settings.get(name), list) and len(values) == self.old_count:
                changed[name] = [values[source] for source in self.sources]
        if inner := settings.get("_schedulers"):
            changed["_schedulers"] = [
                self.rearranged(each) if isinstance(each, dict) else self.apply_to(each) for each in inner
            ]
        return settings | changed

    def apply_to(self, scheduler: Scheduler) -> Scheduler:
        if hasattr(scheduler, "__dict__"):
            vars(scheduler).update(self.rearranged(vars(scheduler)))
        return scheduler
