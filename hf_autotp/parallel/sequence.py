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

from hf_autotp.mesh import Group
from hf_autotp.parallel.boundaries import add_boundary
from hf_autotp.parallel.collectives import gather_from_sequence_region, scatter_to_sequence_region
from hf_autotp.parallel.stack import StackBoundary
from hf_autotp.rng import draw_key, fork_rng
from hf_autotp.sharding.plan import Stack

_CROSS_ATTENTION = re.compile("EncDec|cross|encoder_attn")


class SequenceBoundary(StackBoundary):
    """Hooks that split the tokens before a stack's first layer, and make its outputs whole again."""

    def __init__(self, stack: Stack, group: Group) -> None:
        super().__init__(stack, group)
        self.shape = torch.Size()  # of the whole hidden states
        self.full_input: Tensor | None = None  # of the first layer, which some models put among their hidden states
        self.own_stream = ExitStack()
        stack.layers[0].register_forward_pre_hook(self.split)
        stack.model.register_forward_hook(self.close, always_call=True)
        blocks = {block.owner: block for block in stack.blocks}
        for layer in stack.layers:
            layer.register_forward_hook(self.keep_shape_for_replay)
            for name, module in layer.named_modules():
                if module in blocks:
                    add_boundary(blocks[module], layer, self, is_cross=bool(_CROSS_ATTENTION.search(name)))

    @torch.compiler.disable
    def split(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        full, *others = args
        self.shape, self.full_input = full.shape, full
        if layer.training and torch.is_grad_enabled():
            self.own_stream.enter_context(fork_rng(full.device, draw_key(), self.group.rank))
        return scatter_to_sequence_region(full, self.group), *others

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
        self.full_input = None

    def join(self, outputs: Any) -> None:
        super().join(outputs)
        outputs.last_hidden_state = self._join_tokens(outputs.last_hidden_state)
        if outputs.hidden_states:
            outputs.hidden_states = tuple(map(self._join_tokens, outputs.hidden_states))
        if routed := outputs.get("router_logits"):  # [T/n, experts], for the auxiliary loss
            tokens = self.shape[:-1].numel()
            outputs.router_logits = tuple(
                gather_from_sequence_region(r[None], (tokens, r.size(-1)), self.group) for r in routed
            )

    def _join_tokens(self, shard: Tensor | None) -> Tensor | None:
        return (
            shard
            if shard is None or shard is self.full_input
            else gather_from_sequence_region(shard, self.shape, self.group)
        )
