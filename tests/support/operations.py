"""Counts operations as they are called. The profiler would not do: it can lose events on a busy machine."""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Recorder(TorchDispatchMode):
    """Sees what reaches the kernels, forward and backward."""

    def __init__(self):
        super().__init__()
        self.operations, self.collectives, self.shapes = Counter(), Counter(), set()
        self.stored = set()  # the shapes of those that have a value for each element, unlike an expanded one

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.operations[op.overloadpacket.__name__] += 1
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.shapes.update(tuple(tensor.shape) for tensor in tensors)
        self.stored.update(tuple(tensor.shape) for tensor in tensors if not tensor.is_meta and 0 not in tensor.stride())
        if str(op).startswith("c10d.") and any(t.numel() > 100 and t.is_floating_point() for t in tensors):
            self.collectives[
                next(k for k in ("allgather", "reduce_scatter", "allreduce", "alltoall") if k in str(op))
            ] += 1
        return result


class Calls(TorchFunctionMode):
    """Sees torch's functions as Python calls them, before any is broken into smaller ones."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__] += 1
        return function(*args, **(kwargs or {}))


def nodes_behind(tensor):
    """Counts the kinds of node in a tensor's autograd graph."""
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
    return Counter(node.name() for node in seen)
