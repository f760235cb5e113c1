"""Split linear layers. Those inside a block multiply locally, and the block's boundary does the communication."""

from typing import Any, Self

from torch import Tensor
from torch.nn import functional  # ZeRO-3 replaces its `linear`, whose backward would keep gathered weights
from transformers.pytorch_utils import Conv1D

from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import join_features, sum_gradient
from hf_autotp.parallel.layer import PlannedLayer
from hf_autotp.plan.layout import Layout


class SplitLinear(PlannedLayer):
    layout: Layout  # of the outputs at dimension 0, or of the inputs at 1
    is_transposed: bool

    @classmethod
    def cut(cls, module: Any, layout: Layout, group: Group) -> Self:
        module.layout, module.is_transposed = layout, isinstance(module, Conv1D)
        layouts = {"weight": layout.along(1 - layout.dim) if module.is_transposed else layout}
        if layout.dim == 0 and module.bias is not None:
            layouts["bias"] = layout
        return cls.convert(module, layouts, group)

    def _multiply(self, hidden: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(hidden, self.weight.T if self.is_transposed else self.weight, bias)


class ColumnLinear(SplitLinear):
    """[T, H] -> this rank's output features. A block's own input comes with its projections (see `enter_block`)."""

    def forward(self, hidden: Tensor) -> Tensor:
        projection = getattr(hidden, "projections", {}).pop(self, None)
        return self._multiply(hidden, self.bias) if projection is None else projection


class RowLinear(SplitLinear):
    """This rank's input features -> its term of the sum [T, H]."""

    def forward(self, hidden: Tensor) -> Tensor:
        return self._multiply(hidden, None if self.bias is None else on_first_rank(self.bias, self.group))


class GatheredLinear(SplitLinear):
    """Whole inputs -> whole outputs, of which each rank computes its part."""

    def forward(self, hidden: Tensor) -> Tensor:
        part = self._multiply(sum_gradient(hidden, self.group), self.bias)
        return join_features(part, self.layout.along(-1), self.group)


def on_first_rank(bias: Tensor, group: Group) -> Tensor:
    """For a term of a sum. The others keep it in the graph, since all ranks take part in summing its gradient."""
    return bias if group.rank == 0 else bias * 0
