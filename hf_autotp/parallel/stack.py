"""The way into and out of a stack of sharded layers, which gives its caller full results."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import gather_from_tp_region
from hf_autotp.parallel.hooks import Call, Hooks
from hf_autotp.sharding.parts import Attention, Block
from hf_autotp.sharding.stacks import Stack


class StackBoundary(ABC):
    """Adds the hooks around a stack. A subclass says how the ranks communicate at each of its parts."""

    def __init__(self, stack: Stack, group: Group, hooks: Hooks) -> None:
        self.group, self.hooks, self.sequence_parallel = group, hooks, stack.capabilities.sequence_parallel
        queries = [part.heads.query for part in stack.parts if isinstance(part, Attention)]
        self.heads = {spec.sizes: spec for spec in queries}
        self.has_shards = self.returns_tuple = False
        hooks.before(stack.model, self.start, with_kwargs=True)
        hooks.after(stack.model, self.finish)

    @abstractmethod
    def add_block(self, block: Block) -> None:
        """Adds the collectives at both ends of an attention or MLP block."""

    @abstractmethod
    def enter_experts(self, tensor: Tensor) -> Tensor:
        """Returns what the experts read, from the tokens, their experts' numbers or their routing weights."""

    @abstractmethod
    def leave_experts(self, part: Tensor) -> Tensor:
        """Sums the ranks' terms of the experts' output."""

    def start(self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        self.group.barrier(f"run the model on {input_shape(args, kwargs)} tokens")
        gives_attentions = bool(kwargs.get("output_attentions") or model.config.output_attentions)
        self.has_shards = self.sequence_parallel or gives_attentions
        self.returns_tuple = kwargs.get("return_dict", model.config.return_dict) is False
        return args, ({**kwargs, "return_dict": True} if self.has_shards and self.returns_tuple else kwargs)

    def finish(self, model: nn.Module, args: tuple[Any, ...], outputs: Any) -> Any:
        if not (self.has_shards and isinstance(outputs, ModelOutput)):
            return outputs
        self.gather_outputs(outputs)
        return outputs.to_tuple() if self.returns_tuple else outputs

    def gather_outputs(self, outputs: ModelOutput) -> None:
        for key in ("attentions", "cross_attentions"):
            if outputs.get(key):
                outputs[key] = tuple(map(self._gather_heads, outputs[key]))

    def _gather_heads(self, weights: Tensor | None) -> Tensor | None:
        """Gathers [rows, heads, queries, keys], which are full already if their module was not sharded by heads."""
        if weights is None or (spec := self.heads.get(tuple(self.group.all_gather(weights.size(1))))) is None:
            return weights
        return gather_from_tp_region(weights, spec.along(1), self.group)


def input_shape(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int] | None:
    """Returns the rows and the positions of a stack's call."""
    inputs = [*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
    return next((list(tensor.shape[:2]) for tensor in inputs if isinstance(tensor, Tensor)), None)
