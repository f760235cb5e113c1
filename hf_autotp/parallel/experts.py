"""A mixture's fused experts. Each rank has a slice of every expert, and a copy of the router."""

from typing import Any

from torch import Tensor

from hf_autotp.overrides import shadowed
from hf_autotp.parallel.collectives import (
    all_gather,
    copy_to_tp_region,
    reduce_from_tp_region,
    reduce_scatter_to_sequence_region,
)
from hf_autotp.parallel.layer import ShardedLayer
from hf_autotp.parallel.linear import on_first_rank
from hf_autotp.parallel.matmul import Entry, all_gather_linear


class ShardedExperts(ShardedLayer):
    """The boundary is in hooks, since a kernel library may replace `forward`."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if getattr(self, "down_proj_bias", None) is None:
            return super().forward(*args, **kwargs)
        with shadowed(self, down_proj_bias=on_first_rank(self.down_proj_bias, self.group)):
            return super().forward(*args, **kwargs)

    def add_boundary(self, sequence_parallel: bool) -> None:
        """The routing weights enter the block like its input, or the router would get a part of its gradient."""
        enter = _gather if sequence_parallel else _share
        leave = _scatter if sequence_parallel else _sum
        self.register_forward_pre_hook(
            lambda experts, args, kwargs: (
                tuple(enter(experts, tensor) for tensor in args),
                {name: enter(experts, tensor) for name, tensor in kwargs.items()},
            ),
            with_kwargs=True,
        )
        self.register_forward_hook(leave)


def _share(experts: ShardedExperts, tensor: Tensor) -> Tensor:
    return copy_to_tp_region(tensor, experts.group) if tensor.is_floating_point() else tensor


def _sum(experts: ShardedExperts, args: Any, part: Tensor) -> Tensor:
    return reduce_from_tp_region(part, experts.group)


def _gather(experts: ShardedExperts, shard: Tensor) -> Tensor:
    """[T/n, .] -> [T, .], for the tokens, their experts' numbers or their weights"""
    group = experts.group
    if not shard.is_floating_point():
        return all_gather(shard, group).flatten(0, 1)
    return all_gather_linear(shard[None], [], Entry((len(shard) * group.size, shard.size(1)), group))


def _scatter(experts: ShardedExperts, args: Any, part: Tensor) -> Tensor:
    return reduce_scatter_to_sequence_region(part, experts.group)[0]
