"""Completes the gradients of which each rank computes only a part, before ZeRO sees them."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_reduce


def on_gradient(parameter: nn.Parameter, complete: Callable[[Tensor], Tensor | None]) -> None:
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
        return None if self.is_deferred else all_reduce(self.term(gradient), self.group)

    def term(self, gradient: Tensor) -> Tensor:
        return gradient if self.divisor == 1 else gradient / self.divisor


GradientSums = dict[Tensor, GradientSum]  # by the replicated weight


def sum_gradient_over(group: Group, parameter: nn.Parameter, divisor: int = 1) -> GradientSum:
    gradient_sum = GradientSum(group, divisor)
    on_gradient(parameter, gradient_sum)
    return gradient_sum
