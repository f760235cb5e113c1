"""Completes the gradients of which each rank computes only a part, before ZeRO or a script's hook sees them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from hf_autotp import _upstream
from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_reduce

GradientHook = Callable[[Tensor], Tensor | None]


class Division(Protocol):
    """The way in which a TP group divides a weight, or the work on it: a `Sharding` or a `GradientSum`."""

    @property
    def group(self) -> Group: ...

    def gather(self, shard: Tensor) -> Tensor:
        """Returns the full weight, from what each rank holds."""

    def full_gradient(self, term: Tensor) -> Tensor:
        """Returns the full weight's gradient, from the term that autograd gives each rank."""

    def own_term(self, full_gradient: Tensor) -> Tensor:
        """Undoes `full_gradient`."""


def on_gradient(parameter: nn.Parameter, complete: GradientHook) -> None:
    """Puts a hook on a parameter's gradient. A frozen one gets it too, since a script may thaw it later."""
    trainable = parameter.requires_grad
    parameter.requires_grad_(True).register_hook(complete)
    parameter.requires_grad_(trainable)


@dataclass
class GradientSum:
    """The hook that sums a replicated weight's gradient over its TP group."""

    group: Group
    divisor: int
    is_deferred: bool = False  # by an engine that makes all the sums of a step at once

    def __call__(self, gradient: Tensor) -> Tensor | None:
        return None if self.is_deferred else self.full_gradient(gradient)

    def term(self, gradient: Tensor) -> Tensor:
        return gradient if self.divisor == 1 else gradient / self.divisor

    def gather(self, shard: Tensor) -> Tensor:
        return shard

    def full_gradient(self, term: Tensor) -> Tensor:
        return all_reduce(self.term(term), self.group)

    def own_term(self, full_gradient: Tensor) -> Tensor:
        return full_gradient * self.divisor if self.group.rank == 0 else torch.zeros_like(full_gradient)


GradientSums = dict[Tensor, GradientSum]  # by the replicated weight


def sum_gradient_over(group: Group, parameter: nn.Parameter, divisor: int = 1) -> GradientSum:
    gradient_sum = GradientSum(group, divisor)
    on_gradient(parameter, gradient_sum)
    return gradient_sum


def has_scripts_hook(weight: Tensor) -> bool:
    """Tells whether a script has hooked a divided weight's gradient, and refuses a hook that cannot be served."""
    if not all(map(_is_ours, _upstream.accumulation_hooks_of(weight))):
        raise RefusalError(
            "A hook from register_post_accumulate_grad_hook would find one rank's part of the gradient in .grad. Use "
            "register_hook, which gets the whole gradient, or hf_autotp.full_gradients before the optimizer's step."
        )
    hooks = _upstream.gradient_hooks_of(weight)
    return bool(hooks) and not all(map(_is_ours, hooks.values()))


@contextmanager
def serving_hooks(hooked: Mapping[Tensor, Division]) -> Iterator[None]:
    """Has the script's hooks on these weights get and give full gradients. All ranks of the TP group must call it."""
    with ExitStack() as stack:
        for weight, division in hooked.items():
            if weight.requires_grad:
                stack.enter_context(_serving(weight, division))
        yield


@contextmanager
def _serving(weight: Tensor, division: Division) -> Iterator[None]:
    # Autograd lets no hook change a gradient's shape, so the script's all run inside one of ours.
    scripts: list[GradientHook] = []
    handle = weight.register_hook(partial(_run_on_full_gradient, division, scripts))
    hooks = _upstream.gradient_hooks_of(weight)
    taken = {key: hooks.pop(key) for key, hook in list(hooks.items()) if key != handle.id and not _is_ours(hook)}
    scripts += taken.values()
    for key in [key for key in hooks if key != handle.id]:  # our sums come after it
        hooks[key] = hooks.pop(key)
    try:
        yield
    finally:
        handle.remove()
        hooks.update(taken)


def _run_on_full_gradient(division: Division, hooks: list[GradientHook], term: Tensor) -> Tensor:
    gradient = division.full_gradient(term)
    for hook in hooks:
        if (changed := hook(gradient)) is not None:
            gradient = changed
    return division.own_term(gradient)


def _is_ours(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(("hf_autotp.", "deepspeed."))
