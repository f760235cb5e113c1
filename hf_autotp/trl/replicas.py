"""The view in which one of TRL's "processes" is a replica. Its gathers, counts and slices then need no change."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.nn.functional import pad

from hf_autotp.mesh import Group
from hf_autotp.overrides import temporarily
from hf_autotp.training.accelerator import MeshAccelerator


class ReplicaAccelerator(MeshAccelerator):
    """An accelerator whose processes are the replicas. `is_main_process` still means the job's first rank.

    It sends small tensors that are about to be read on the host, so they go between the hosts.
    """

    is_alone = False  # whether each replica takes itself for the only one

    @property
    def processes(self) -> Group:
        return Group(range(self.mesh.rank, self.mesh.rank + 1), 0) if self.is_alone else self.mesh.dp

    @property
    def num_processes(self) -> int:
        return self.processes.size

    @property
    def process_index(self) -> int:
        return self.processes.rank

    def gather(self, tensor: Any) -> Any:
        return recursively_apply(lambda each: torch.cat(self._of_all(torch.atleast_1d(each))), tensor)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(each: Tensor) -> Tensor:
            total = torch.stack(self._of_all(each)).sum(0)
            total = total / self.num_processes if reduction == "mean" else total
            return total if scale == 1 else total * scale

        return recursively_apply(reduced, tensor)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False) -> Any:
        def padded(each: Tensor) -> Tensor:
            missing = max(self.gather_object([each.size(dim)])) - each.size(dim)
            sides = (missing, 0) if pad_first else (0, missing)
            return pad(each.movedim(dim, -1), sides, value=pad_index).movedim(-1, dim)

        return recursively_apply(padded, tensor)

    def gather_object(self, items: list[Any]) -> list[Any]:
        """Stands in for accelerate's function of this name."""
        self.processes.barrier("gather from all replicas")
        return list(chain.from_iterable(self.processes.all_gather(items)))

    def broadcast_object_list(self, items: list[Any], from_process: int = 0) -> list[Any]:
        """Stands in for accelerate's function of this name."""
        items[:] = self.gather_object(items if self.process_index == from_process else [])
        return items

    @contextmanager
    def among_replicas(self) -> Iterator[None]:
        """Has gathers span the replicas, in the midst of code that takes its own batch alone."""
        with temporarily(self, is_alone=False):
            yield

    def _of_all(self, tensor: Tensor) -> list[Tensor]:
        # A copy, since a view would be pickled with all that it is cut from.
        return [each.to(tensor.device) for each in self.gather_object([tensor.detach().to("cpu", copy=True)])]
