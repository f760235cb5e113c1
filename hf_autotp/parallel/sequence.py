"""Sequence parallelism: between blocks, each rank holds 1/TP of the tokens.

    embedding -> scatter -> [norm -> all-gather -> block -> reduce-scatter] ... -> norm -> gather

The scatter comes at the first layer, after masks and RoPE's tables have been built for full rows.
"""

import re
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from hf_autotp._upstream import is_bare, is_last_pre_hook, is_partitioned
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import (
    all_gather,
    copy_to_tp_region,
    gather_from_sequence_region,
    reduce_scatter_to_sequence_region,
    scatter_to_sequence_region,
)
from hf_autotp.parallel.fused_ops import SwiGluForward, has_fused_rope, swiglu_weights
from hf_autotp.parallel.hooks import Call, Hooks
from hf_autotp.parallel.linear import ColumnParallelLinear
from hf_autotp.parallel.lora import ShardedAdapters
from hf_autotp.parallel.matmul import Gather, all_gather_linear, swiglu_mlp
from hf_autotp.parallel.stack import StackBoundary
from hf_autotp.rng import draw_key, fork_rng
from hf_autotp.sharding.parts import Attention, Block
from hf_autotp.sharding.peft import is_lora, layers_behind
from hf_autotp.sharding.plan import Stack

_CROSS_ATTENTION = re.compile("EncDec|cross|encoder_attn")


class SequenceBoundary(StackBoundary):
    """Scatters the tokens before a stack's first layer, and gathers its outputs."""

    def __init__(self, stack: Stack, group: Group, hooks: Hooks) -> None:
        super().__init__(stack, group, hooks)
        self.shape = torch.Size()  # of the full hidden states
        self.full_input: Tensor | None = None  # of the first layer, which some models put among their hidden states
        self.own_rng = ExitStack()
        self.places = {module: (layer, name) for layer in stack.layers for name, module in layer.named_modules()}
        hooks.before(stack.layers[0], self.scatter)
        hooks.after(stack.model, self.close, always_call=True)
        for layer in stack.layers:
            hooks.after(layer, self.keep_shape_for_replay)

    def add_block(self, block: Block) -> None:
        layer, name = self.places[block.module]
        is_cross = _CROSS_ATTENTION.search(name) is not None
        if isinstance(block.module.forward, SwiGluForward):
            SwiGluMlpBoundary(block, layer, self, is_cross)
        elif has_fused_rope(block.module):
            RopeAttentionBoundary(block, layer, self, is_cross)
        else:
            BlockBoundary(block, layer, self, is_cross)

    def enter_experts(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return all_gather(tensor, self.group).flatten(0, 1)
        return all_gather_linear(tensor[None], [], Gather((len(tensor) * self.group.size, tensor.size(1)), self.group))

    def leave_experts(self, part: Tensor) -> Tensor:
        return reduce_scatter_to_sequence_region(part, self.group)[0]

    @torch.compiler.disable
    def scatter(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        full, *others = args
        self.shape, self.full_input = full.shape, full
        if layer.training and torch.is_grad_enabled():
            self.own_rng.enter_context(fork_rng(full.device, draw_key(), self.group.rank))
        return scatter_to_sequence_region(full, self.group), *others

    def keep_shape_for_replay(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if _is_checkpointed(layer):
            self._restore_shape_at(output[0] if isinstance(output, tuple) else output)

    @torch.compiler.disable
    def _restore_shape_at(self, output: Tensor) -> None:
        """Puts this batch's shape back when backward replays the layer: one of another shape may run before."""
        if output.requires_grad:
            output.register_hook(partial(self._set_shape, self.shape))

    def _set_shape(self, shape: torch.Size, gradient: Tensor) -> None:
        self.shape = shape

    @torch.compiler.disable
    def close(self, model: nn.Module, args: tuple[Any, ...], outputs: Any) -> None:
        self.own_rng.close()
        self.full_input = None

    def gather_outputs(self, outputs: ModelOutput) -> None:
        super().gather_outputs(outputs)
        outputs.last_hidden_state = self._gather_tokens(outputs.last_hidden_state)
        if outputs.hidden_states:
            outputs.hidden_states = tuple(map(self._gather_tokens, outputs.hidden_states))
        if routed := outputs.get("router_logits"):  # [T/n, experts], for the auxiliary loss
            tokens = self.shape[:-1].numel()
            outputs.router_logits = tuple(
                gather_from_sequence_region(logits[None], (tokens, logits.size(-1)), self.group) for logits in routed
            )

    def _gather_tokens(self, shard: Tensor | None) -> Tensor | None:
        if shard is None or shard is self.full_input:
            return shard
        return gather_from_sequence_region(shard, self.shape, self.group)


class BlockBoundary:
    """Gives an attention or MLP block all the tokens, and each rank its own tokens of the block's sum."""

    def __init__(self, block: Block, layer: nn.Module, stack: SequenceBoundary, is_cross: bool) -> None:
        self.layer, self.stack, self.group = layer, stack, stack.group
        self.forward: Any = block.module.forward  # which Liger may yet replace
        self.needs_rows = isinstance(block, Attention)
        # Cross-attention's first layer makes the queries. The others read the encoder's full output.
        entries = block.entries[:1] if is_cross else block.entries
        readers = [slot for slot in entries if slot in block.columns]
        bases = [layers_behind(slot, 0)[0] if is_lora(slot) else slot for slot in readers]
        self.columns = [base for base in bases if isinstance(base, ColumnParallelLinear) and not base.is_transposed]
        stack.hooks.before(block.module, self.enter, with_kwargs=True)
        stack.hooks.after(block.module, self.leave)
        if adapters := list(filter(is_lora, readers)):
            ShardedAdapters(block.module, adapters, self.group, stack.hooks)

    def enter(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        shard = args[0] if args else kwargs.pop("hidden_states")
        # An MLP treats each token alike, so one long row with the padding left in will do.
        shape = self.stack.shape if self.needs_rows else (1, shard.size(1) * self.group.size, shard.size(2))
        # ZeRO-3 has a weight at hand only inside its own module's forward and backward.
        columns = [column for column in self.columns if not is_partitioned(column.weight)]
        if kwargs.get("key_value_states") is not None:
            kwargs["key_value_states"] = copy_to_tp_region(kwargs["key_value_states"], self.group)
        # A checkpointed layer keeps its activations only from its replay to its backward pass.
        gather = Gather(shape, self.group, _is_checkpointed(self.layer), self.take_rope(block, columns, kwargs))
        return (all_gather_linear(shard, columns, gather), *args[1:]), kwargs

    def take_rope(
        self, block: nn.Module, columns: list[ColumnParallelLinear], kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor] | None:
        """Returns RoPE's tables, if `all_gather_linear` is to apply them in the block's place."""
        return None

    def leave(self, block: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        is_tuple = isinstance(output, tuple)
        shard = reduce_scatter_to_sequence_region(output[0] if is_tuple else output, self.group)
        return (shard, *output[1:]) if is_tuple else shard


class RopeAttentionBoundary(BlockBoundary):
    """Has the queries and keys rotated where they are made, unless something needs them as they were."""

    def __init__(self, block: Block, layer: nn.Module, stack: SequenceBoundary, is_cross: bool) -> None:
        super().__init__(block, layer, stack, is_cross)
        self.has_norms = hasattr(block.module, "q_norm")

    def take_rope(
        self, block: nn.Module, columns: list[ColumnParallelLinear], kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor] | None:
        tables = kwargs.get("position_embeddings")
        if self.has_norms or tables is None or tables[0].size(-1) != block.head_dim:
            return None
        if block.forward is not self.forward or not is_last_pre_hook(self.enter, block):
            return None
        if columns[:2] != [block.q_proj, block.k_proj] or not all(map(is_bare, columns[:2])):
            return None
        kwargs["position_embeddings"] = None, None  # for which `rotate` does nothing
        return tables


class SwiGluMlpBoundary(BlockBoundary):
    """Leaves both collectives to `swiglu_mlp` where it can."""

    def enter(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        # A checkpoint's replay skips the last matmul and the reduce-scatter, which it could not within one function.
        may_fuse = block.forward is self.forward and not _is_checkpointed(self.layer)
        if may_fuse and (weights := swiglu_weights(block)) is not None:
            self.forward.fused = lambda shard: swiglu_mlp(shard, self.group, *weights)
            return args, kwargs
        self.forward.fused = None
        return super().enter(block, args, kwargs)

    def leave(self, block: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return super().leave(block, args, output) if self.forward.fused is None else output


def _is_checkpointed(layer: nn.Module) -> bool:
    return getattr(layer, "gradient_checkpointing", False)
