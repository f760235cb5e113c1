"""Calls of transformers', accelerate's, datasets' and PEFT's private names."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

from hf_autotp.overrides import temporarily

if TYPE_CHECKING:  # nothing is imported from them before the check
    from transformers import PreTrainedConfig, PreTrainedModel


def wrap_loader(
    load: Callable[..., Any],
    read: Callable[..., Any],
    convert: Callable[..., Any],
    reserve: Callable[..., Any],
    uses_zero_init: Callable[[], bool],
) -> None:
    """Replaces how transformers loads a model's stored tensors, reads and converts each, and reserves their memory.

    The first four each get the function that they replace as their first argument.
    """
    loading: Any = import_module("transformers.core_model_loading")
    modeling: Any = import_module("transformers.modeling_utils")
    own_convert = loading.WeightConverter.convert
    modeling.convert_and_load_state_dict_in_model = partial(load, modeling.convert_and_load_state_dict_in_model)
    modeling.caching_allocator_warmup = partial(reserve, modeling.caching_allocator_warmup)
    loading._materialize_copy = partial(read, loading._materialize_copy)
    loading.WeightConverter.convert = lambda *args, **context: convert(own_convert, *args, **context)
    modeling.is_deepspeed_zero3_enabled = uses_zero_init
    token_adapters: Any = sys.modules.get("peft.tuners.trainable_tokens.layer")
    if token_adapters is not None:  # which would take a full embedding on the host for a partition on a GPU
        token_adapters.check_deepspeed_zero3_enabled = uses_zero_init


def without_zero_init() -> AbstractContextManager[None]:
    return temporarily(import_module("transformers.modeling_utils"), is_deepspeed_zero3_enabled=lambda: False)


def without_device_maps() -> AbstractContextManager[None]:
    return temporarily(import_module("transformers.modeling_utils"), check_and_set_device_map=lambda device_map: None)


def from_config(model_class: Any, config: "PreTrainedConfig", **options: Any) -> "PreTrainedModel":
    """Builds a model from a config, for an Auto class or a model's own."""
    return (getattr(model_class, "from_config", None) or model_class._from_config)(config, **options)


def initialise_weights(model: "PreTrainedModel", module: torch.nn.Module) -> None:
    model._init_weights(module)


def mark_as_initialised(module: Any) -> None:
    module._is_hf_initialized = True


@contextmanager
def as_running_loader(loader: object) -> Iterator[None]:
    """Shows accelerate the loader that is being iterated, for `gather_for_metrics` and `batch_eval_metrics`."""
    state = import_module("accelerate.state").GradientState()
    state._add_dataloader(loader)
    try:
        yield
    finally:
        if loader in state.dataloader_references:
            state._remove_dataloader(loader)


def accelerate_states() -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the two process-wide dictionaries behind every PartialState and AcceleratorState."""
    state = import_module("accelerate.state")
    return state.PartialState._shared_state, state.AcceleratorState._shared_state


def stored_weights(model: "PreTrainedModel", weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns the weights that `save_pretrained` writes: a tied one once, and none that the model leaves out."""
    kept = {name: weight for name, weight in weights.items() if name not in (model._keys_to_ignore_on_save or ())}
    return import_module("transformers.modeling_utils").remove_tied_weights_from_state_dict(kept, model)


def forget_conversions(model: Any, is_chosen: Callable[[Any], bool]) -> None:
    """Drops some of the converters that a model has just been loaded with, so that a save does not reverse them."""
    converter = import_module("transformers.core_model_loading").WeightConverter
    if conversions := getattr(model, "_weight_conversions", None):
        conversions[:] = [each for each in conversions if not (isinstance(each, converter) and is_chosen(each))]


def converts_weights(model: "PreTrainedModel") -> bool:
    """Tells whether the model's files hold some weights cut or merged otherwise than its modules do."""
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        conversions = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    converter = import_module("transformers.core_model_loading").WeightConverter
    return any(isinstance(conversion, converter) for conversion in conversions)


def runs_grouped_matmuls(experts: Any) -> bool:
    """Tells whether the config leaves fused experts to transformers' grouped matmuls."""
    return experts.config._experts_implementation in ("auto", "grouped_mm")


def apply_gate(experts: Any, gate_and_up: torch.Tensor) -> torch.Tensor:
    return experts._apply_gate(gate_and_up)


def runs_sdpa(model: "PreTrainedModel") -> bool:
    return model.config._attn_implementation == "sdpa"


def checkpoint_function_of(layer: Any) -> Callable[..., Any]:
    return layer._gradient_checkpointing_func


def set_checkpoint_function(layer: Any, function: Callable[..., Any]) -> None:
    layer._gradient_checkpointing_func = function


def selected_rows(dataset: Any) -> Any:
    """Returns the places in a `datasets.Dataset`'s table of the rows that it has, or None if it has them all."""
    return None if dataset._indices is None else dataset._indices.column(0)
