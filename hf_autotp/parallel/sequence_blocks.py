"""The two ends of a block under sequence parallelism: an all-gather before it, and a reduce-scatter after its row."""

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_autotp._upstream import is_bare, is_last_pre_hook, is_partitioned
from hf_autotp.kernels.variants import Rope
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import copy_to_tp_region, own_tokens, reduce_scatter_to_sequence_region
from hf_autotp.parallel.fused_ops import ROTATED, FusedMlp, FusedRope, is_checkpointed
from hf_autotp.parallel.hooks import Call, Hooks
from hf_autotp.parallel.linear import ColumnParallelLinear
from hf_autotp.parallel.lora import ShardedAdapters
from hf_autotp.parallel.matmul import Gather, all_gather_linear, glu_mlp
from hf_autotp.sharding.parts import Block, Mixer, Mlp
from hf_autotp.sharding.peft import is_lora, layers_behind

_CROSS_ATTENTION = re.compile("EncDec|cross|encoder_attn")


@dataclass
class Tokens:
    """The batch that a stack is running, whose tokens a TP group has divided."""

    group: Group
    shape: torch.Size = field(default_factory=torch.Size)  # rows and positions

    def shape_of(self, shard: Tensor) -> tuple[int, ...]:
        """Returns the shape of the full tensor."""
        return *self.shape, shard.size(-1)

    def is_shard(self, tensor: Tensor) -> bool:
        return tensor.shape[:-1] == (1, -(-self.shape.numel() // self.group.size))

    def restore_at(self, output: Tensor) -> None:
        """Puts this batch's shape back when backward replays a layer: one of another shape may run before."""
        if output.requires_grad:
            output.register_hook(partial(self._set_shape, self.shape))

    def _set_shape(self, shape: torch.Size, gradient: Tensor) -> None:
        self.shape = shape


def add_block_boundary(block: Block, layer: nn.Module, name: str, tokens: Tokens, hooks: Hooks) -> None:
    """Adds the hooks of a block that has `name` in `layer`."""
    forward, kind = block.module.forward, BlockBoundary
    if isinstance(block, Mixer):
        kind = MixerBoundary
    elif isinstance(forward, FusedMlp):
        kind = GatedMlpBoundary
    elif isinstance(forward, FusedRope) and forward.formula.reads_projections:
        kind = RopeAttentionBoundary
    # Cross-attention's first layer makes the queries. The others read the encoder's full output.
    kind(block, block.entries[:1] if _CROSS_ATTENTION.search(name) else block.entries, layer, tokens, hooks)


class BlockBoundary:
    """Gives a block all the tokens, and each rank its own tokens of the block's sum.

    The sum comes right after the row layer, since dropout may follow that inside the block.
    """

    def __init__(self, block: Block, entries: list[nn.Module], layer: nn.Module, tokens: Tokens, hooks: Hooks) -> None:
        self.layer, self.tokens, self.group = layer, tokens, tokens.group
        self.forward: Any = block.module.forward  # which Liger may yet replace
        self.needs_rows = not isinstance(block, Mlp)
        readers = [slot for slot in entries if slot in block.columns]
        bases = [layers_behind(slot, 0)[0] if is_lora(slot) else slot for slot in readers]
        self.columns = [base for base in bases if isinstance(base, ColumnParallelLinear) and not base.is_transposed]
        if hasattr(block.module, "ssm_in_multiplier"):  # it scales its input, so the columns get another tensor
            self.columns = []
        hooks.before(block.module, self.enter, with_kwargs=True)
        hooks.after(block.row, self.leave)
        if adapters := list(filter(is_lora, readers)):
            ShardedAdapters(block.module, adapters, self.group, hooks)

    def enter(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if kwargs.get("key_value_states") is not None:
            kwargs["key_value_states"] = copy_to_tp_region(kwargs["key_value_states"], self.group)
        shard = args[0] if args else kwargs.pop("hidden_states")
        return (self.gather(block, shard, kwargs), *args[1:]), kwargs

    def gather(self, block: nn.Module, shard: Tensor, kwargs: dict[str, Any]) -> Tensor:
        # An MLP treats each token alike, so one long row with the padding left in will do.
        padded = *shard.shape[:-2], shard.size(-2) * self.group.size, shard.size(-1)
        shape = self.tokens.shape_of(shard) if self.needs_rows else padded
        # ZeRO-3 has a weight at hand only inside its own module's forward and backward.
        columns = [column for column in self.columns if not is_partitioned(column.weight)]
        # A checkpointed layer keeps its activations only from its replay to its backward pass.
        gather = Gather(shape, self.group, is_checkpointed(self.layer), self.take_rope(block, columns, kwargs))
        return all_gather_linear(shard if shard.ndim == 3 else shard[None], columns, gather)

    def take_rope(self, block: Any, columns: list[ColumnParallelLinear], kwargs: dict[str, Any]) -> Rope | None:
        """Returns RoPE's tables, if `all_gather_linear` is to apply them in the block's place."""
        return None

    def leave(self, row: nn.Module, args: tuple[Any, ...], part: Tensor) -> Tensor:
        shard = reduce_scatter_to_sequence_region(part, self.group)
        return shard if part.ndim == 3 else shard[0]


class MixerBoundary(BlockBoundary):
    """Zeroes the padding before the gather. Inside the mixer, the full input would be copied for that and kept."""

    def gather(self, block: nn.Module, shard: Tensor, kwargs: dict[str, Any]) -> Tensor:
        mask = kwargs.get("attention_mask")
        if mask is None or mask.shape != self.tokens.shape:
            return super().gather(block, shard, kwargs)
        full: Any = super().gather(block, shard * own_tokens(mask[..., None].to(shard.dtype), self.group), kwargs)
        full.zeroed_by = mask
        return full


class RopeAttentionBoundary(BlockBoundary):
    """Has the queries and keys rotated where they are made, unless something needs them as they were."""

    def take_rope(self, block: Any, columns: list[ColumnParallelLinear], kwargs: dict[str, Any]) -> Rope | None:
        if (tables := kwargs.get("position_embeddings")) is None or block.forward is not self.forward:
            return None
        if not (self.forward.may_rotate_early() and is_last_pre_hook(self.enter, block)):
            return None
        if columns[:2] != [block.q_proj, block.k_proj] or not all(map(is_bare, columns[:2])):
            return None
        rope = self.forward.formula.rope(*tables, block.head_dim)
        if rope is None or not rope.suits(self.tokens.shape):
            return None
        kwargs["position_embeddings"] = ROTATED
        return rope


class GatedMlpBoundary(BlockBoundary):
    """Leaves both collectives to `glu_mlp` where it can."""

    forward: FusedMlp

    def enter(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        self.forward.with_collectives = None
        is_in_force = vars(block).get("forward") is self.forward
        if args and is_in_force and (weights := self.forward.sharded_weights(self.leave)) is not None:
            self.forward.with_collectives = partial(self._run, weights)
            return args, kwargs
        return super().enter(block, args, kwargs)

    def _run(self, weights: list[Tensor], shard: Tensor) -> Tensor:
        if shard.ndim == 2:  # as a shared expert gets it
            return self._run(weights, shard[None])[0]
        return glu_mlp(shard, self.group, self.forward.formula.activation, *weights)
