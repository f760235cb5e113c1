"""PEFT's `trainable_token_indices` on a split vocabulary: each rank puts in the trained rows of its own tokens."""

from functools import partial
from typing import Any

import torch
from deepspeed.runtime.zero import register_external_parameter
from torch import Tensor

from hf_autotp.parallel.collectives import sum_gradient
from hf_autotp.parallel.vocabulary import VocabularyLayer
from hf_autotp.plan.adapters import layers_behind


def hand_over_rows(adapter: Any) -> None:
    """PEFT would merge the rows into the weight and multiply by it. Now the split layers inside `adapter` do that."""
    layers = [layer for layer in layers_behind(adapter.base_layer, 0) if isinstance(layer, VocabularyLayer)]
    for layer in layers:
        layer.adapt = partial(_with_trained_rows, adapter, layer)
        for rows in adapter.trainable_tokens_delta.values():
            register_external_parameter(layer, rows)  # for ZeRO-3
    if layers:
        adapter.forward_adapters = partial(_call_base, adapter)
        adapter.get_merged_weights = lambda names: adapter.base_layer.weight  # which is asked for its device and type


def _call_base(adapter: Any, inputs: Tensor, names: list[str]) -> Tensor:
    if names != adapter.active_adapters:
        raise ValueError("adapter_names does not work with autotp_size above 1. Choose one with set_adapter.")
    return adapter.base_layer(inputs)


def _with_trained_rows(adapter: Any, layer: VocabularyLayer, weight: Tensor) -> Tensor:
    active = [] if adapter.disable_adapters else adapter.active_adapters
    for name in filter(adapter.trainable_tokens_delta.__contains__, active):
        own = {row: token for row, token in enumerate(adapter.token_indices[name]) if token in layer.tokens}
        places = torch.tensor(list(own.values()), dtype=torch.long, device=weight.device) - layer.tokens.start
        rows = sum_gradient(adapter.trainable_tokens_delta[name], layer.group)[list(own)]
        weight = weight.index_copy(0, places, rows.to(weight.dtype))
    return weight
