"""ZeRO-3: each rank of a DP group keeps a flat partition of every parameter, which is its TP rank's shard if split."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hf_autotp import _upstream
from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import lookup
from hf_autotp.mesh import Mesh


def has_partitions(model: nn.Module) -> bool:
    return any(map(_upstream.is_partitioned, model.parameters()))


def loaded_dtype(model: Any) -> torch.dtype | None:
    """The type that the model was asked for in. `zero.Init` widens it to fp32 if its config names no other."""
    dtype = getattr(model, "dtype", None)
    if dtype == torch.float32 and has_partitions(model):
        return getattr(getattr(model, "config", None), "dtype", None) or dtype
    return dtype


def held_values(tensor: Tensor) -> Tensor:
    """What this rank keeps of a parameter between its uses."""
    return _upstream.partition_of(tensor) if _upstream.is_partitioned(tensor) else tensor.detach()


def join_partitions(parameter: Any) -> Tensor:
    """A copy of the parameter's values, which leaves ZeRO's own gathering and prefetching undisturbed."""
    return partition_reader(parameter)()


def partition_reader(parameter: Any) -> Callable[[], Tensor]:
    """`join_partitions` for later, when the parameter may have become something else. Its whole group must call it."""
    mine, group = _upstream.partition_of(parameter), parameter.ds_process_group
    shape, device = parameter.ds_shape, parameter.device

    def read() -> Tensor:
        padded = mine.new_empty(len(mine) * dist.get_world_size(group), device=device)
        _upstream.all_gather_into(padded, mine.to(device), group=group)
        return padded[: shape.numel()].view(shape)

    return read


def make_partitioner(config: Config, dtype: torch.dtype, mesh: Mesh) -> Callable[[nn.Parameter], None]:
    group = _upstream.deepspeed_groups(mesh.tp.size)[1] if mesh.tp.size > 1 else dist.group.WORLD
    asked = lookup(config, "zero_optimization.zero_hpz_partition_size") or 1
    if mesh.dp.size % (size := min(asked, mesh.dp.size)):
        raise ValueError(f"zero_hpz_partition_size is {asked}. It must divide the job's {mesh.dp.size} replicas.")
    return _upstream.partitioner(config, dtype, group, _hpz_group(size, mesh.tp.size) if asked > 1 else None)


@cache
def _hpz_group(size: int, tp_size: int) -> dist.ProcessGroup:
    """Neighbours in a DP group. DeepSpeed would take neighbours in the job, which hold different TP shards."""
    ranks = range(dist.get_world_size())
    dp_groups = [ranks[first::tp_size] for first in range(tp_size)]
    members = [list(group[start : start + size]) for group in dp_groups for start in range(0, len(group), size)]
    return dist.new_subgroups_by_enumeration(members)[0]
