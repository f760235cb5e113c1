"""Writes a base model with a PEFT adapter merged into it, in one process that holds one layer at a time."""

import warnings
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_autotp.deferred import Deferred, Values
from hf_autotp.errors import RefusalError
from hf_autotp.four_bit.record import read_quantization
from hf_autotp.sharding.quantization import is_four_bit
from hf_autotp.weights.files import without_progress_bars, write_weights
from hf_autotp.weights.gathering import FullWeights
from hf_autotp.weights.loading import BaseModelError, load_with_adapter
from hf_autotp.weights.quantized import dequantize_later


def write_merged(
    adapter: Path, base: str | None, out: Path, dtype: torch.dtype | None, max_shard_size: int | str, unquantized: bool
) -> str:
    """Writes a base model with its adapter merged in, and returns a description of that base.

    Unless it is to be `unquantized`, a base that was trained in 4 bits has those values, dequantized.
    """
    quantization = None if unquantized else read_quantization(adapter)
    options = {"dtype": dtype or "auto"} if quantization is None else quantization.load_options()
    forms = []

    def prepare(model: PreTrainedModel) -> None:
        if not is_four_bit(model):
            forms.append(f"{model.name_or_path}, unquantized" if unquantized else model.name_or_path)
            return
        if unquantized:
            raise BaseModelError(f"its base model, {model.name_or_path}, is stored in 4 bits")
        forms.append(
            f"{model.name_or_path} in 4 bits ({model.config.quantization_config.bnb_4bit_quant_type}), dequantized"
        )
        dequantize_later(model, dtype or model.config.dtype, quantization is not None and quantization.with_overlooked)

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You passed `quantization_config`")  # for a base that is stored so
            adapted = load_with_adapter(adapter, base, prepare_base=prepare, device_map="cpu", **options)
    except BaseModelError as error:
        raise RefusalError(f"{error}. Name the right one with --base") from error
    model = _merged(adapted)
    with without_progress_bars("Writing model shards"):
        model.save_pretrained(out, state_dict={})  # the configs
    weights = FullWeights(model)
    write_weights(out, weights.outline, weights.gather(), max_shard_size)
    return forms[0]


def _merged(model: Any) -> Any:
    """Merges like `merge_and_unload`, but each layer when it is read."""
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    if not isinstance(model.base_model, BaseTuner) or model.active_peft_config.is_prompt_learning:
        raise RefusalError(f"PEFT's {model.peft_type.value} changes no weights, so there is nothing to merge")
    for name, module in list(model.named_modules()):
        if isinstance(module, ModulesToSaveWrapper):  # `unload` would keep its untrained original
            model.set_submodule(name, module.modules_to_save[model.active_adapter])
    layers: list[Any] = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    inner = {part for layer in layers for child in layer.children() for part in child.modules()}
    for layer in layers:
        if layer not in inner:
            _defer_merge(layer)
    merged = model.unload()
    head = merged.get_output_embeddings()
    if head is not None and head.weight is not merged.get_input_embeddings().weight:
        merged.config.tie_word_embeddings = False  # an adapter on one of two tied layers makes them differ
    return merged


def _defer_merge(layer: Any) -> None:
    unmerged, base = deepcopy(layer), layer.get_base_layer()
    for name, weight in list(base.named_parameters()):
        owner, _, attribute = name.rpartition(".")
        values = Values(partial(_merge, unmerged, name), weight.dtype)
        setattr(base.get_submodule(owner), attribute, nn.Parameter(Deferred.of(weight.shape, values)))


def _merge(unmerged: Any, name: str) -> Tensor:
    """Merges one layer in fp32, so that the sum is rounded once.

    Adapters on several parameters of a module are nested.
    """
    layer = deepcopy(unmerged).float()
    base = layer.get_base_layer()
    while layer is not base:
        layer.merge(safe_merge=True)
        layer = layer.base_layer
    return base.get_parameter(name).detach()
