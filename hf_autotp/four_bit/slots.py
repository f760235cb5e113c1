"""Finds the weights that a model holds in 4 bits: those that transformers quantizes, and those that it overlooks."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.quantizers.quantizers_utils import should_convert_module

from hf_autotp.sharding.plan import Plan
from hf_autotp.sharding.quantization import four_bit_models, is_four_bit_linear
from hf_autotp.sharding.survey import is_linear


class Slot(NamedTuple):
    """The place of a weight that is to be held in 4 bits."""

    module: nn.Module
    name: str
    config: BitsAndBytesConfig

    @property
    def weight(self) -> Any:
        return getattr(self.module, self.name)


def slots_to_pack(model: nn.Module, plan: Plan | None, dtype: torch.dtype) -> list[Slot]:
    """Returns the weights that `plan` holds in 4 bits. Without TP, a model stays as bitsandbytes has made it."""
    if plan is None:
        return []
    converted = converted_slots(model)
    overlooked = [slot for slot in overlooked_slots(model) if not slot.weight.requires_grad]
    if plan.tp_size == 1:
        for slot in overlooked[:1]:
            warnings.warn(
                f"transformers does not quantize a {type(slot.module).__name__}, so with autotp_size=1 its weights "
                "stay as they were loaded. With a larger autotp_size they are held in 4 bits too.",
                stacklevel=2,
            )
        return []
    if dtype == torch.float32 and any(slot.config.bnb_4bit_compute_dtype != dtype for slot in converted):
        warnings.warn(
            "A split 4-bit layer multiplies in the run's type, which is float32, and not in bnb_4bit_compute_dtype. "
            "For the speed of 16 bits, set bf16=True or fp16=True.",
            stacklevel=2,
        )
    return converted + overlooked


def converted_slots(model: nn.Module) -> list[Slot]:
    """Returns the weights of bitsandbytes' own layers."""
    layers = ((layer, core) for core in four_bit_models(model) for layer in core.modules())
    return [
        Slot(layer, "weight", core.config.quantization_config) for layer, core in layers if is_four_bit_linear(layer)
    ]


def overlooked_slots(model: nn.Module) -> list[Slot]:
    """Returns the matrices that transformers leaves in 16 bits though the config does not skip them."""
    slots = []
    for core in four_bit_models(model):
        for path, module in core.named_modules():
            if should_convert_module(path.replace(".base_layer", ""), core.hf_quantizer.modules_to_not_convert):
                slots += [Slot(module, name, core.config.quantization_config) for name in _overlooked_in(module)]
    return slots


def is_fused_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def _overlooked_in(module: nn.Module) -> Iterator[str]:
    """Yields the names of fused experts' weights, or that of a linear layer's with a class of its own, as Falcon's."""
    if is_fused_experts(module):
        yield from (name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3)
    elif isinstance(module, nn.Linear) and type(module) is not nn.Linear and not is_four_bit_linear(module):
        yield from ["weight"] if is_linear(module) else []
