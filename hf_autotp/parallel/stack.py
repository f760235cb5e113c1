"""The way into and out of a stack of split layers. To its caller it gives whole results."""

from typing import Any

from torch import Tensor, nn

from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import gather_from_tp_region
from hf_autotp.sharding.plan import Stack

Call = tuple[tuple[Any, ...], dict[str, Any]]


class StackBoundary:
    def __init__(self, stack: Stack, group: Group) -> None:
        self.group, self.sequence_parallel = group, stack.sequence_parallel
        self.heads = {block.heads.query.sizes: block.heads.query for block in stack.blocks if block.heads}
        self.has_shards = self.returns_tuple = False
        stack.model.register_forward_pre_hook(self.start, with_kwargs=True)
        stack.model.register_forward_hook(self.finish)

    def start(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        inputs = [*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
        shape = next((list(tensor.shape[:2]) for tensor in inputs if isinstance(tensor, Tensor)), None)
        self.group.barrier(f"run the model on {shape} tokens")
        self.has_shards = bool(
            self.sequence_parallel or kwargs.get("output_attentions") or model.config.output_attentions
        )
        self.returns_tuple = kwargs.get("return_dict", model.config.return_dict) is False
        return args, ({**kwargs, "return_dict": True} if self.has_shards else kwargs)

    def finish(self, model: nn.Module, args: tuple[Any, ...], outputs: Any) -> Any:
        if not self.has_shards:
            return outputs
        self.join(outputs)
        return outputs.to_tuple() if self.returns_tuple else outputs

    def join(self, outputs: Any) -> None:
        for key in ("attentions", "cross_attentions"):
            if outputs.get(key):
                outputs[key] = tuple(map(self._join_heads, outputs[key]))

    def _join_heads(self, weights: Tensor | None) -> Tensor | None:
        """[rows, heads, queries, keys], which are whole already if their module was not split by heads."""
        if weights is None or (spec := self.heads.get(tuple(self.group.all_gather(weights.size(1))))) is None:
            return weights
        return gather_from_tp_region(weights, spec.along(1), self.group)
