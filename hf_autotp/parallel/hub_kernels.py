"""Keeps our forwards and our sharded layers in force beside the Hub's kernels, which `from_pretrained` turns on.

transformers sets each such module's forward anew whenever `train()` or `eval()` changes the model's mode.
"""

from typing import Any

from transformers import PreTrainedModel

from hf_autotp.parallel.fused_ops import FusedMlp
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.sharding.forwards import Replacement, has_default_kernels, takes_hub_kernel
from hf_autotp.sharding.mixers import is_mixer


def drop_default_kernels(model: PreTrainedModel) -> None:
    """Turns off the default kernels, unless the model has a mixer, which is many times slower without them."""
    if has_default_kernels(model) and not any(map(is_mixer, model.modules())):
        model.use_kernels = False


def keep_plan_in_force(model: PreTrainedModel) -> None:
    if model.use_kernels:
        _drop_conflicting_kernels(model)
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
        _drop_conflicting_kernels(self.model)


def _drop_conflicting_kernels(model: PreTrainedModel) -> None:
    """Takes off each default kernel that would skip sharded layers, or to which a fused MLP would give way."""
    if not has_default_kernels(model):
        return
    mlps = (module.forward for module in model.modules() if isinstance(module.forward, FusedMlp))
    activations = {activation for mlp in mlps for activation in mlp.activations}
    for module in filter(takes_hub_kernel, model.modules()):
        if not isinstance(module.forward, Replacement) and (module in activations or shardings_of(module)):
            vars(module).pop("forward", None)
