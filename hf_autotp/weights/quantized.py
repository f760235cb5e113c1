"""Decides how a quantized model is loaded, and converts a deferred one to 4 bits and back."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer

from hf_autotp.deferred import HOST, Deferred, Values
from hf_autotp.errors import RefusalError
from hf_autotp.four_bit.placing import quantized_matrices
from hf_autotp.four_bit.slots import Slot, converted_slots, overlooked_slots
from hf_autotp.sharding.quantization import unsplittable_quantization
from hf_autotp.weights.deferring import DEQUANTIZING, is_tp_in_force


def quantization_options(config: PreTrainedConfig, given: Any) -> dict[str, Any]:
    """Returns what `from_pretrained` needs in order to dequantize an FP8 or MXFP4 checkpoint.

    Under TP it refuses a quantization that could not be split, before the model is loaded or its library asked for.
    """
    configs = config, config.get_text_config(decoder=True)
    stored = next(filter(None, (getattr(each, "quantization_config", None) for each in configs)), None)
    if not (chosen := stored or given):
        return {}
    settings = chosen if isinstance(chosen, dict) else chosen.to_dict()
    method = settings.get("quant_method", "bitsandbytes")
    if stored and method in DEQUANTIZING:
        return {} if given else {"quantization_config": DEQUANTIZING[method](dequantize=True)}
    if is_tp_in_force() and not settings.get("load_in_4bit"):
        raise unsplittable_quantization(method)
    return {}


def in_four_bits(model: PreTrainedModel, config: Any) -> PreTrainedModel:
    """Gives a model with deferred weights the layers that `from_pretrained` would give it for this config."""
    if not getattr(config, "load_in_4bit", False):
        raise RefusalError(
            "For a model with random weights, quantization_config must be BitsAndBytesConfig(load_in_4bit=True)."
        )
    quantizer, weights = AutoHfQuantizer.from_config(config, pre_quantized=False), dict(model.named_parameters())
    quantizer.validate_environment()
    from hf_autotp.four_bit.stand_in import fresh_stand_in

    model.config.dtype = model.dtype
    quantizer.preprocess_model(model, device_map=None)
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)
    names = {module: name for name, module in model.named_modules()}
    layer: Any
    for layer, _, _ in converted_slots(model):
        layer.weight = fresh_stand_in(layer, weights[f"{names[layer]}.weight"])
        layer.bias = weights.get(f"{names[layer]}.bias")
    return model


def dequantize_later(model: PreTrainedModel, dtype: torch.dtype, with_overlooked: bool) -> None:
    """Makes a deferred 4-bit model a plain one in `dtype`, with the values that its 4-bit weights stand for."""
    names = {module: name for name, module in model.named_modules()}
    converted, overlooked = converted_slots(model), overlooked_slots(model) if with_overlooked else []
    for slot in overlooked:
        setattr(slot.module, slot.name, _dequantized(slot, slot.weight.shape, dtype))
    for slot in converted:
        model.set_submodule(names[slot.module], _plain_layer(slot, dtype))
    for weight in model.parameters():
        if weight.dtype == model.config.dtype:  # and not kept in fp32
            weight.data = weight.data.to(dtype)
    model.hf_quantizer.remove_quantization_config(model)
    model.config.dtype, model.is_loaded_in_4bit = dtype, False


def _plain_layer(slot: Slot, dtype: torch.dtype) -> nn.Module:
    layer: Any = slot.module
    is_transposed = issubclass(layer.source_cls, Conv1D)
    with torch.device("meta"):
        sizes = layer.in_features, layer.out_features
        plain = Conv1D(*reversed(sizes)) if is_transposed else nn.Linear(*sizes)
    plain.weight, plain.bias = _dequantized(slot, plain.weight.shape, dtype, is_transposed), layer.bias
    return plain


def _dequantized(slot: Slot, shape: torch.Size, dtype: torch.dtype, is_transposed: bool = False) -> nn.Parameter:
    def read(weight: Tensor) -> Tensor:
        full = torch.stack([matrix.dequantized(dtype) for matrix in quantized_matrices(weight, slot, HOST)])
        return (full.mT if is_transposed else full).reshape(shape)

    return nn.Parameter(Deferred.of(shape, Values(partial(read, slot.weight), dtype)))
