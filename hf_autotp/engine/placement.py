"""Brings a model's values to the ranks, one parameter at a time, each rank keeping only its own part."""

import warnings
from bisect import bisect
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from hf_autotp import _upstream
from hf_autotp.compressed import Compressed
from hf_autotp.deferred import Deferred, Values, is_unread, placeholder
from hf_autotp.engine.zero3 import partition_reader
from hf_autotp.four_bit.placing import Packer, retype_packed
from hf_autotp.four_bit.slots import Slot
from hf_autotp.mesh import Mesh
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.progress import showing_progress
from hf_autotp.sharding.quantization import is_params4bit


class Placer:
    """Takes the values out of `model`, whose layers can then be sharded by their shapes alone, until `fill`."""

    def __init__(self, model: nn.Module, mesh: Mesh, four_bit_slots: Iterable[Slot]) -> None:
        self._model, self._mesh = model, mesh
        self._were_sharded = set(shardings_of(model))
        self._unread = _unread_everywhere(model, mesh)
        self._packers = {packer.blank: packer for packer in map(Packer, four_bit_slots)}
        self._were_partitioned = set(filter(_upstream.is_partitioned, model.parameters()))
        for parameter in filter(is_params4bit, model.parameters()):  # without TP they stay bitsandbytes' own
            if isinstance(parameter, Deferred):
                self._unread.discard(parameter)
                parameter.promised.device = mesh.device
                parameter.become(parameter.promised.load())
        plain = (each for each in model.parameters() if each not in self._packers and not isinstance(each, Compressed))
        self._values = {parameter: _take_values(parameter) for parameter in plain}

    def fill(
        self, dtype: torch.dtype, kept: Collection[Tensor], partition: Callable[[nn.Parameter], None] | None
    ) -> None:
        """Gives each parameter its values, in `dtype` or, if it is among the `kept`, in fp32."""
        retype_packed(self._model, dtype)
        shardings, types = shardings_of(self._model), {each: _type_of(each, dtype, kept) for each in self._values}
        # Their room is taken first. Between the tensors of a conversion, they would keep the heap from shrinking.
        roomed = self._unread.intersection(self._values) if partition is None else set()
        for parameter in filter(roomed.__contains__, self._values):
            parameter.data = torch.empty(parameter.shape, dtype=types[parameter], device=self._mesh.device)
        total = sum(each.nbytes for each in self._values) + sum(each.numel() // 2 for each in self._packers)
        with showing_progress("Loading shards", total) as advance:
            while self._packers:
                blank, packer = self._packers.popitem()
                advance(blank.numel() // 2)
                spec = shardings[blank].spec if blank in shardings else None
                packer.fill(spec, dtype, self._mesh, is_same_everywhere=packer.weight in self._unread)
            for parameter in list(self._values):
                advance(parameter.nbytes)
                is_cut = parameter in shardings and parameter not in self._were_sharded
                cut = partial(shardings[parameter].spec.cut, rank=self._mesh.tp.rank) if is_cut else None
                if parameter in roomed:
                    self._values.pop(parameter)[0].read_into(parameter.data, cut or _whole)
                else:
                    parameter.data = self._read(parameter, cut).to(types[parameter])
                if partition is not None:
                    partition(parameter)
        self._model.to(self._mesh.device)  # its buffers

    def _read(self, parameter: nn.Parameter, cut: Callable[[Tensor], Tensor] | None) -> Tensor:
        values, shape = self._values.pop(parameter)
        mesh = self._mesh
        if parameter in self._unread and mesh.dp.rank > 0:  # ZeRO-3 hands out the first replica's values
            return torch.empty(parameter.shape, dtype=values.dtype, device=mesh.device)
        if parameter in self._unread or parameter in self._were_sharded or parameter in self._were_partitioned:
            return values.read(mesh.device, cut or _whole)
        # The first rank's values win: over a new head that was drawn from another seed, say.
        full = torch.empty(shape, dtype=values.dtype, device=mesh.device) if mesh.rank else values.read(mesh.device)
        dist.broadcast(full, src=0)
        return full if cut is None else cut(full).clone(memory_format=torch.contiguous_format)


def _whole(full: Tensor) -> Tensor:
    return full


def _type_of(parameter: Tensor, dtype: torch.dtype, kept: Collection[Tensor]) -> torch.dtype:
    if not parameter.is_floating_point() or is_params4bit(parameter):  # whose bytes may pose as floats
        return parameter.dtype
    return torch.float32 if parameter in kept else dtype


def _unread_everywhere(model: nn.Module, mesh: Mesh) -> set[Tensor]:
    """Returns the parameters that all ranks would read from the same files or seed, so each can read its part alone."""
    unread: dict[str, Any] = {name: p for name, p in model.named_parameters() if is_unread(p)}
    seeds = {name: parameter.promised.seed for name, parameter in unread.items()}
    origins = mesh.all_gather((getattr(model, "name_or_path", None), seeds))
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


_WORTH_A_WARNING = 2**30  # bytes, for a model that did not come from files


def warn_of_full_load(model: nn.Module, ranks: int) -> None:
    """Warns if each rank has loaded large weights that are about to be divided among `ranks` ranks."""
    total = sum(_upstream.shape_of(parameter).numel() * parameter.itemsize for parameter in model.parameters())
    threshold = total / 2 if getattr(model, "name_or_path", None) else max(total / 2, _WORTH_A_WARNING)
    if ranks > 1 and total > threshold and (held := _private_bytes(model)) > threshold:
        warnings.warn(
            f"Each rank held {_in_units(held)} of whole weights, of which it needs {_in_units(total / ranks)}. To "
            "load only that part, make the arguments first, and get the model with hf_autotp.load_model(name, args) "
            "in place of from_pretrained or from_config. Do not move the model to a GPU.",
            stacklevel=2,
        )


def _private_bytes(model: nn.Module) -> int:
    """Counts the weights' bytes, apart from those mapped from a file, which ranks share and the system can drop."""
    held = [p for p in model.parameters() if not (is_unread(p) or _upstream.is_partitioned(p))]
    edges = _file_mappings() if any(p.is_cpu for p in held) else []  # which takes a tenth of a second
    return sum(p.nbytes for p in held if not p.is_cpu or bisect(edges, p.data_ptr()) % 2 == 0)


def _file_mappings() -> list[int]:
    """Returns the addresses at which each mapped file starts and ends, in order. Only Linux tells."""
    mappings = psutil.Process().memory_maps(grouped=False) if psutil.LINUX else []
    return [int(edge, 16) for each in mappings if each.path.startswith("/") for edge in each.addr.split("-")]


def _in_units(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.2f} MiB"
