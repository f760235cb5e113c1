"""The two ends of a block under sequence parallelism: an all-gather before it, and a reduce-scatter after its row.

A fused block leaves out the calls of its row and its adapters, and runs their matmuls beside the collectives. Those are
then other collectives, so a block is fused only if no rank has a hook that needs the calls.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_autotp._upstream import is_last_pre_hook, version_of
from hf_autotp.kernels.variants import Rope
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import (
    all_gather_sequence,
    copy_to_tp_region,
    own_tokens,
    reduce_scatter_to_sequence_region,
)
from hf_autotp.parallel.fused_ops import ROTATED, FusedMlp, FusedNorm, FusedRope, is_checkpointed, is_plain
from hf_autotp.parallel.hooks import Call, Hooks
from hf_autotp.parallel.lora import ColumnAdapterForward
from hf_autotp.parallel.matmul import pieces
from hf_autotp.parallel.matmul.ends import Source
from hf_autotp.parallel.matmul.long_rows import columns_in_pieces, glu_mlp_in_pieces, row_in_pieces
from hf_autotp.parallel.matmul.pack import Pack
from hf_autotp.parallel.matmul.sequence import Gather, all_gather_linear, glu_mlp, linear_reduce_scatter
from hf_autotp.parallel.packed_layers import PackedLayers
from hf_autotp.parallel.scattered import Scattered
from hf_autotp.sharding.forwards import Replacement
from hf_autotp.sharding.parts import Block, Mixer, Mlp
from hf_autotp.sharding.peft import is_lora

_CROSS_ATTENTION = re.compile("EncDec|cross|encoder_attn")


@dataclass
class Tokens:
    """The batch that a stack is running, whose tokens a TP group has divided."""

    group: Group
    shape: torch.Size = field(default_factory=torch.Size)  # rows and positions
    blocks: list["BlockBoundary"] = field(default_factory=list)
    fused: Collection["BlockBoundary"] = ()  # for this batch
    is_observed: bool = False  # by a script's hook on some rank, which may read a tensor there alone
    features: int = 0  # a rank's, of all the blocks' columns and rows

    def shape_of(self, shard: Tensor) -> tuple[int, ...]:
        """Returns the shape of the full tensor."""
        return *self.shape, shard.size(-1)

    def sizes_of_a_block(self, tokens: int, width: int) -> pieces.Sizes:
        """Returns those of the mean block, so that all of a stack's blocks keep their inputs or none does."""
        return pieces.Sizes(tokens, width, self.features // len(self.blocks), self.group.size)

    def goes_in_pieces(self, layer: nn.Module, width: int) -> bool:
        """Tells whether a layer is to hold no whole [T, H]. One that keeps all its activations has room for that."""
        saves_memory = is_checkpointed(layer) or not torch.is_grad_enabled()
        return saves_memory and not self.is_observed and pieces.is_long_row(self.shape.numel(), width)

    @torch.compiler.disable
    def agree_on_fused_blocks(self) -> None:
        """Fuses the blocks that no rank has hooked, since a logger may hook one rank's alone."""
        are_hooked = self.group.any([*(not block.may_fuse() for block in self.blocks), False])
        self.fused = {block for block, is_hooked in zip(self.blocks, are_hooked, strict=False) if not is_hooked}

    def is_shard(self, tensor: Tensor) -> bool:
        return tensor.shape[:-1] == (1, -(-self.shape.numel() // self.group.size))

    def restore_at(self, output: Tensor) -> None:
        """Puts this batch back when backward replays a layer: one of another shape may run before."""
        if output.requires_grad:
            output.register_hook(partial(self._restore, self.shape, self.fused, self.is_observed))

    def _restore(self, shape: torch.Size, fused: Collection["BlockBoundary"], is_observed: bool, _: Tensor) -> None:
        self.shape, self.fused, self.is_observed = shape, fused, is_observed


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
    boundary = kind(block, block.entries[:1] if _CROSS_ATTENTION.search(name) else block.entries, layer, tokens, hooks)
    if (norm := _norm_before(block, layer)) is not None and boundary.columns.bases and not boundary.has_other_readers:
        norm.reader = boundary.columns.bases[0]
    tokens.blocks.append(boundary)
    tokens.features += boundary.columns.features + boundary.row.features


def _norm_before(block: Block, layer: nn.Module) -> FusedNorm | None:
    """Returns the norm that makes a block's input, by its usual name. A wrong guess would only waste a cast."""
    if not hasattr(layer, "input_layernorm") or block.module not in layer.children():
        return None
    names = ["pre_feedforward_layernorm", "post_attention_layernorm"] if isinstance(block, Mlp) else ["input_layernorm"]
    forward = next((getattr(layer, name).forward for name in names if hasattr(layer, name)), None)
    return forward if isinstance(forward, FusedNorm) else None


class BlockBoundary:
    """Gives a block all the tokens, and each rank its own tokens of the block's sum.

    The sum comes right after the row layer, since dropout may follow that inside the block.
    """

    def __init__(self, block: Block, entries: list[nn.Module], layer: nn.Module, tokens: Tokens, hooks: Hooks) -> None:
        self.module, self.layer, self.tokens, self.group = block.module, layer, tokens, tokens.group
        self.forward: Any = block.module.forward  # which Liger may yet replace
        self.needs_rows = not isinstance(block, Mlp)
        readers = [slot for slot in entries if slot in block.columns]
        scales_input = hasattr(block.module, "ssm_in_multiplier")  # so the columns get another tensor
        self.columns = PackedLayers([] if scales_input else readers, self.group)
        self.row = PackedLayers([block.row], self.group)
        self.skipped = [part for slot in (block.row, *filter(is_lora, readers)) for part in _called_by(slot)]
        self.has_other_readers = entries != block.entries or block.has_other_readers
        self.is_summed = False  # whether the row's running call has made the sum itself
        hooks.before(block.module, self.enter, with_kwargs=True)
        hooks.after(block.row, self.leave)
        if self.row.slots:
            block.row.forward = _RowForward(block.row, self)
        for adapter in filter(is_lora, readers):
            adapter.forward = ColumnAdapterForward(adapter, self.group)

    def may_fuse(self) -> bool:
        """Tells whether nothing on this rank needs the calls that a fused block leaves out."""
        leave = self.leave
        return all(is_plain(module, leave) for module in self.skipped)

    def enter(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if kwargs.get("key_value_states") is not None:
            kwargs["key_value_states"] = copy_to_tp_region(kwargs["key_value_states"], self.group)
        shard = args[0] if args else kwargs.pop("hidden_states")
        return (self.gather(block, shard, kwargs), *args[1:]), kwargs

    @torch.compiler.disable
    def gather(self, block: nn.Module, shard: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """Returns the full input. It carries the shard as `.shard`, and layers' outputs in the dict `.projections`."""
        # An MLP treats each token alike, so one long row with the padding left in will do.
        padded = *shard.shape[:-2], shard.size(-2) * self.group.size, shard.size(-1)
        shape = self.tokens.shape_of(shard) if self.needs_rows else padded
        shard, layers, pack = shard if shard.ndim == 3 else shard[None], self.columns.slots, None
        in_pieces = self.tokens.goes_in_pieces(self.layer, shard.size(2)) and not self.has_other_readers
        if (self.columns.is_adapted or in_pieces) and self in self.tokens.fused:
            pack = self.columns.whole_pack(shard)
        if pack is not None and in_pieces:
            return self._gather_in_pieces(shard, shape)
        if pack is None:
            layers, pack = self.columns.bases, self.columns.pack()
        if pack is None:
            full: Any = all_gather_sequence(shard, shape, self.group)
        else:
            gather = Gather(shape, self.group, self.take_rope(block, layers, kwargs), not self.has_other_readers)
            full, *projections = all_gather_linear(shard, self.source_of(shard), pack, gather)
            full.projections = dict(zip(layers, projections, strict=True))
        full.shard = shard
        return full

    def _gather_in_pieces(self, shard: Tensor, shape: Sequence[int]) -> Tensor:
        """Returns what `gather` does, with the layers' outputs but none of the other ranks' tokens."""
        full: Any = Scattered.of(shard, shape, self.group, feeds_shards=True)
        projections = columns_in_pieces(shard, self.source_of(shard), self.columns.further_pack, shape, self.group)
        full.shard, full.projections = shard, dict(zip(self.columns.slots, projections, strict=True))
        return full

    def source_of(self, shard: Tensor) -> Source:
        """Decides what backward is to keep of the block's input."""
        _, tokens, width = shard.shape
        # A checkpointed layer keeps its activations only from its replay to its backward pass.
        has_room = is_checkpointed(self.layer) or self.tokens.sizes_of_a_block(tokens, width).suits_keeping
        if has_room and not self.tokens.goes_in_pieces(self.layer, width):
            return Source(shard, keeps_full=True)
        source = getattr(shard, "source", None)
        if source is None or tokens * width <= pieces.REMADE_ABOVE:
            return Source(shard)
        is_as_made = version_of(shard) == 0 and not torch.is_autocast_enabled(shard.device.type)
        return source if is_as_made else Source(shard)

    def take_rope(self, block: Any, layers: list[nn.Module], kwargs: dict[str, Any]) -> Rope | None:
        """Returns RoPE's tables, if `all_gather_linear` is to apply them in the block's place."""
        return None

    def leave(self, row: nn.Module, args: tuple[Any, ...], part: Tensor) -> Tensor | None:
        if self.is_summed:
            self.is_summed = False
            return None
        shard = reduce_scatter_to_sequence_region(part, self.group)
        return shard if part.ndim == 3 else shard[0]


def _called_by(slot: nn.Module) -> list[nn.Module]:
    return [module for module in slot.modules() if not isinstance(module, nn.ModuleDict | nn.ParameterDict)]


class _RowForward(Replacement):
    """The forward of a row's slot, which in a fused block also makes the sum."""

    def __init__(self, module: nn.Module, boundary: BlockBoundary) -> None:
        self.module, self.boundary = module, boundary

    @torch.compiler.disable
    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        boundary = self.boundary
        is_fused = boundary in boundary.tokens.fused and not (args or kwargs)
        pack = boundary.row.whole_pack(hidden) if is_fused else None
        boundary.is_summed = pack is not None
        if pack is None:
            return type(self.module).forward(self.module, hidden, *args, **kwargs)
        group, width = boundary.group, pack.sizes[0]
        if boundary.tokens.goes_in_pieces(boundary.layer, width):
            length = pieces.piece_length(-(-hidden.shape[:-1].numel() // group.size), width, group.size)
            shard = row_in_pieces(hidden, boundary.row.further_pack, length, group)
        else:
            shard = linear_reduce_scatter(hidden, pack, group)
        return shard if hidden.ndim == 3 else shard[0]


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

    def take_rope(self, block: Any, layers: list[nn.Module], kwargs: dict[str, Any]) -> Rope | None:
        if (tables := kwargs.get("position_embeddings")) is None or block.forward is not self.forward:
            return None
        if not (self.forward.may_rotate_early() and is_last_pre_hook(self.enter, block)):
            return None
        if layers[:2] != [block.q_proj, block.k_proj] or not all(map(is_plain, layers[:2])):
            return None
        rope = self.forward.formula.rope(*tables, block.head_dim)
        if rope is None or not rope.suits(self.tokens.shape):
            return None
        kwargs["position_embeddings"] = ROTATED
        return rope


class GatedMlpBoundary(BlockBoundary):
    """Leaves both collectives to `glu_mlp` where it can."""

    forward: FusedMlp

    def __init__(self, block: Block, entries: list[nn.Module], layer: nn.Module, tokens: Tokens, hooks: Hooks) -> None:
        super().__init__(block, entries, layer, tokens, hooks)
        self.columns = PackedLayers([getattr(self.module, name) for name in self.forward.formula.columns], self.group)
        self.skipped += [slot for slot in self.columns.slots if not is_lora(slot)]

    def may_fuse(self) -> bool:
        formula = self.forward.formula
        slots = [getattr(self.module, name) for name in (*formula.columns, formula.row)]
        is_in_force = vars(self.module).get("forward") is self.forward and self.forward.applies()
        return is_in_force and slots == self.columns.slots + self.row.slots and super().may_fuse()

    @torch.compiler.disable
    def enter(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        self.forward.with_collectives = None
        if args and self in self.tokens.fused:
            columns, row = self.columns.whole_pack(args[0]), self.row.whole_pack(args[0])
            if columns is not None and row is not None and not (columns.has_bias or row.has_bias):
                self.forward.with_collectives = partial(self._run, columns, row)
                return args, kwargs
        return super().enter(block, args, kwargs)

    @torch.compiler.disable
    def _run(self, columns: Pack, row: Pack, shard: Tensor) -> Tensor:
        self.forward.with_collectives = None  # the packs hold copies of the adapters
        if shard.ndim == 2:  # as a shared expert gets it
            return self._run(columns, row, shard[None])[0]
        source, activation = self.source_of(shard), self.forward.formula.activation
        if self.tokens.goes_in_pieces(self.layer, shard.size(2)):
            packs = self.columns.further_pack, self.row.further_pack
            return glu_mlp_in_pieces(shard, source, *packs, activation, self.group)
        return glu_mlp(shard, source, columns, row, activation, self.group)
