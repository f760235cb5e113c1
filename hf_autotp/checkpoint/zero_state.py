"""Reads the flat buffers in ZeRO's state dict, live or in a checkpoint. `engine/buffers.py` has their layout."""

from collections.abc import Mapping, Sequence
from math import ceil, prod
from typing import Any

from deepspeed.checkpoint import constants as keys
from torch import Tensor

from hf_autotp.engine.buffers import Fragment, overlap, partition_fragment
from hf_autotp.errors import RefusalError

MASTER_WEIGHTS = "master weights"  # in place of the name of one of the optimizer's states
Shapes = Mapping[str, Sequence[int]]  # of the TP shards in one buffer, in their order


class ZeroState:
    """Reads what `optimizer.state_dict()` gives."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.entries = entries
        self.is_stage_3 = keys.FP32_FLAT_GROUPS in entries
        self._masters_key = keys.FP32_FLAT_GROUPS if self.is_stage_3 else keys.SINGLE_PARTITION_OF_FP32_GROUPS
        self._inner_key = keys.OPTIMIZER_STATE_DICT if self.is_stage_3 else keys.BASE_OPTIMIZER_STATE
        self.masters: list[Tensor] = entries[self._masters_key]
        self.states: dict[int, dict[str, Any]] = entries[self._inner_key]["state"]  # by buffer
        self.groups: list[dict[str, Any]] = entries[self._inner_key]["param_groups"]

    def group_of(self, buffer: int) -> int:
        return next(index for index, group in enumerate(self.groups) if buffer in group["params"])

    def tensor(self, key: str, buffer: int) -> Tensor:
        return (self.masters[buffer] if key == MASTER_WEIGHTS else self.states[buffer][key]).detach()

    def fragments(self, shapes: Shapes, buffer: int, size: int, dp_rank: int, dp_size: int) -> dict[str, Fragment]:
        """Finds where each weight lies in a DP rank's buffer.

        `size` is the buffer's length before the last ranks' padding is dropped.
        """
        gaps = self.entries.get(keys.PARAM_ALIGNMENT_PADDINGS)
        fragments, start = {}, 0
        for index, (name, shape) in enumerate(shapes.items()):
            if self.is_stage_3:
                in_partition, in_shard = partition_fragment(prod(shape), dp_rank, dp_size)
                fragments[name] = Fragment(slice(start, start + in_partition.stop), in_shard)
                start += ceil(prod(shape) / dp_size)
            else:
                fragments[name] = overlap(
                    range(dp_rank * size, (dp_rank + 1) * size), range(start, start + prod(shape))
                )
                start += prod(shape) + (gaps[buffer][index] if gaps else 0)
        if self.is_stage_3 and start != size:
            raise RefusalError("its weights were not all partitioned over the same ranks, as zero.Init does under TP")
        return fragments

    def replaced(self, masters: list[Tensor], states: dict[int, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
        return self.entries | {self._masters_key: masters, self._inner_key: {"state": states, "param_groups": groups}}
