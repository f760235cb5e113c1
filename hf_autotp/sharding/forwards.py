"""Tells whose forward a module has been given: a script's, the Hub's, or ours."""

import inspect
from collections.abc import Mapping
from functools import cache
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
    return not (takes_hub_kernel(module) and any(map(has_default_kernels, model.modules())))


def takes_hub_kernel(module: nn.Module) -> bool:
    return hasattr(type(module), "kernel_layer_name")


def has_default_kernels(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and module.use_kernels and module.kernel_config is None


@cache
def globals_of(forward: Any) -> Mapping[str, Any]:
    """Returns the names of the Python module that defines a forward, as they are at any time."""
    return inspect.unwrap(forward).__globals__
