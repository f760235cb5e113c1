"""The ways in which families differ in what a kernel computes."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import gelu, silu


class Activation(IntEnum):
    """The function that a gated MLP applies to its gate."""

    SILU = 0
    GELU = 1
    GELU_TANH = 2

    @property
    def approximation(self) -> str:
        return "tanh" if self is Activation.GELU_TANH else "none"

    def apply(self, gate: Tensor) -> Tensor:
        return silu(gate) if self is Activation.SILU else gelu(gate, approximate=self.approximation)


class Rope(NamedTuple):
    """A rotary embedding, which turns the first D features of each head in pairs."""

    cos: Tensor  # [rows or 1, positions, D]
    sin: Tensor
    head_width: int
    is_interleaved: bool = False  # whether a pair is two neighbours, and not two features that are D/2 apart

    def suits(self, shape: Sequence[int]) -> bool:
        """Tells whether the tables have an entry for each token of a tensor [rows, positions, ...]."""
        return self.cos.size(0) in (1, shape[0]) and self.cos.size(1) == shape[1]


class LogitTransform(NamedTuple):
    """What a family does to its logits before the loss."""

    divisor: float = 1
    cap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        logits = logits if self.divisor == 1 else logits / self.divisor
        return logits if self.cap is None else self.cap * (logits / self.cap).tanh()

    def slope(self, transformed: Tensor) -> Tensor | float:
        return (1 if self.cap is None else 1 - (transformed / self.cap).square()) / self.divisor


IDENTITY = LogitTransform()


class Divergence(NamedTuple):
    """The divergence of a student's probabilities p from a teacher's, q.

    It is a sum over the vocabulary. So is the total of the pull u, which gives the gradient of the student's
    transformed logits as u - p * sum(u). With m = beta * q + (1 - beta) * p, their terms are:

    | beta    | Divergence                                      | Pull                    |
    |---------|-------------------------------------------------|-------------------------|
    | 0       | q log(q / p)                                    | -q                      |
    | 1       | p log(p / q)                                    | p log(p / q)            |
    | between | beta q log(q / m) + (1 - beta) p log(p / m)     | (1 - beta) p log(p / m) |
    """

    beta: float
    student: LogitTransform
    teacher: LogitTransform
