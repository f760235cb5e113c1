"""Keeps our forwards in force beside the Hub's kernels, which `from_pretrained` turns on.

transformers sets each such module's forward anew whenever `train()` or `eval()` changes the model's mode.
"""

from typing import Any

from transformers import PreTrainedModel

from hf_autotp.sharding.forwards import Replacement, has_default_kernels


def drop_default_kernels(model: PreTrainedModel) -> None:
    """Turns off the default kernels. One that replaces a whole block would skip its layers' collectives."""
    if has_default_kernels(model):
        model.use_kernels = False


def keep_replacements(model: PreTrainedModel) -> None:
    if model.use_kernels:
        model.set_use_kernels = _KernelSetter(model)


class _KernelSetter:
    """Stands in for a model's `set_use_kernels`, and puts our forwards back after it."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        ours = [module.forward for module in self.model.modules() if isinstance(module.forward, Replacement)]
        type(self.model).set_use_kernels(self.model, *args, **kwargs)
        for forward in ours:
            forward.module.forward = forward
