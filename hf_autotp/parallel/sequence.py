"""Sequence parallelism: between blocks, each rank holds 1/TP of the tokens.

    embedding -> split -> [norm -> enter -> attention -> leave -> norm -> enter -> MLP -> leave] ... -> norm -> join

The split comes at the first layer, after masks and rotary tables have been built for whole rows.
"""

import re
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_autotp._upstream import is_partitioned
from hf_autotp.mesh import Group
from hf_autotp.parallel.adapters import ShardedAdapters
from hf_autotp.parallel.collectives import join_tokens, leave_block, split_tokens, sum_gradient
from hf_autotp.parallel.entry import enter_block
from hf_autotp.parallel.gated_mlp import fusable_weights, gated_mlp
from hf_autotp.parallel.lean_ops import GatedForward
from hf_autotp.parallel.linear import ColumnLinear
from hf_autotp.parallel.random import draw_key, stream
from hf_autotp.parallel.stack import Call, StackBoundary
from hf_autotp.plan.adapters import is_lora
from hf_autotp.plan.blocks import Block
from hf_autotp.plan.build import Stack

_CROSS_ATTENTION = re.compile("EncDec|cross|encoder_attn")


class SequenceBoundary(StackBoundary):
    """Hooks that split the tokens before a stack's first layer, and make its outputs whole again."""

    def __init__(self, stack: Stack, group: Group) -> None:
        super().__init__(stack, group)
        self.shape = torch.Size()  # of the whole hidden states
        self.whole_input: Tensor | None = None  # of the first layer, which some models put among their hidden states
        self.own_stream = ExitStack()
        stack.layers[0].register_forward_pre_hook(self.split)
        stack.model.register_forward_hook(self.close, always_call=True)
        blocks = {block.owner: block for block in stack.blocks}
        for layer in stack.layers:
            layer.register_forward_hook(self.keep_shape_for_replay)
            for name, module in layer.named_modules():
                if module in blocks:
                    kind = GatedMlpBoundary if isinstance(module.forward, GatedForward) else BlockBoundary
                    kind(blocks[module], layer, self, is_cross=bool(_CROSS_ATTENTION.search(name)))

    @torch.compiler.disable
    def split(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        whole, *others = args
        self.shape, self.whole_input = whole.shape, whole
        if layer.training and torch.is_grad_enabled():
            self.own_stream.enter_context(stream(whole.device, draw_key(), self.group.rank))
        return split_tokens(whole, self.group), *others

    def keep_shape_for_replay(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if getattr(layer, "gradient_checkpointing", False):
            self._restore_shape_at(output[0] if isinstance(output, tuple) else output)

    @torch.compiler.disable
    def _restore_shape_at(self, output: Tensor) -> None:
        """A batch of another shape may run before this one's backward pass, which replays the layer."""
        if output.requires_grad:
            output.register_hook(partial(lambda shape, gradient: setattr(self, "shape", shape), self.shape))

    @torch.compiler.disable
    def close(self, model: nn.Module, args: tuple[Any, ...], outputs: Any) -> None:
        self.own_stream.close()
        self.whole_input = None

    def join(self, outputs: Any) -> None:
        super().join(outputs)
        outputs.last_hidden_state = self._join_tokens(outputs.last_hidden_state)
        if outputs.hidden_states:
            outputs.hidden_states = tuple(map(self._join_tokens, outputs.hidden_states))
        if routed := outputs.get("router_logits"):  # [T/n, experts], for the auxiliary loss
            tokens = self.shape[:-1].numel()
            outputs.router_logits = tuple(join_tokens(r[None], (tokens, r.size(-1)), self.group) for r in routed)

    def _join_tokens(self, shard: Tensor | None) -> Tensor | None:
        return shard if shard is None or shard is self.whole_input else join_tokens(shard, self.shape, self.group)


class BlockBoundary:
    """Hooks that give an attention or MLP block all the tokens, and give each rank its share of the block's sum."""

    def __init__(self, block: Block, layer: nn.Module, stack: SequenceBoundary, is_cross: bool) -> None:
        self.layer, self.stack, self.group = layer, stack, stack.group
        self.needs_rows = block.heads is not None
        # Cross-attention's first layer makes the queries. The others read the encoder's whole output.
        readers = [slot for slot in block.entries[: 1 if is_cross else None] if slot in block.columns]
        bases: Any = (slot.base_layer if is_lora(slot) else slot for slot in readers)
        self.columns = [base for base in bases if isinstance(base, ColumnLinear) and not base.is_transposed]
        block.owner.register_forward_pre_hook(self.enter, with_kwargs=True)
        block.owner.register_forward_hook(self.leave)
        if adapters := list(filter(is_lora, readers)):
            ShardedAdapters(block.owner, adapters, self.group)

    def enter(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        shard = args[0] if args else kwargs.pop("hidden_states")
        # An MLP treats each token alike, so one long row with the padding left in will do.
        shape = self.stack.shape if self.needs_rows else (1, shard.size(1) * self.group.size, shard.size(2))
        # A checkpointed layer keeps its activations only from its replay to its backward pass.
        keep_whole = getattr(self.layer, "gradient_checkpointing", False)
        # ZeRO-3 has a weight at hand only inside its own module's forward and backward.
        columns = [column for column in self.columns if not is_partitioned(column.weight)]
        if kwargs.get("key_value_states") is not None:
            kwargs["key_value_states"] = sum_gradient(kwargs["key_value_states"], self.group)
        return (enter_block(shard, shape, columns, self.group, keep_whole), *args[1:]), kwargs

    def leave(self, block: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        is_tuple = isinstance(output, tuple)
        shard = leave_block(output[0] if is_tuple else output, self.group)
        return (shard, *output[1:]) if is_tuple else shard


class GatedMlpBoundary(BlockBoundary):
    """Where it can, it leaves the gather and the scatter to `gated_mlp`."""

    def __init__(self, block: Block, layer: nn.Module, stack: SequenceBoundary, is_cross: bool) -> None:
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
