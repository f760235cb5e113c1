"""Keeps our forwards in force beside the Hub's kernels, which `from_pretrained` turns on.

transformers sets each such module's forward anew whenever `train()` or `eval()` changes the model's mode.
"""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_autotp.sharding.families import is_unpatched


class Replacement:
    """A base for what we set as a module's forward."""

    module: Any


def has_own_forward(module: nn.Module, model: nn.Module) -> bool:
    """Tells whether a script or a kernel library that it chose has set the forward of one of the model's modules."""
    forward = vars(module).get("forward")
    if forward is None or isinstance(forward, Replacement) or is_unpatched(forward):
        return False
    return not (hasattr(type(module), "kernel_layer_name") and any(map(_has_default_kernels, model.modules())))


def drop_default_kernels(model: PreTrainedModel) -> None:
    """Turns off the default kernels. One that replaces a whole block would skip its layers' collectives."""
    if _has_default_kernels(model):
        model.use_kernels = False


def keep_replacements(model: PreTrainedModel) -> None:
    if model.use_kernels:
        model.set_use_kernels = _KernelSetter(model)  # type: ignore[method-assign]


class _KernelSetter:
    """Stands in for a model's `set_use_kernels`, and puts our forwards back after it."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        ours = [module.forward for module in self.model.modules() if isinstance(module.forward, Replacement)]
        type(self.model).set_use_kernels(self.model, *args, **kwargs)
        for forward in ours:
            forward.module.forward = forward


def _has_default_kernels(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and module.use_kernels and module.kernel_config is None
