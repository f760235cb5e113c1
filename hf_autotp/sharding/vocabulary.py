"""Shards the embedding and the head by vocabulary."""

from contextlib import suppress
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_autotp._upstream import shape_of
from hf_autotp.errors import RefusalError
from hf_autotp.sharding.capabilities import Extra
from hf_autotp.sharding.families import WITHOUT_TP
from hf_autotp.sharding.peft import layers_behind
from hf_autotp.sharding.spec import ShardSpec
from hf_autotp.sharding.styles import Style
from hf_autotp.sharding.survey import Survey, is_plain_linear


def plan_vocabulary(survey: Survey, tp_size: int) -> dict[nn.Module, ShardSpec]:
    """Returns the spec of each embedding and head.

    A weight is sharded only if every module that holds it can be: an encoder and a decoder may each have one.
    """
    specs: dict[nn.Module, ShardSpec] = {}
    tables = [module for module in survey.core.modules() if isinstance(module, nn.Embedding)]
    slots = [*_vocabulary_slots(survey.core), *(table for table in tables if survey.style(table) is Style.EMBEDDING)]
    if Extra.FURTHER_SHARDS in survey.extras:
        slots += _per_layer_embeddings(survey)
    for slot in slots:
        if hasattr(slot, "lora_A"):
            raise RefusalError(
                f"LoRA on {survey.names[slot]} cannot be split, because that layer is cut by vocabulary. Move it from "
                f"target_modules to modules_to_save. {WITHOUT_TP}"
            )
        weights = {getattr(layer, "weight", None) for layer in layers_behind(slot, dim=0)}
        holders: list[Any] = [each for each in survey.names if not weights.isdisjoint(each.parameters(recurse=False))]
        if holders and all(_can_split(holder, tp_size) for holder in holders):
            specs |= dict.fromkeys(holders, ShardSpec.even(shape_of(holders[0].weight)[0], tp_size))
    kept = {module.weight for module in specs if survey.declared_style(module) is Style.REPLICATED}
    return {module: spec for module, spec in specs.items() if module.weight not in kept}


def has_plain_head(model: PreTrainedModel) -> bool:
    """Tells whether the model's logits come from a layer that only multiplies and adds, as the chunked loss does."""
    with suppress(NotImplementedError, AttributeError):
        head = model.get_output_embeddings()
        layer = layers_behind(head, dim=0)[0]
        is_plain = head is not None and not hasattr(head, "lora_A") and is_plain_linear(layer)
        return is_plain and not hasattr(layer.weight, "__tensor_flatten__")  # as a quantised tensor has
    return False


def heads_of_own_class(model: PreTrainedModel) -> list[nn.Linear]:
    """Returns the heads that cannot be sharded because they do more than the `nn.Linear` that they are."""
    layers = (layers_behind(slot, dim=0)[0] for slot in _vocabulary_slots(model))
    return [layer for layer in layers if isinstance(layer, nn.Linear) and not is_plain_linear(layer)]


def _vocabulary_slots(model: PreTrainedModel) -> list[nn.Module]:
    slots = []
    for find in (model.get_input_embeddings, model.get_output_embeddings):
        with suppress(NotImplementedError, AttributeError):
            slots.append(find())
    return [slot for slot in slots if isinstance(slot, nn.Module)]


def _per_layer_embeddings(survey: Survey) -> list[nn.Module]:
    """Returns the tables that give each layer an input of its own for each token, as Gemma 4's does."""
    return [
        table
        for model in survey.stacks
        for table in model.children()
        if isinstance(table, nn.Embedding)
        and table.num_embeddings == getattr(model.config, "vocab_size_per_layer_input", None)
    ]


def _can_split(module: Any, tp_size: int) -> bool:
    """Tells whether a module can be sharded by vocabulary.

    An embedding's subclass may scale the rows that it has looked up, but not with weights of its own.
    """
    if isinstance(module, nn.Embedding):
        is_plain = module.max_norm is None and not module.scale_grad_by_freq and len(list(module.parameters())) == 1
    else:
        is_plain = is_plain_linear(module)
    return is_plain and shape_of(module.weight)[0] >= tp_size
