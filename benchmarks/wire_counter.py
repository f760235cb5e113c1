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
        if str(op).startswith("c10d.") and any(kind in str(op) for kind in ("reduce", "allgather")):
            tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            ranks = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject))).size()
            # An all-reduce sends its tensor twice. The others list one whole tensor and one share of it.
            whole = sum(tensor.nbytes for tensor in tensors) * (2 if "allreduce" in str(op) else ranks / (ranks + 1))
            if tensors[0].device.type == self.device_type and ranks > 1:
                self.sent += round(whole * (ranks - 1) / ranks)
                self.collectives += 1
        return op(*args, **(kwargs or {}))
