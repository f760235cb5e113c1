"""A block in a stack whose ranks all hold every token. Its boundary is at its own layers, wherever those stand.

    whole input -> [entries -> this rank's heads or features -> row] -> sum

Outside, the ranks run in copies and must draw the same random numbers. Inside, each has its own.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import copy_to_tp_region, reduce_from_tp_region
from hf_autotp.rng import draw_key, reseed
from hf_autotp.sharding.parts import Block


class AllReduceBoundary:
    def __init__(self, block: Block, group: Group) -> None:
        self.group = group
        self.key: int | None = None  # of the ranks' own streams, while they are in use
        self.entered: dict[Tensor, Tensor] = {}  # so that layers with one input sum its gradient once
        for entry in block.entries:
            entry.register_forward_pre_hook(self.enter)
            entry.register_forward_hook(self.part_streams)
        block.row.register_forward_hook(self.leave, always_call=True)  # a checkpoint's replay ends by raising

    @torch.compiler.disable
    def enter(self, entry: nn.Module, args: tuple[Tensor]) -> Tensor:
        (full,) = args
        self._join_streams(full.device)  # for an adapter's dropout
        if full not in self.entered:
            self.entered[full] = copy_to_tp_region(full, self.group)
        return self.entered[full]

    @torch.compiler.disable
    def part_streams(self, entry: nn.Module, args: tuple[Tensor], output: Any) -> None:
        if entry.training:
            self.key = draw_key()
            reseed(args[0].device, self.key + 1 + self.group.rank)

    @torch.compiler.disable
    def leave(self, row: nn.Module, args: tuple[Tensor], part: Tensor | None) -> Tensor | None:
        self.entered.clear()
        self._join_streams(args[0].device)
        return None if part is None else reduce_from_tp_region(part, self.group)

    def _join_streams(self, device: torch.device) -> None:
        if self.key is not None:
            reseed(device, self.key)
            self.key = None
