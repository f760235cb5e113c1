"""Counts what a rank's collectives would send."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode


class WireCounter(TorchDispatchMode):
    """Adds up what this rank would send under ring algorithms."""

    def __init__(self, device_type: str = "cuda") -> None:
        super().__init__()
        self.device_type, self.sent, self.collectives = device_type, 0, 0

    def __torch_dispatch__(self, op: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if str(op).startswith("c10d.") and "barrier" not in str(op):
            tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            ranks = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject))).size()
            if tensors[0].device.type == self.device_type and ranks > 1:
                full = _full_bytes(str(op), sum(tensor.nbytes for tensor in tensors), ranks)
                self.sent += round(full * (ranks - 1) / ranks)
                self.collectives += 1
        return op(*args, **(kwargs or {}))


def _full_bytes(operation: str, operand_bytes: int, ranks: int) -> float:
    """Returns the bytes that go round the ring, from those of all an operation's inputs and outputs."""
    if "allreduce" in operation:  # a reduce-scatter, and then an all-gather
        return 2 * operand_bytes
    if "allgather" in operation or "reduce_scatter" in operation:  # a full tensor and one shard of it
        return operand_bytes * ranks / (ranks + 1)
    return operand_bytes / 2 if "alltoall" in operation else operand_bytes
