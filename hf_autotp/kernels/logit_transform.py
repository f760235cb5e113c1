"""What a family does to its logits before the loss."""

from typing import NamedTuple

from torch import Tensor


class LogitTransform(NamedTuple):
    divisor: float = 1
    cap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        logits = logits if self.divisor == 1 else logits / self.divisor
        return logits if self.cap is None else self.cap * (logits / self.cap).tanh()

    def slope(self, transformed: Tensor) -> Tensor | float:
        return (1 if self.cap is None else 1 - (transformed / self.cap).square()) / self.divisor


IDENTITY = LogitTransform()
