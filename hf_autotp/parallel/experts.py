"""A mixture's fused experts. Each rank has a slice of every expert, and a replica of the router."""

from typing import Any

from torch import Tensor, nn

from hf_autotp.overrides import shadowed
from hf_autotp.parallel.hooks import Call
from hf_autotp.parallel.layer import ShardedLayer
from hf_autotp.parallel.linear import on_first_rank
from hf_autotp.parallel.stack import StackBoundary


class ShardedExperts(ShardedLayer):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if getattr(self, "down_proj_bias", None) is None:
            return super().forward(*args, **kwargs)
        with shadowed(self, down_proj_bias=on_first_rank(self.down_proj_bias, self.group)):
            return super().forward(*args, **kwargs)


class ExpertsBoundary:
    """Adds the experts' collectives as hooks, since a kernel library may replace their `forward`."""

    def __init__(self, experts: nn.Module, stack: StackBoundary) -> None:
        self.stack = stack
        stack.hooks.before(experts, self.enter, with_kwargs=True)
        stack.hooks.after(experts, self.leave)

    def enter(self, experts: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Call:
        # The routing weights enter like the tokens, or the router would get only a part of its gradient.
        enter = self.stack.enter_experts
        return tuple(map(enter, args)), {name: enter(tensor) for name, tensor in kwargs.items()}

    def leave(self, experts: nn.Module, args: tuple[Tensor, ...], part: Tensor) -> Tensor:
        return self.stack.leave_experts(part)
