"""Builds models on the meta device, which have shapes and no weights, for the planner to measure."""

from copy import deepcopy
from pathlib import Path
from typing import TypeAlias

import torch
import transformers
from torch import nn

from hf_autotp import _upstream
from hf_autotp.errors import RefusalError
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.planner.limits import require_count
from hf_autotp.planner.terms import Method
from hf_autotp.sharding.model_configs import ModelSource, language_model_class, parts_of
from hf_autotp.sharding.peft import adapter_configs, without_adapters

Source: TypeAlias = str | Path | transformers.PreTrainedConfig | nn.Module

_MOST_LAYERS, _HIGHEST_RANK = 1024, 2**16


def frozen_models(method: Method, trust_remote_code: bool) -> list[nn.Module]:
    """Returns a method's frozen models, with a skeleton for each that is not loaded, or is sharded already."""
    models = (each if isinstance(each, nn.Module) else skeleton_of(each, trust_remote_code) for each in method.frozen)
    return [skeleton_like(each) if shardings_of(each) else each for each in models]


def skeleton_like(model: nn.Module) -> nn.Module:
    """Returns a model on the meta device with this one's architecture, adapter and frozen weights, unsharded."""
    core = without_adapters(model)
    with torch.device("meta"), _upstream.without_zero_init():
        skeleton = _upstream.from_config(type(core), deepcopy(core.config))
        if adapters := adapter_configs(model):
            import peft

            return peft.get_peft_model(skeleton, deepcopy(adapters[0]))
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    for name, weight in skeleton.named_parameters():
        weight.requires_grad_(name not in frozen)
    return skeleton


def skeleton_of(
    model: str | Path | transformers.PreTrainedConfig, trust_remote_code: bool, scores: bool = False
) -> transformers.PreTrainedModel:
    """Builds a config's model with its language-modelling head, or with a reward model's if it `scores`."""
    if isinstance(model, transformers.PreTrainedConfig):
        model_class, config = language_model_class(model), deepcopy(model)
    else:
        model_class, config = ModelSource(str(model), trust_remote_code).load()
    if scores and type(config) in (classifiers := transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING):
        model_class, config.num_labels = classifiers[type(config)], 1
    for layers in (getattr(part, "num_hidden_layers", None) for part in parts_of(config)):
        if isinstance(layers, int) and layers > _MOST_LAYERS:
            require_count("num_hidden_layers", layers, _MOST_LAYERS)
    try:
        with torch.device("meta"), _upstream.without_zero_init():
            return _upstream.from_config(model_class, config)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:  # its own code, on an odd config
        raise RefusalError(
            f"transformers cannot build this {config.model_type} config ({error}). Give a released model's."
        ) from error


def with_lora(skeleton: transformers.PreTrainedModel, rank: int) -> nn.Module:
    if not transformers.utils.is_peft_available():
        raise ImportError("Planning LoRA needs PEFT. Run: pip install 'hf_autotp[peft]'")
    require_count("lora_rank", rank, _HIGHEST_RANK)
    import peft

    has_fused_experts = any(weight.ndim == 3 and "experts" in name for name, weight in skeleton.named_parameters())
    dropout = 0 if has_fused_experts else 0.05  # PEFT has none for their adapters
    config = peft.LoraConfig(r=rank, target_modules="all-linear", lora_dropout=dropout)
    try:
        with torch.device("meta"):
            return peft.get_peft_model(skeleton, config)
    except ValueError as error:  # PEFT's word for an architecture that it cannot adapt
        raise RefusalError(error) from error
