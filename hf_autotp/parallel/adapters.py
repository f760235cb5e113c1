"""LoRA around a block's column layers. PEFT's own forward runs, on other tokens than it is given.

    column:  shard [1, T/n, H] -> dropout -> A -> gather [T, r] -> B, cut by rows -> this rank's output features
    row:     this rank's input features -> dropout -> A, cut by columns -> B -> its term of the block's sum

So each token has one dropout mask, as in one process, and no rank keeps the block's whole input for backward. The row
needs nothing here: B is linear, so it may come before the sum. The uncut matrix gets its gradient summed like a norm.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hf_autotp.mesh import Group
from hf_autotp.parallel.entry import Entry, enter_block


class ShardedAdapters:
    """Hooks for one block. They must be added after its `BlockBoundary`."""

    def __init__(self, block: nn.Module, adapters: list[Any], group: Group) -> None:
        self.group, self.shape = group, torch.Size()
        self.shard: Tensor | None = None
        block.register_forward_pre_hook(self.note_input)
        block.register_forward_hook(self.forget_input, always_call=True)  # a checkpoint's replay ends by raising
        for adapter in adapters:
            for name, down in adapter.lora_A.items():
                adapter.lora_dropout[name].register_forward_pre_hook(self.take_shard)
                down.register_forward_hook(self.gather)

    def note_input(self, block: nn.Module, args: tuple[Any, ...]) -> None:
        self.shard, self.shape = args[0].shard, args[0].shape

    def forget_input(self, block: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self.shard = None

    def take_shard(self, dropout: nn.Module, args: tuple[Any, ...]) -> Tensor | None:
        if args[0].shape != self.shape:
            raise ValueError("adapter_names does not work with autotp_size above 1. Choose one with set_adapter.")
        return self.shard

    def gather(self, down: nn.Module, args: tuple[Any, ...], shard: Tensor) -> Tensor:
        return enter_block(shard, [], Entry((*self.shape[:-1], shard.size(-1)), self.group))
