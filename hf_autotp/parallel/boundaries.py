"""The two ends of a block in a stack whose ranks each hold a share of the tokens."""

from typing import Any, Protocol

import torch
from torch import nn

from hf_autotp._upstream import has_last_word, is_bare, is_partitioned
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import copy_to_tp_region, reduce_scatter_to_sequence_region
from hf_autotp.parallel.fused_ops import SwiGluForward, has_fused_rope
from hf_autotp.parallel.gated_mlp import fusable_weights, gated_mlp
from hf_autotp.parallel.linear import ColumnParallelLinear
from hf_autotp.parallel.lora import ShardedAdapters
from hf_autotp.parallel.matmul import Entry, all_gather_linear
from hf_autotp.parallel.stack import Call
from hf_autotp.sharding.parts import Block
from hf_autotp.sharding.peft import is_lora


class TokenSplit(Protocol):
    group: Group
    shape: torch.Size  # of the whole hidden states that are passing through the stack


def add_boundary(block: Block, layer: nn.Module, stack: TokenSplit, is_cross: bool) -> None:
    kind = RopeAttentionBoundary if has_fused_rope(block.owner) else BlockBoundary
    (SwiGluMlpBoundary if isinstance(block.owner.forward, SwiGluForward) else kind)(block, layer, stack, is_cross)


class BlockBoundary:
    """Hooks that give an attention or MLP block all the tokens, and give each rank its share of the block's sum."""

    def __init__(self, block: Block, layer: nn.Module, stack: TokenSplit, is_cross: bool) -> None:
        self.layer, self.stack, self.group = layer, stack, stack.group
        self.needs_rows = block.heads is not None
        # Cross-attention's first layer makes the queries. The others read the encoder's whole output.
        readers = [slot for slot in block.entries[: 1 if is_cross else None] if slot in block.columns]
        bases: Any = (slot.base_layer if is_lora(slot) else slot for slot in readers)
        self.columns = [base for base in bases if isinstance(base, ColumnParallelLinear) and not base.is_transposed]
        block.owner.register_forward_pre_hook(self.enter, with_kwargs=True)
        block.owner.register_forward_hook(self.leave)
        if adapters := list(filter(is_lora, readers)):
            ShardedAdapters(block.owner, adapters, self.group)

    def enter(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        shard = args[0] if args else kwargs.pop("hidden_states")
        # An MLP treats each token alike, so one long row with the padding left in will do.
        shape = self.stack.shape if self.needs_rows else (1, shard.size(1) * self.group.size, shard.size(2))
        # A checkpointed layer keeps its activations only from its replay to its backward pass.
        keeps_full_input = getattr(self.layer, "gradient_checkpointing", False)
        # ZeRO-3 has a weight at hand only inside its own module's forward and backward.
        columns = [column for column in self.columns if not is_partitioned(column.weight)]
        if kwargs.get("key_value_states") is not None:
            kwargs["key_value_states"] = copy_to_tp_region(kwargs["key_value_states"], self.group)
        entry = Entry(shape, self.group, keeps_full_input, self.take_tables(block, columns, kwargs))
        return (all_gather_linear(shard, columns, entry), *args[1:]), kwargs

    def take_tables(self, block: Any, columns: list[ColumnParallelLinear], kwargs: dict[str, Any]) -> Any:
        """Those of the rotary embedding, if `all_gather_linear` is to apply it in the block's place."""
        return None

    def leave(self, block: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        is_tuple = isinstance(output, tuple)
        shard = reduce_scatter_to_sequence_region(output[0] if is_tuple else output, self.group)
        return (shard, *output[1:]) if is_tuple else shard


class RopeAttentionBoundary(BlockBoundary):
    """Has the queries and keys turned where they are made, unless something needs them as they were."""

    def __init__(self, block: Block, layer: nn.Module, stack: TokenSplit, is_cross: bool) -> None:
        super().__init__(block, layer, stack, is_cross)
        self.forward, self.has_norms = block.owner.forward, hasattr(block.owner, "q_norm")

    def take_tables(self, block: Any, columns: list[ColumnParallelLinear], kwargs: dict[str, Any]) -> Any:
        tables = kwargs.get("position_embeddings")
        if self.has_norms or tables is None or tables[0].size(-1) != block.head_dim:
            return None
        if block.forward is not self.forward or not has_last_word(self.enter, block):
            return None
        if columns[:2] != [block.q_proj, block.k_proj] or not all(map(is_bare, columns[:2])):
            return None
        kwargs["position_embeddings"] = None, None
        return tables


class SwiGluMlpBoundary(BlockBoundary):
    """Where it can, it leaves the gather and the scatter to `gated_mlp`."""

    def __init__(self, block: Block, layer: nn.Module, stack: TokenSplit, is_cross: bool) -> None:
        super().__init__(block, layer, stack, is_cross)
        self.forward: Any = block.owner.forward  # which Liger may yet replace

    def enter(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        # A checkpoint's replay skips the last matmul and the scatter, which it could not within one function.
        is_checkpointed = getattr(self.layer, "gradient_checkpointing", False)
        weights = fusable_weights(block) if block.forward is self.forward and not is_checkpointed else None
        self.forward.fused = weights and (lambda shard: gated_mlp(shard, self.group, *weights))
        return (args, kwargs) if weights else super().enter(block, args, kwargs)

    def leave(self, block: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return output if self.forward.fused else super().leave(block, args, output)
