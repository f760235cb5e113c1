"""Sequence parallelism: between blocks, each rank holds 1/TP of the tokens.

    embedding -> scatter -> [norm -> all-gather -> block -> reduce-scatter] ... -> norm -> gather

The scatter comes at the first layer, after masks and RoPE's tables have been built for full rows. On a long row,
the embedding and the final norm give tensors that stay scattered unless something reads them.
"""

import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from hf_autotp._upstream import is_in_backward
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import (
    all_gather_rows,
    all_gather_sequence,
    gather_from_sequence_region,
    reduce_scatter_to_sequence_region,
    scatter_to_sequence_region,
)
from hf_autotp.parallel.fused_ops import FusedNorm, is_checkpointed
from hf_autotp.parallel.hooks import Call, Hooks
from hf_autotp.parallel.matmul.pieces import is_long_row
from hf_autotp.parallel.scattered import Scattered, is_feeding_head, shard_of, whole
from hf_autotp.parallel.sequence_blocks import Tokens, add_block_boundary
from hf_autotp.parallel.stack import StackBoundary, input_shape
from hf_autotp.parallel.vocabulary import VocabParallelEmbedding
from hf_autotp.rng import draw_key, fork_rng
from hf_autotp.sharding.families import family_of
from hf_autotp.sharding.obstacles import find_hook
from hf_autotp.sharding.parts import Block
from hf_autotp.sharding.stacks import Stack
from hf_autotp.sharding.survey import features_of

_HIDDEN = "hidden_states"
_BY_TOKEN = "per_layer_input"  # a further argument of a layer, [rows, positions, features]


class SequenceBoundary(StackBoundary):
    """Scatters the tokens before a stack's first layer, and gathers them after its final norm or its last layer.

    One of those that a script calls by itself takes and gives all tokens.
    """

    def __init__(self, stack: Stack, group: Group, hooks: Hooks) -> None:
        super().__init__(stack, group, hooks)
        self.tokens = Tokens(group)
        self.first, self.last, self.final_norm = stack.layers[0], stack.sequence_region[-1], stack.final_norm
        self.is_running = False  # whether the stack's own forward is
        self.first_was_alone = False  # at its last call, which a replay cannot tell from its input
        self.gathers = False  # whether the layer that is running has to
        self.full_tensors: list[Tensor] = []  # at the two ends, which a model may put among its hidden states
        self.own_rng = ExitStack()
        self.places = {module: (layer, name) for layer in stack.layers for name, module in layer.named_modules()}
        self.width = features_of(stack.blocks[0].row, dim=0)
        self.embeddings = [each for each in stack.model.modules() if isinstance(each, VocabParallelEmbedding)]
        hooks.after(stack.model, self.close, always_call=True)
        for module in stack.sequence_region:
            hooks.before(module, self.enter, with_kwargs=True)
            hooks.after(module, self.leave, always_call=True)  # a checkpoint's replay ends by raising
            if _BY_TOKEN in (names := list(inspect.signature(module.forward).parameters)):
                hooks.before(module, partial(self.scatter_further_input, names.index(_BY_TOKEN)), with_kwargs=True)
        for child in (child for layer in stack.layers for child in layer.children()):
            if isinstance(child.forward, FusedNorm):
                child.forward.names_source = True
        if family_of(stack.model).sequence_parallel is None:  # so a script may not expect it
            self.unchecked = stack.layers
            hooks.before(stack.model, self.warn_of_hooks)
        for name, method in _steps_between_layers(stack.model).items():
            setattr(stack.model, name, partial(self.run_on_all_tokens, method))

    def add_block(self, block: Block) -> None:
        add_block_boundary(block, *self.places[block.module], self.tokens, self.hooks)

    def enter_experts(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return all_gather_rows(tensor, self.group)
        *rows, tokens, width = tensor.shape  # DBRX hands over [1, T/n, H]
        return all_gather_sequence(
            tensor.reshape(1, tokens, width), (*rows, tokens * self.group.size, width), self.group
        )

    def leave_experts(self, part: Tensor) -> Tensor:
        shard = reduce_scatter_to_sequence_region(part, self.group)
        return shard if part.ndim == 3 else shard[0]

    def start(self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        self.is_running = True
        call = super().start(model, args, kwargs)
        self.tokens.agree_on_fused_blocks()
        self._prepare_for_long_rows(model, input_shape(args, kwargs))
        return call

    @torch.compiler.disable
    def _prepare_for_long_rows(self, model: nn.Module, shape: list[int] | None) -> None:
        self.tokens.is_observed = in_pieces = False
        if shape is not None and is_long_row(prod(shape), self.width):
            hooked = find_hook(model, type(model).__name__, [hook.function for hook in self.hooks])
            (self.tokens.is_observed,) = self.group.any([hooked is not None])
            if hooked is not None and is_checkpointed(self.first):
                warnings.warn(
                    f"{hooked} has a hook, so each rank holds whole hidden states of {prod(shape):,} tokens. Without "
                    "it they go in pieces, which needs far less memory.",
                    stacklevel=2,
                )
            self.tokens.shape = torch.Size(shape)
            in_pieces = self.tokens.goes_in_pieces(self.first, self.width)
        for embedding in self.embeddings:
            embedding.scatters = in_pieces

    def enter(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        if self.is_running and layer is not self.first:
            self.gathers = layer is self.last
            return None
        return self._enter_region(layer, args, kwargs)

    def leave(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if self.is_running and not self.gathers and not is_checkpointed(layer):
            return None
        return self._leave_region(layer, output)

    @torch.compiler.disable
    def _enter_region(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        hidden = args[0] if args else kwargs[_HIDDEN]
        is_alone = self._is_alone(layer, hidden)
        if is_alone and layer is self.final_norm and not torch.is_grad_enabled():  # so it needs no other rank
            self.gathers = False
            return None
        if layer is self.first:
            self.first_was_alone = is_alone
        if is_alone:
            self.tokens.fused = ()
        self.gathers = is_alone or layer is self.last
        if not (is_alone or layer is self.first):
            return None
        if layer.training and (torch.is_grad_enabled() or is_checkpointed(layer)):
            self.own_rng.enter_context(fork_rng(hidden.device, draw_key(), self.group.rank))
        if self.is_running:
            self.full_tensors = [hidden]
        shard = self._scatter_tokens(hidden)
        return ((shard, *args[1:]), kwargs) if args else (args, {**kwargs, _HIDDEN: shard})

    def scatter_further_input(
        self, index: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call:
        if (full := args[index] if index < len(args) else kwargs.get(_BY_TOKEN)) is None:
            return args, kwargs
        shard = scatter_to_sequence_region(whole(full), self.group)
        if index < len(args):
            return (*args[:index], shard, *args[index + 1 :]), kwargs
        return args, {**kwargs, _BY_TOKEN: shard}

    @torch.compiler.disable
    def _leave_region(self, layer: nn.Module, output: Any) -> Any:
        if self.gathers or is_in_backward():
            self.own_rng.close()
        if output is None:
            return None
        shard = _first_of(output)
        if is_checkpointed(layer):
            self.tokens.restore_at(shard)
        if not self.gathers:
            return None
        feeds_head = self.is_running and layer is self.final_norm and is_feeding_head()
        if feeds_head and self.tokens.goes_in_pieces(self.first, self.width):
            full: Tensor = Scattered.of(shard, self.tokens.shape_of(shard), self.group)
        else:
            full = gather_from_sequence_region(shard, self.tokens.shape_of(shard), self.group)
        if self.is_running:
            self.full_tensors.append(full)
        return _with_first(output, full)

    @torch.compiler.disable
    def run_on_all_tokens(self, method: Callable[..., Any], shard: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Runs a step between two layers, such as Qwen3-VL's addition of picture features, on whole rows."""
        if len(self.full_tensors) != 1:  # it comes before the first layer or after the last
            return method(shard, *args, **kwargs)
        result = method(gather_from_sequence_region(shard, self.tokens.shape_of(shard), self.group), *args, **kwargs)
        return _with_first(result, self._scatter_tokens(_first_of(result)))

    @torch.compiler.disable
    def warn_of_hooks(self, model: nn.Module, args: tuple[Any, ...]) -> None:
        """Warns, at the first training pass, of a hook that a script has added since the plan was made."""
        if not (model.training and self.unchecked):
            return
        layers, self.unchecked = self.unchecked, []
        ours = [hook.function for hook in self.hooks]
        if any(find_hook(layer, "", ours) is not None for layer in layers):
            warnings.warn(
                f"A layer of {type(model).__name__} has been given a hook, which sees only this rank's tokens. Add it "
                "before you make the Trainer, and the model goes without sequence parallelism.",
                stacklevel=2,
            )

    @torch.compiler.disable
    def close(self, model: nn.Module, args: tuple[Any, ...], outputs: Any) -> None:
        self.own_rng.close()
        self.is_running, self.full_tensors = False, []
        for embedding in self.embeddings:
            embedding.scatters = False

    def gather_outputs(self, outputs: ModelOutput) -> None:
        super().gather_outputs(outputs)
        if hidden_states := outputs.get(_HIDDEN):
            outputs[_HIDDEN] = tuple(map(self._gather_hidden_states, hidden_states))
        if routed := outputs.get("router_logits"):  # for the auxiliary loss
            outputs["router_logits"] = tuple(map(self._gather_router_logits, routed))

    def _is_alone(self, layer: nn.Module, hidden: Tensor) -> bool:
        """Tells whether a script has called the layer itself, also where backward replays that call."""
        if not is_in_backward():
            return not self.is_running
        return self.first_was_alone if layer is self.first else not self.tokens.is_shard(hidden)

    def _scatter_tokens(self, full: Tensor) -> Tensor:
        self.tokens.shape = full.shape[:-1]
        shard = shard_of(full, self.group)
        return scatter_to_sequence_region(whole(full), self.group) if shard is None else shard

    def _gather_hidden_states(self, states: Tensor | None) -> Tensor | None:
        if states is None:
            return None
        if not self.tokens.is_shard(states) or any(states is full for full in self.full_tensors):
            return whole(states)
        return gather_from_sequence_region(states, self.tokens.shape_of(states), self.group)

    def _gather_router_logits(self, logits: Tensor) -> Tensor:
        """Gathers [T/n, experts] or [1, T/n, experts]."""
        if logits.ndim == 3:
            return gather_from_sequence_region(logits, self.tokens.shape_of(logits), self.group)
        return gather_from_sequence_region(logits[None], (self.tokens.shape.numel(), logits.size(-1)), self.group)


def _steps_between_layers(model: nn.Module) -> dict[str, Callable[..., Any]]:
    """Returns the methods that a stack's forward hands its hidden states to."""
    called = inspect.unwrap(type(model).forward).__code__.co_names
    methods = {name: getattr(model, name) for name in called if inspect.isfunction(getattr(type(model), name, None))}
    return {name: each for name, each in methods.items() if list(inspect.signature(each).parameters)[:1] == [_HIDDEN]}


def _first_of(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple | list) else output


def _with_first(output: Any, first: Tensor) -> Any:
    return type(output)([first, *output[1:]]) if isinstance(output, tuple | list) else first
