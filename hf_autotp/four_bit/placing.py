"""Takes the 4-bit weights out of a model that is about to be sharded, and then gives each rank its part of them."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from hf_autotp.deferred import is_unread, placeholder, values_of
from hf_autotp.four_bit.packing import Packed, as_parameter, stacked
from hf_autotp.four_bit.slots import Slot
from hf_autotp.mesh import Mesh
from hf_autotp.sharding.quantization import is_params4bit, unpacked_shape
from hf_autotp.sharding.spec import ShardSpec


class Packer:
    """Holds one weight, in whose place its module has a plain one with no values until `fill`.

    A layer of bitsandbytes' becomes an `nn.Linear`, so the rest of the package needs to know no other.
    """

    def __init__(self, slot: Slot) -> None:
        self.slot, self.weight = slot, slot.weight
        if is_params4bit(self.weight):
            slot.module.state_dict()  # which undoes the repacking that an evaluation on a CPU may have brought
            slot.module.__class__ = nn.Linear
            del slot.module.quant_state
        self.blank = nn.Parameter(placeholder(unpacked_shape(self.weight), torch.float32), requires_grad=False)
        setattr(slot.module, slot.name, self.blank)

    def fill(self, spec: ShardSpec | None, dtype: torch.dtype, mesh: Mesh, is_same_everywhere: bool) -> None:
        """Gives the module this rank's shard. Unless all ranks have the same weight, the first rank's counts."""
        own, of_matrix = range(len(self.blank)), None
        if spec is not None and (spec.dim, self.blank.ndim) == (0, 3):  # experts that are dealt
            own = spec.spans[mesh.tp.rank]
        elif spec is not None:
            of_matrix = spec.along(spec.dim - (self.blank.ndim - 2))
        shards = []
        for index, matrix in enumerate(quantized_matrices(self.weight, self.slot, mesh.device)):
            for tensor in () if is_same_everywhere else (matrix.codes, matrix.scales):
                dist.broadcast(tensor, src=0)
            if index in own:
                shards.append(matrix.cut(of_matrix, mesh.tp.rank))
        weight = as_parameter(shards[0] if self.blank.ndim == 2 else stacked(shards), dtype)
        vars(weight).update(vars(self.blank))  # DeepSpeed's marks
        setattr(self.slot.module, self.slot.name, weight)


def quantized_matrices(weight: Any, slot: Slot, device: torch.device) -> Iterator[Packed]:
    """Yields a whole weight in 4 bits, on `device`. Each of a mixture's experts is quantized as a layer of its own."""
    if is_params4bit(weight):
        weight = weight.promised.quantize(device) if is_unread(weight) else weight.to(device)
        yield Packed.of(weight.data, weight.quant_state)
        return
    full = weight.promised.source() if is_unread(weight) else values_of(weight)
    for matrix in full.reshape(-1, *full.shape[-2:]):
        yield Packed.quantized(matrix.to(device, weight.dtype), slot.config)


def retype_packed(model: nn.Module, dtype: torch.dtype) -> None:
    """Has the packed weights of a model that is sharded already expand to `dtype`."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if hasattr(weight, "packed") and weight.dtype != dtype:
                retyped = as_parameter(weight.packed, dtype)
                vars(retyped).update(vars(weight) | vars(retyped))
                setattr(module, name, retyped)
