"""Completes the gradients of which each rank computes only a part, before ZeRO sees them."""

from collections.abc import Callable

from torch import Tensor, nn


def on_gradient(parameter: nn.Parameter, complete: Callable[[Tensor], Tensor]) -> None:
    """A frozen parameter gets the hook too, since a script may thaw it later."""
    trainable = parameter.requires_grad
    parameter.requires_grad_(True).register_hook(complete)
    parameter.requires_grad_(trainable)
