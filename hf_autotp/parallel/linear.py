"""Column-parallel and row-parallel linear layers. They multiply locally, and their block's hooks communicate."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_autotp.compressed import Compressed
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_gather_features, copy_to_tp_region, exchange, gather_from_tp_region
from hf_autotp.parallel.fp8 import is_in_fp8
from hf_autotp.parallel.layer import ShardedLayer, Sharding
from hf_autotp.parallel.matmul.local import fp8_linear, gathering_linear
from hf_autotp.parallel.matmul.products import linear, merged_view
from hf_autotp.sharding.parts import linear_specs
from hf_autotp.sharding.spec import ShardSpec


class ShardedLinear(ShardedLayer):
    spec: ShardSpec  # of the outputs at dimension 0, or of the inputs at 1
    is_transposed: bool

    @classmethod
    def cut(cls, module: Any, spec: ShardSpec, group: Group) -> Self:
        module.spec, module.is_transposed = spec, isinstance(module, Conv1D)
        return cls.convert(module, linear_specs(module, spec), group)

    def _multiply(self, hidden: Tensor, bias: Tensor | None) -> Tensor:
        if is_in_fp8(self) and hidden.numel():
            return fp8_linear(hidden, self.weight, bias)
        return linear(hidden, self.weight.T if self.is_transposed else self.weight, bias)


class ColumnParallelLinear(ShardedLinear):
    """Maps [T, H] to this rank's output features. A block's gathered input brings the result with it."""

    def forward(self, hidden: Tensor) -> Tensor:
        projection = getattr(hidden, "projections", {}).pop(self, None)
        return self.pooling_copies(self._multiply(hidden, self.bias) if projection is None else projection)

    def pooling_copies(self, output: Tensor) -> Tensor:
        """Has backward give a copied head's whole gradient to its first holder, if that is going to be cast to FP8.

        The holders' terms would each be rounded otherwise than their sum, which is what one process rounds.
        """
        if not (is_in_fp8(self) and self.spec.has_duplicates):
            return output
        sharding = Sharding(self.spec.along(-1), self.group)
        return exchange(output, lambda same: same, lambda term: sharding.own_term(sharding.full_gradient(term)))


class RowParallelLinear(ShardedLinear):
    """Maps this rank's input features to its term of the sum [T, H]."""

    def forward(self, hidden: Tensor) -> Tensor:
        return self._multiply(hidden, None if self.bias is None else on_first_rank(self.bias, self.group))


class GatheredLinear(ShardedLinear):
    """Maps full inputs to full outputs, of which each rank computes its part."""

    def forward(self, hidden: Tensor) -> Tensor:
        part = self._multiply(copy_to_tp_region(hidden, self.group), self.bias)
        return gather_from_tp_region(part, self.spec.along(-1), self.group)


class GatheringLinear(ShardedLinear):
    """Maps this rank's tokens to all their output features, for which it gathers its weight."""

    def forward(self, hidden: Tensor) -> Tensor:
        output = gathering_linear(hidden, self.weight.T if self.is_transposed else self.weight, self.spec, self.group)
        return output if self.bias is None else output + all_gather_features(self.bias, self.spec, self.group)


def on_first_rank(bias: Tensor, group: Group) -> Tensor:
    """Returns a bias that counts once in the ranks' sum. It stays in each rank's graph, for its gradient's sum."""
    return bias if group.rank == 0 else bias * 0


def lay_columns_side_by_side(model: nn.Module) -> None:
    """Puts each block's column weights in one buffer, as ZeRO will put trained ones.

    Frozen weights then share a matmul without being copied for it.
    """
    for block in model.modules():
        layers = [getattr(child, "base_layer", child) for child in block.children()]
        columns = [layer for layer in layers if isinstance(layer, ColumnParallelLinear) and not layer.is_transposed]
        weights = [column.weight for column in columns]
        if any(isinstance(weight, Compressed) for weight in weights):
            continue
        if len({(weight.size(1), weight.dtype) for weight in weights}) == 1 and merged_view(weights, 0) is None:
            parts = torch.cat([weight.detach() for weight in weights]).split([len(weight) for weight in weights])
            for weight, part in zip(weights, parts, strict=True):
                weight.data = part
