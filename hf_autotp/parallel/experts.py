"""A mixture's fused experts. Each rank has a slice of every expert, and a copy of the router."""

from typing import Any

from torch import Tensor

from hf_autotp.overrides import shadowed
from hf_autotp.parallel.collectives import all_gather, leave_block, sum_gradient, sum_parts
from hf_autotp.parallel.entry import Entry, enter_block
from hf_autotp.parallel.layer import PlannedLayer
from hf_autotp.parallel.linear import on_first_rank


class SplitExperts(PlannedLayer):
    """The boundary is in hooks, since a kernel library may replace `forward`."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if getattr(self, "down_proj_bias", None) is None:
            return super().forward(*args, **kwargs)
        with shadowed(self, down_proj_bias=on_first_rank(self.down_proj_bias, self.group)):
            return super().forward(*args, **kwargs)

    def add_boundary(self, splits_tokens: bool) -> None:
        """The routing weights enter the block like its input, or the router would get a part of its gradient."""
        enter = _gather if splits_tokens else _share
        leave = _scatter if splits_tokens else _sum
        self.register_forward_pre_hook(
            lambda experts, args, kwargs: (
                tuple(enter(experts, tensor) for tensor in args),
                {name: enter(experts, tensor) for name, tensor in kwargs.items()},
            ),
            with_kwargs=True,
        )
        self.register_forward_hook(leave)


def _share(experts: SplitExperts, tensor: Tensor) -> Tensor:
    return sum_gradient(tensor, experts.group) if tensor.is_floating_point() else tensor


def _sum(experts: SplitExperts, args: Any, part: Tensor) -> Tensor:
    return sum_parts(part, experts.group)


def _gather(experts: SplitExperts, shard: Tensor) -> Tensor:
    """[T/n, .] -> [T, .], for the tokens, their experts' numbers or their weights"""
    group = experts.group
    if not shard.is_floating_point():
        return all_gather(shard, group).flatten(0, 1)
    return enter_block(shard[None], [], Entry((len(shard) * group.size, shard.size(1)), group))


def _scatter(experts: SplitExperts, args: Any, part: Tensor) -> Tensor:
    return leave_block(part, experts.group)[0]
