"""Tensor parallelism without sequence parallelism: every rank holds every token, and each block ends in an all-reduce.

    full input -> [column layers -> this rank's heads or features -> row layer] -> all-reduce

Outside a block, the ranks compute the same and must draw the same random numbers. Inside, each draws its own.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import copy_to_tp_region, reduce_from_tp_region
from hf_autotp.parallel.hooks import Hooks
from hf_autotp.parallel.stack import StackBoundary
from hf_autotp.rng import draw_key, reseed
from hf_autotp.sharding.parts import Block


class AllReduceBoundary(StackBoundary):
    def add_block(self, block: Block) -> None:
        _TpRegion(block, self.group, self.hooks)

    def enter_experts(self, tensor: Tensor) -> Tensor:
        return copy_to_tp_region(tensor, self.group) if tensor.is_floating_point() else tensor

    def leave_experts(self, part: Tensor) -> Tensor:
        return reduce_from_tp_region(part, self.group)


class _TpRegion:
    """Adds a block's hooks to its own linear layers, wherever in the model those stand."""

    def __init__(self, block: Block, group: Group, hooks: Hooks) -> None:
        self.group = group
        self.key: int | None = None  # of the ranks' own random numbers, while those are in use
        self.entered: dict[Tensor, Tensor] = {}  # so that layers with one input sum its gradient once
        for entry in block.entries:
            hooks.before(entry, self.enter)
            hooks.after(entry, self.use_own_rng)
        hooks.after(block.row, self.leave, always_call=True)  # a checkpoint's replay ends by raising

    @torch.compiler.disable
    def enter(self, entry: nn.Module, args: tuple[Tensor]) -> Tensor:
        (full,) = args
        self._use_shared_rng(full.device)  # for an adapter's dropout
        if full not in self.entered:
            self.entered[full] = copy_to_tp_region(full, self.group)
        return self.entered[full]

    @torch.compiler.disable
    def use_own_rng(self, entry: nn.Module, args: tuple[Tensor], output: Any) -> None:
        if entry.training:
            self.key = draw_key()
            reseed(args[0].device, self.key + 1 + self.group.rank)

    @torch.compiler.disable
    def leave(self, row: nn.Module, args: tuple[Tensor], part: Tensor | None) -> Tensor | None:
        self.entered.clear()
        self._use_shared_rng(args[0].device)
        return None if part is None else reduce_from_tp_region(part, self.group)

    def _use_shared_rng(self, device: torch.device) -> None:
        if self.key is not None:
            reseed(device, self.key)
            self.key = None
