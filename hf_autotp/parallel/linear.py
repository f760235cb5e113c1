"""The linear layers inside a block. They multiply locally; the block's boundary does the communication."""

from deepspeed.module_inject.layers import LinearAllreduce, LinearLayer
from torch import Tensor
from torch.nn import functional  # ZeRO-3 replaces its `linear`, whose backward would keep gathered weights

from hf_autotp.parallel.layer import PlannedLayer


class ColumnLinear(PlannedLayer, LinearLayer):
    """[T, H] -> this rank's output features. A block's own input comes with its projections (see `enter_block`)."""

    def forward(self, hidden: Tensor) -> Tensor:
        projection = getattr(hidden, "projections", {}).pop(self, None)
        return functional.linear(hidden, self.weight, self.bias) if projection is None else projection


class RowLinear(PlannedLayer, LinearAllreduce):
    """This rank's input features -> its term of the sum [T, H]. Only the first rank's term has the bias."""

    def forward(self, hidden: Tensor) -> Tensor:
        # The others keep it in the graph all the same, since all ranks take part in summing its gradient.
        bias = self.bias if self.bias is None or self.group.rank == 0 else self.bias * 0
        return functional.linear(hidden, self.weight, bias)
