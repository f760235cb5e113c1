"""Handles ZeRO-3's parameters: each rank of a DP group keeps a flat partition of each, or of its TP rank's shard."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from hf_autotp import _upstream
from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import lookup
from hf_autotp.engine.groups import fit_groups
from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Mesh, dp_groups
from hf_autotp.overrides import temporarily

_FOR_A_FORWARD_PASS = "zero_optimization", "tensor_parallel", "bf16", "fp16", "data_types", "torch_autocast"


def has_partitions(model: nn.Module) -> bool:
    return any(map(_upstream.is_partitioned, model.parameters()))


def loaded_dtype(model: nn.Module) -> torch.dtype | None:
    """Returns the type that the model was asked for in. `zero.Init` widens it to fp32 if its config names no other."""
    dtype = getattr(model, "dtype", None)
    if dtype == torch.float32 and has_partitions(model):
        return getattr(getattr(model, "config", None), "dtype", None) or dtype
    return dtype


def held_values(tensor: Tensor) -> Tensor:
    """Returns what this rank keeps of a parameter between its uses."""
    return _upstream.partition_of(tensor) if _upstream.is_partitioned(tensor) else tensor.detach()


def set_partition(parameter: Tensor, values: Tensor) -> None:
    """Copies this rank's part of a parameter's values to its partition, which is all that ZeRO-3 keeps."""
    group, partition = _upstream.partition_group_of(parameter), _upstream.stored_partition_of(parameter).detach()
    if partition.dtype != parameter.dtype:
        raise RefusalError("A quantized weight cannot be changed. Delete zero_quantized_nontrainable_weights.")
    own = values.detach().flatten()[group.rank() * len(partition) :][: len(partition)]
    partition[: len(own)].copy_(own)


def join_partitions(parameter: Tensor) -> Tensor:
    """Returns a copy of the parameter's values, which leaves ZeRO's own gathering and prefetching undisturbed."""
    return partition_reader(parameter)()


def partition_reader(parameter: Tensor) -> Callable[[], Tensor]:
    """Returns `join_partitions` for later, when the parameter may have become something else.

    All ranks of its group must call that.
    """
    mine, group = _upstream.partition_of(parameter), _upstream.partition_group_of(parameter)
    shape, device = _upstream.shape_of(parameter), parameter.device

    def read() -> Tensor:
        padded = mine.new_empty(len(mine) * dist.get_world_size(group), device=device)
        _upstream.all_gather_into(padded, mine.to(device), group=group)
        return padded[: shape.numel()].view(shape)

    return read


def make_partitioner(config: Config, dtype: torch.dtype, mesh: Mesh) -> Callable[[nn.Parameter], None]:
    group = _upstream.deepspeed_groups(mesh.tp.size)[1] if mesh.tp.size > 1 else dist.group.WORLD
    asked = lookup(config, "zero_optimization.zero_hpz_partition_size") or 1
    if mesh.dp.size % (size := min(asked, mesh.dp.size)):
        raise RefusalError(f"zero_hpz_partition_size is {asked}. It must divide the job's {mesh.dp.size} replicas.")
    return _upstream.partitioner(config, dtype, group, _hpz_group(size, mesh.tp.size) if asked > 1 else None)


@cache
def _hpz_group(size: int, tp_size: int) -> dist.ProcessGroup:
    """Neighbours in a DP group. DeepSpeed would take neighbours in the job, which hold different TP shards."""
    members = [
        list(group[start : start + size]) for group in dp_groups(tp_size) for start in range(0, len(group), size)
    ]
    return dist.new_subgroups_by_enumeration(members)[0]


@contextmanager
def building_engine(mesh: Mesh) -> Iterator[None]:
    """Surrounds each making of an engine, so that all ranks of a TP group make as many of ZeRO-3's sub-groups.

    ZeRO-3 groups parameters by their sizes, and then sums each group's gradient norm over the TP group. Ranks with
    uneven shards would make different numbers of groups, and hang. So all go by the largest shard.
    """

    def group_alike(make_groups: Callable[[], Any], parameters: list[Any]) -> Any:
        sizes = mesh.tp.all_gather([parameter.partition_numel() for parameter in parameters])
        with ExitStack() as stack:
            for parameter, each in zip(parameters, zip(*sizes, strict=True), strict=True):
                stack.enter_context(temporarily(parameter, partition_numel=partial(max, each)))
            return make_groups()

    with (
        _upstream.allowing_another_engine(),
        _upstream.around_sub_groups(group_alike),
        _upstream.before_zero(fit_groups),
    ):
        yield


def start_standby_engine(model: nn.Module, mesh: Mesh, config: Config) -> deepspeed.DeepSpeedEngine:
    """Returns an engine with no optimizer, which gathers a partitioned model's weights until it is trained."""
    settings = {key: config[key] for key in _FOR_A_FORWARD_PASS if key in config}
    with building_engine(mesh):
        engine, *_ = deepspeed.initialize(model=model, config={**settings, "train_micro_batch_size_per_gpu": 1})
    return engine
