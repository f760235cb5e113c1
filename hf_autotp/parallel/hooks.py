"""Keeps a list of the hooks that we add to a model, which hold all its communication between layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

Call = tuple[tuple[Any, ...], dict[str, Any]]  # a module's arguments, as a pre-hook gives them back


class Hook(NamedTuple):
    module: nn.Module
    function: Callable[..., Any]
    handle: RemovableHandle


class Hooks(list[Hook]):
    def before(self, module: nn.Module, function: Callable[..., Any], **options: bool) -> None:
        """Adds a forward pre-hook, with the options of `register_forward_pre_hook`."""
        self.append(Hook(module, function, module.register_forward_pre_hook(function, **options)))

    def after(self, module: nn.Module, function: Callable[..., Any], **options: bool) -> None:
        """Adds a forward hook, with the options of `register_forward_hook`."""
        self.append(Hook(module, function, module.register_forward_hook(function, **options)))

    def remove_all(self) -> None:
        while self:
            self.pop().handle.remove()
