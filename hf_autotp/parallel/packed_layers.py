"""Finds those of a block's layers that can share a matmul, and makes their pack for each call."""

from typing import Any

import torch
from torch import Tensor

from hf_autotp._upstream import is_partitioned
from hf_autotp.mesh import Group
from hf_autotp.parallel.fp8 import is_in_fp8
from hf_autotp.parallel.linear import ShardedLinear
from hf_autotp.parallel.lora import add_adapters
from hf_autotp.parallel.matmul.pack import Pack
from hf_autotp.sharding.peft import is_lora


class PackedLayers:
    """The layers of a block that can share a matmul: its row, or the columns that read its input."""

    def __init__(self, slots: list[Any], group: Group) -> None:
        bases = {slot: slot.base_layer if is_lora(slot) else slot for slot in slots}
        self.slots = [
            slot for slot, base in bases.items() if isinstance(base, ShardedLinear) and not base.is_transposed
        ]
        self.bases = [bases[slot] for slot in self.slots]
        self.is_adapted = self.slots != self.bases
        self._adapters = [slot if is_lora(slot) else None for slot in self.slots]
        self.features = sum(base.spec.total for base in self.bases) // group.size

    def pack(self) -> Pack | None:
        """Returns the layers without their adapters, or None if they have to be called."""
        weights = [base.weight for base in self.bases]
        # ZeRO-3 has a weight at hand only inside its own module's forward and backward.
        if not weights or is_partitioned(weights[0]):
            return None
        return Pack(weights, [base.bias for base in self.bases], self.features, is_in_fp8(self.bases[0]))

    def whole_pack(self, inputs: Tensor) -> Pack | None:
        """Returns the layers with their adapters, or None if they have to be called."""
        if (pack := self.pack()) is None or torch.is_autocast_enabled(inputs.device.type):
            return None
        return pack if not self.is_adapted or add_adapters(pack, self._adapters) else None

    def further_pack(self) -> Pack:
        """Returns another pack like one that `whole_pack` has given."""
        pack = self.pack()
        assert pack is not None
        add_adapters(pack, self._adapters)
        return pack
