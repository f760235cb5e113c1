"""Finds what PEFT has put around a model's layers, and which of that can be sharded. Nothing here imports PEFT."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_autotp.errors import RefusalError
from hf_autotp.sharding.families import WITHOUT_TP

# LoRA's settings that change more than the two matrices, or whose layers are not those of the plan.
_UNSPLITTABLE = "lora_bias", "layer_replication", "megatron_config"
_LORA_LAYERS = ("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit")


def adapter_configs(model: nn.Module) -> list[Any]:
    """Returns the adapters' configs of a PeftModel, or of a transformers model that has had `add_adapter` called."""
    return list(getattr(model, "peft_config", {}).values())


def without_adapters(model: Any) -> PreTrainedModel:
    """Returns the transformers model inside a PeftModel. Its layers keep their adapters."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def saves_adapters(model: nn.Module) -> bool:
    """Tells whether `save_pretrained` writes only adapters. The model inside a PeftModel has them, but writes all."""
    return without_adapters(model) is not model or getattr(model, "_hf_peft_config_loaded", False)


def is_lora(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) in _LORA_LAYERS


def is_token_adapter(module: nn.Module) -> bool:
    """Tells whether a module trains some rows of its base layer's weight, for `trainable_token_indices`."""
    return type(module).__name__ == "TrainableTokensLayer"


def parameter_adapters(slot: Any) -> list[Any]:
    """Returns the wrappers that LoRA puts around a module, one for each adapted parameter, the outermost first."""
    is_wrapper = (type(slot).__module__, type(slot).__name__) == ("peft.tuners.lora.layer", "ParamWrapper")
    return [slot, *parameter_adapters(slot.base_layer)] if is_wrapper else []


def layers_behind(slot: Any, dim: int) -> list[Any]:
    """Returns the layers that must be cut alike when the one that stood in `slot` is cut along `dim`.

    That one comes first.
    """
    if is_lora(slot):
        return [slot.base_layer, *(slot.lora_B if dim == 0 else slot.lora_A).values()]
    if type(slot).__name__ == "ModulesToSaveWrapper":
        return [slot.original_module, *slot.modules_to_save.values()]
    if type(slot).__name__ == "TrainableTokensWrapper" and dim == 0:
        return layers_behind(slot.token_adapter.base_layer, dim)
    return [slot]


def require_splittable_adapters(model: nn.Module) -> None:
    for config in adapter_configs(model):
        if config.peft_type != "LORA":
            raise _unsplittable(f"PEFT's {config.peft_type.value}", "Use LoRA")
        for setting in _UNSPLITTABLE:
            if getattr(config, setting, None):
                raise _unsplittable(f"LoRA with {setting}", "Leave it out")
    layer: Any
    for layer in filter(is_token_adapter, model.modules()):
        if isinstance(layer.base_layer, nn.Linear) and layer not in _head_modules(without_adapters(model)):
            raise _unsplittable("trainable_token_indices on a layer's projection", "Name the embedding or the head")
    for layer in filter(is_lora, model.modules()):
        for variant in layer.lora_variant.values():
            settings = [name for names, kind in layer.lora_variants.items() if kind is type(variant) for name in names]
            name = "DoRA" if any(layer.use_dora.values()) else "A variant of LoRA"
            raise _unsplittable(f"{name} ({', '.join(settings) or type(variant).__name__})", "Use plain LoRA")


def require_partitionable_adapters(model: nn.Module) -> None:
    for config in adapter_configs(model):
        if config.is_prompt_learning:  # it runs a part of the model while it saves, on one rank alone
            raise RefusalError(
                f"PEFT's {config.peft_type.value} does not work under ZeRO-3. Use stage 1 or 2, or LoRA."
            )


def _head_modules(model: PreTrainedModel) -> list[nn.Module]:
    head = model.get_output_embeddings()
    return [] if head is None else list(head.modules())


def _unsplittable(what: str, way_out: str) -> RefusalError:
    return RefusalError(f"{what} cannot be split with autotp_size above 1. {way_out}. {WITHOUT_TP}")
