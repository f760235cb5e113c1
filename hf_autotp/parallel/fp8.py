"""Has layers multiply in FP8 while they are trained. Evaluation and generation see the weights that are exported."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from hf_autotp.parallel.layer import ShardedLayer
from hf_autotp.parallel.matmul.fp8 import forget_casts
from hf_autotp.parallel.matmul.local import fp8_linear
from hf_autotp.sharding.forwards import Replacement

_MARK = "trains_in_fp8"


def use_fp8(model: nn.Module, layers: Iterable[nn.Module]) -> None:
    """Makes these the model's layers that are trained in FP8, in place of any others."""
    forget_casts()  # of a step that an earlier engine did not finish
    for module in model.modules():
        vars(module).pop(_MARK, None)
        if isinstance(vars(module).get("forward"), _Fp8Forward):
            del module.forward
    for layer in layers:
        vars(layer)[_MARK] = True
        if not isinstance(layer, ShardedLayer):  # which asks for itself
            layer.forward = _Fp8Forward(layer)


def trains_in_fp8(layer: nn.Module) -> bool:
    return _MARK in vars(layer)


def is_in_fp8(layer: nn.Module) -> bool:
    return layer.training and trains_in_fp8(layer)


class _Fp8Forward(Replacement):
    """The forward of a layer that is not sharded."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __call__(self, hidden: Tensor) -> Tensor:
        if is_in_fp8(self.module) and hidden.numel():
            return fp8_linear(hidden, self.module.weight, self.module.bias)
        return type(self.module).forward(self.module, hidden)
