"""Sequence parallelism: between blocks, each rank holds 1/TP of the tokens.

    embedding -> split -> [norm -> enter -> attention -> leave -> norm -> enter -> MLP -> leave] ... -> norm -> join

The split comes at the first layer, after masks and rotary tables have been built for whole rows.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from hf_autotp._upstream import is_partitioned
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import join_features, join_tokens, leave_block, split_tokens
from hf_autotp.parallel.entry import enter_block
from hf_autotp.parallel.linear import ColumnLinear
from hf_autotp.parallel.random import draw_key, stream
from hf_autotp.plan.heads import Heads

# Attention needs the batch's shape back. As a keyword of the layer it is part of what gradient checkpointing replays.
_WHOLE_SHAPE = "autotp_whole_shape"

Call = tuple[tuple[Any, ...], dict[str, Any]]


class BlockBoundary:
    """Hooks that give an attention or MLP block all the tokens, and give each rank its share of the block's sum."""

    def __init__(self, layer: nn.Module, block: nn.Module, columns: list[ColumnLinear], group: Group) -> None:
        self.layer, self.columns, self.group = layer, columns, group
        block.register_forward_pre_hook(self.enter, with_kwargs=True)
        block.register_forward_hook(self.leave)

    def enter(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        shard = args[0] if args else kwargs.pop("hidden_states")
        # An MLP treats each token alike, so one long row with the padding left in will do.
        shape = kwargs.pop(_WHOLE_SHAPE, None) or (1, shard.size(1) * self.group.size, shard.size(2))
        # A checkpointed layer keeps its activations only from its replay to its backward pass.
        keep_whole = bool(self.layer.gradient_checkpointing)
        # ZeRO-3 has a weight at hand only inside its own module's forward and backward.
        columns = [column for column in self.columns if not is_partitioned(column.weight)]
        return (enter_block(shard, shape, columns, self.group, keep_whole), *args[1:]), kwargs

    def leave(self, block: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        is_tuple = isinstance(output, tuple)
        shard = leave_block(output[0] if is_tuple else output, self.group)
        return (shard, *output[1:]) if is_tuple else shard


class StackBoundary:
    """Hooks that split the tokens before the first decoder layer, and make the backbone's outputs whole again."""

    def __init__(self, backbone: nn.Module, layers: list[nn.Module], heads: Heads, group: Group) -> None:
        self.heads, self.group = heads, group
        self.shape = torch.Size()
        self.returns_tuple = False
        self.own_stream = ExitStack()
        backbone.register_forward_pre_hook(self.start, with_kwargs=True)
        layers[0].register_forward_pre_hook(self.split)
        for layer in layers:
            layer.register_forward_pre_hook(self.pass_shape, with_kwargs=True)
        backbone.register_forward_hook(self.close_stream, always_call=True)
        backbone.register_forward_hook(self.join)

    def start(self, backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        inputs = [*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
        shape = next((list(tensor.shape[:2]) for tensor in inputs if tensor is not None), None)
        self.group.meet(f"run the model on {shape} tokens")
        self.returns_tuple = kwargs.get("return_dict", backbone.config.return_dict) is False
        return args, {**kwargs, "return_dict": True}

    @torch.compiler.disable
    def split(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        whole, *others = args
        self.shape = whole.shape
        if layer.training and torch.is_grad_enabled():
            self.own_stream.enter_context(stream(whole.device, draw_key(), self.group.rank))
        return split_tokens(whole, self.group), *others

    def pass_shape(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return args, {**kwargs, _WHOLE_SHAPE: self.shape}

    @torch.compiler.disable
    def close_stream(self, backbone: nn.Module, args: tuple[Any, ...], outputs: Any) -> None:
        self.own_stream.close()

    def join(self, backbone: nn.Module, args: tuple[Any, ...], outputs: Any) -> Any:
        outputs.last_hidden_state = self._join_tokens(outputs.last_hidden_state)
        if outputs.hidden_states:
            outputs.hidden_states = tuple(map(self._join_tokens, outputs.hidden_states))
        if outputs.attentions:
            by_head = self.heads.query.along(1)  # [rows, heads, queries, keys]
            outputs.attentions = tuple(join_features(part, by_head, self.group) for part in outputs.attentions)
        return outputs.to_tuple() if self.returns_tuple else outputs

    def _join_tokens(self, shard: Tensor | None) -> Tensor | None:
        return None if shard is None else join_tokens(shard, self.shape, self.group)
