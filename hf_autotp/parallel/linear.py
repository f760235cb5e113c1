"""Split linear layers. Those inside a block multiply locally, and the block's boundary does the communication."""

from typing import Any, Self

from torch import Tensor
from torch.nn import functional  # ZeRO-3 replaces its `linear`, whose backward would keep gathered weights
from transformers.pytorch_utils import Conv1D

from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import copy_to_tp_region, gather_from_tp_region
from hf_autotp.parallel.layer import ShardedLayer
from hf_autotp.sharding.spec import ShardSpec


class ShardedLinear(ShardedLayer):
    spec: ShardSpec  # of the outputs at dimension 0, or of the inputs at 1
    is_transposed: bool

    @classmethod
    def cut(cls, module: Any, spec: ShardSpec, group: Group) -> Self:
        module.spec, module.is_transposed = spec, isinstance(module, Conv1D)
        specs = {"weight": spec.along(1 - spec.dim) if module.is_transposed else spec}
        if spec.dim == 0 and module.bias is not None:
            specs["bias"] = spec
        return cls.convert(module, specs, group)

    def _multiply(self, hidden: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(hidden, self.weight.T if self.is_transposed else self.weight, bias)


class ColumnParallelLinear(ShardedLinear):
    """[T, H] -> this rank's output features. A block's own input comes with its projections (see `all_gather_linear`)."""

    def forward(self, hidden: Tensor) -> Tensor:
        projection = getattr(hidden, "projections", {}).pop(self, None)
        return self._multiply(hidden, self.bias) if projection is None else projection


class RowParallelLinear(ShardedLinear):
    """This rank's input features -> its term of the sum [T, H]."""

    def forward(self, hidden: Tensor) -> Tensor:
        return self._multiply(hidden, None if self.bias is None else on_first_rank(self.bias, self.group))


class GatheredLinear(ShardedLinear):
    """Whole inputs -> whole outputs, of which each rank computes its part."""

    def forward(self, hidden: Tensor) -> Tensor:
        part = self._multiply(copy_to_tp_region(hidden, self.group), self.bias)
        return gather_from_tp_region(part, self.spec.along(-1), self.group)


def on_first_rank(bias: Tensor, group: Group) -> Tensor:
    """For a term of a sum. The others keep it in the graph, since all ranks take part in summing its gradient."""
    return bias if group.rank == 0 else bias * 0
