"""Brings a model's values to the ranks, one parameter at a time, each rank keeping only its own part."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from hf_autotp import _upstream
from hf_autotp.deferred import Deferred, Values, is_unread, placeholder
from hf_autotp.engine.partitions import partition_reader
from hf_autotp.mesh import Mesh
from hf_autotp.parallel.layer import Split, splits_of

PROGRESS_DELAY = 2.0  # seconds, so that a short load shows nothing


class Placer:
    """Takes the values out of `model`, whose layers can then be split by their shapes alone, until `fill`."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._model, self._mesh = model, mesh
        self._were_split = set(splits_of(model))
        self._unread = _unread_everywhere(model, mesh)
        self._were_partitioned = set(filter(_upstream.is_partitioned, model.parameters()))
        self._values = {parameter: _take_values(parameter) for parameter in model.parameters()}

    def fill(self, dtype: torch.dtype, partition: Callable[[nn.Parameter], None] | None) -> None:
        splits = splits_of(self._model)
        with self._progress_bar() as bar:
            for parameter in list(self._values):
                bar.update(parameter.nbytes)
                values = self._read(parameter, splits, is_sent_on=partition is not None)
                parameter.data = values.to(dtype) if values.is_floating_point() else values
                del values
                if partition is not None:
                    partition(parameter)
        self._model.to(self._mesh.device)  # its buffers

    def _read(self, parameter: nn.Parameter, splits: Mapping[Tensor, Split], is_sent_on: bool) -> Tensor:
        values, shape = self._values.pop(parameter)
        mesh = self._mesh
        is_cut = parameter in splits and parameter not in self._were_split
        cut = partial(splits[parameter].layout.cut, rank=mesh.tp.rank) if is_cut else lambda whole: whole
        if parameter in self._unread:
            if is_sent_on and mesh.dp.rank > 0:  # ZeRO-3 hands out the first replica's values
                return torch.empty(parameter.shape, dtype=values.dtype, device=mesh.device)
            return values.read(mesh.device, cut)
        if parameter in self._were_split or parameter in self._were_partitioned:
            return values.read(mesh.device, cut)
        if mesh.rank > 0:  # the first rank's values win: over a new head that was drawn from another seed, say
            whole = torch.empty(shape, dtype=values.dtype, device=mesh.device)
        else:
            whole = values.read(mesh.device)
        dist.broadcast(whole, src=0)
        return cut(whole).clone(memory_format=torch.contiguous_format) if is_cut else whole

    def _progress_bar(self) -> Any:
        return tqdm(
            desc="Loading shards",
            total=sum(parameter.nbytes for parameter in self._values),
            unit="B",
            unit_scale=True,
            delay=PROGRESS_DELAY,
            disable=self._mesh.rank > 0,
        )


def _unread_everywhere(model: nn.Module, mesh: Mesh) -> set[Tensor]:
    """The parameters that all ranks would read from the same files or seed, so that each can read its part alone."""
    unread: dict[str, Any] = {name: p for name, p in model.named_parameters() if is_unread(p)}
    seeds = {name: parameter.promised.seed for name, parameter in unread.items()}
    origins = mesh.collect((getattr(model, "name_or_path", None), seeds))
    return set(unread.values()) if all(origin == origins[0] for origin in origins) else set()


def _take_values(parameter: nn.Parameter) -> tuple[Values, torch.Size]:
    """Leaves a plain parameter with the shape that it has when it is not partitioned."""
    shape, dtype = _upstream.shape_of(parameter), parameter.dtype
    if isinstance(parameter, Deferred):
        values = parameter.promised
        parameter.become(placeholder(shape, dtype))
    elif _upstream.is_partitioned(parameter):
        values = Values(partition_reader(parameter), dtype)
        _upstream.forget_partition(parameter)
        parameter.data = placeholder(shape, dtype)
    else:
        values = Values(parameter.data.detach, dtype)
    return values, shape
