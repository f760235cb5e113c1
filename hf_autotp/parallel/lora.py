"""Runs LoRA around sharded layers. PEFT's own forward runs, on other tokens than it is given.

    column:  shard [1, T/n, H] -> dropout -> A -> gather [T, r] -> B, cut by rows -> this rank's output features
    row:     this rank's input features -> dropout -> A, cut by columns -> B -> its term of the block's sum

So each token has one dropout mask, as in one process, and no rank keeps the block's full input for backward. The row
needs nothing here: B is linear, so it may come before the sum. The uncut matrix gets its gradient summed like a norm.
"""

from functools import partial
from typing import Any

import torch
from deepspeed.runtime.zero import register_external_parameter
from torch import Tensor, nn

from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import copy_to_tp_region, own_tokens
from hf_autotp.parallel.hooks import Hooks
from hf_autotp.parallel.matmul import Gather, all_gather_linear
from hf_autotp.parallel.vocabulary import VocabParallelLayer
from hf_autotp.sharding.peft import layers_behind


class ShardedAdapters:
    """Hooks for one block. They must be added after its `BlockBoundary`."""

    def __init__(self, block: nn.Module, adapters: list[Any], group: Group, hooks: Hooks) -> None:
        self.group, self.shape = group, torch.Size()
        self.full: Any = None  # the block's input
        self.is_direct = True  # whether the running adapter has been given that very tensor
        hooks.before(block, self.note_input)
        hooks.after(block, self.forget_input, always_call=True)  # a checkpoint's replay ends by raising
        for adapter in adapters:
            hooks.before(adapter, self.note_call)
            for name, down in adapter.lora_A.items():
                hooks.before(adapter.lora_dropout[name], self.take_shard)
                hooks.after(down, self.gather)

    def note_input(self, block: nn.Module, args: tuple[Any, ...]) -> None:
        self.full, self.shape = args[0], args[0].shape

    def forget_input(self, block: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self.full = None

    def note_call(self, adapter: nn.Module, args: tuple[Any, ...]) -> None:
        self.is_direct = args[0] is self.full

    def take_shard(self, dropout: nn.Module, args: tuple[Any, ...]) -> Tensor:
        if args[0].shape != self.shape:
            raise RefusalError("adapter_names does not work with autotp_size above 1. Choose one with set_adapter.")
        return self.full.shard if self.is_direct else own_tokens(args[0], self.group)

    def gather(self, down: nn.Module, args: tuple[Any, ...], shard: Tensor) -> Tensor:
        return all_gather_linear(shard, [], Gather((*self.shape[:-1], shard.size(-1)), self.group))


def hand_over_rows(adapter: Any) -> None:
    """Has the sharded layers inside `adapter` use its trained rows, which PEFT would merge into the full weight."""
    layers = [layer for layer in layers_behind(adapter.base_layer, 0) if isinstance(layer, VocabParallelLayer)]
    for layer in layers:
        layer.adapt = partial(_with_trained_rows, adapter, layer)
        for rows in adapter.trainable_tokens_delta.values():
            register_external_parameter(layer, rows)  # for ZeRO-3
    if layers:
        adapter.forward_adapters = partial(_call_base, adapter)
        adapter.get_merged_weights = lambda names: adapter.base_layer.weight  # which is asked for its device and type


def _call_base(adapter: Any, inputs: Tensor, names: list[str]) -> Tensor:
    if names != adapter.active_adapters:
        raise RefusalError("adapter_names does not work with autotp_size above 1. Choose one with set_adapter.")
    return adapter.base_layer(inputs)


def _with_trained_rows(adapter: Any, layer: VocabParallelLayer, weight: Tensor) -> Tensor:
    active = [] if adapter.disable_adapters else adapter.active_adapters
    for name in filter(adapter.trainable_tokens_delta.__contains__, active):
        own = {row: token for row, token in enumerate(adapter.token_indices[name]) if token in layer.tokens}
        places = torch.tensor(list(own.values()), dtype=torch.long, device=weight.device) - layer.tokens.start
        rows = copy_to_tp_region(adapter.trainable_tokens_delta[name], layer.group)[list(own)]
        weight = weight.index_copy(0, places, rows.to(weight.dtype))
    return weight
