"""The linear layers inside a block. They multiply locally; the block's boundary does the communication."""

from deepspeed.module_inject.layers import LinearAllreduce, LinearLayer
from torch import Tensor
from torch.nn.functional import linear

from hf_autotp.parallel.layer import PlannedLayer


class ColumnLinear(PlannedLayer, LinearLayer):
    """[T, H] -> this rank's output features. A block's own input comes with its projections (see `enter_block`)."""

    def forward(self, hidden: Tensor) -> Tensor:
        projection = getattr(hidden, "projections", {}).pop(self, None)
        return linear(hidden, self.weight, self.bias) if projection is None else projection


class RowLinear(PlannedLayer, LinearAllreduce):
    """This rank's input features -> its term of the sum [T, H]. The boundary adds the bias, once, after the sum."""

    def forward(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.weight)
