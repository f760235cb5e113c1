"""Runs LoRA around sharded layers: as part of a pack's matmuls where it can, or else through PEFT's own forward.

That forward is given other tokens than it asks for:

    column:  shard [1, T/n, H] -> dropout -> A -> gather [T, r] -> B, cut by rows -> this rank's output features
    row:     this rank's input features -> dropout -> A, cut by columns -> B -> its term of the block's sum

So each token has one dropout mask, as in one process, and no rank keeps the block's full input for backward. The row
needs nothing here: B is linear, so it may come before the sum. The uncut matrix gets its gradient summed like a norm.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from deepspeed.runtime.zero import register_external_parameter
from torch import Tensor, nn

from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_gather_sequence, copy_to_tp_region, own_tokens
from hf_autotp.parallel.linear import ShardedLinear
from hf_autotp.parallel.matmul.pack import Adapter, Adapters, Pack
from hf_autotp.parallel.vocabulary import VocabParallelLayer
from hf_autotp.sharding.forwards import Replacement
from hf_autotp.sharding.peft import layers_behind


def add_adapters(pack: Pack, slots: Sequence[Any]) -> bool:
    """Gives a pack the active adapters of its layers' slots, and tells whether they can share its matmuls.

    A slot is None where a layer has no adapter.
    """
    adapters, settings, outputs, ranks, dtype = [], set(), slice(0, 0), slice(0, 0), pack.weights[0].dtype
    for slot, size in zip(slots, pack.sizes, strict=True):
        outputs = slice(outputs.stop, outputs.stop + size)
        if slot is not None and (slot.merged or not _is_pefts(type(slot).forward)):
            return False
        for name in _active_in(slot):
            factors = slot.lora_A[name], slot.lora_B[name]
            if not all(type(each) is nn.Linear or isinstance(each, ShardedLinear) for each in factors):
                return False
            down, up = factors[0].weight, factors[1].weight
            ranks = slice(ranks.stop, ranks.stop + down.size(0))
            adapters.append(Adapter(down, up, outputs, ranks))
            settings.add((slot.scaling[name], _dropout_of(slot.lora_dropout[name]), down.dtype, up.dtype))
    if not adapters:
        return True
    scale, dropout, *dtypes = settings.pop()
    if settings or dropout is None or dtypes != [dtype, dtype]:
        return False
    pack.adapters = Adapters(adapters, outputs.stop, scale, dropout)
    return True


@cache
def _is_pefts(forward: Any) -> bool:
    """Tells whether no library has patched LoRA's forward. Its name does not tell: wrappers copy that."""
    return getattr(forward, "__globals__", {}).get("__name__", "").startswith("peft.")


def _active_in(slot: Any) -> list[str]:
    if slot is None or slot.disable_adapters:
        return []
    return [name for name in slot.active_adapters if name in slot.scaling]


def _dropout_of(module: nn.Module) -> float | None:
    """Returns the share of its input that a module drops now, or None if it is of an unknown kind or drops all."""
    if type(module) is nn.Dropout and module.p < 1:
        return module.p if module.training else 0
    return 0 if type(module) is nn.Identity else None


class ColumnAdapterForward(Replacement):
    """The forward of LoRA around a column-parallel layer. A block's gathered input may bring the result with it."""

    def __init__(self, module: Any, group: Group) -> None:
        self.module, self.group = module, group

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        projection = getattr(hidden, "projections", {}).pop(self.module, None)
        if projection is None:
            return self._run_peft(hidden, *args, **kwargs)
        return self.module.base_layer.pooling_copies(projection)

    @torch.compiler.disable
    def _run_peft(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        adapter, take_shard, gather = self.module, partial(self._take_shard, hidden), partial(self._gather, hidden)
        with ExitStack() as hooks:
            for name, down in adapter.lora_A.items():
                hooks.enter_context(adapter.lora_dropout[name].register_forward_pre_hook(take_shard, prepend=True))
                hooks.enter_context(down.register_forward_hook(gather, prepend=True))
            return type(adapter).forward(adapter, hidden, *args, **kwargs)

    def _take_shard(self, full: Any, dropout: nn.Module, args: tuple[Tensor]) -> Tensor:
        if args[0].shape != full.shape:
            raise RefusalError("adapter_names does not work with autotp_size above 1. Choose one with set_adapter.")
        return full.shard if hasattr(full, "shard") else own_tokens(args[0], self.group)

    def _gather(self, full: Tensor, down: nn.Module, args: object, shard: Tensor) -> Tensor:
        return all_gather_sequence(shard, (*full.shape[:-1], shard.size(-1)), self.group)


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
