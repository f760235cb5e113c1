"""Training steps whose loss is the mean over the global batch, however that batch is cut up.

Each micro-batch is run as if it were the global batch, so any loss gives that micro-batch's mean. The mean is then
weighted by the micro-batch's part of the step's targets.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Mesh
from hf_autotp.parallel.collectives import all_reduce
from hf_autotp.rng import fork_rng

CountTargets = Callable[[Any], Tensor | int]  # gives the number that a micro-batch's loss is a mean over


class MicroBatch(NamedTuple):
    number: int  # among all replicas' micro-batches of the step
    is_last: bool  # of this replica's
    is_padding: bool  # a replica runs it only to take part in the collectives
    divisor: Tensor  # of its loss: the number of its targets, or 1 if it has none
    weight: Tensor  # of its loss


def weighted_term(loss: Tensor, weight: Tensor | float) -> Tensor:
    """Returns a micro-batch's term of the step's loss, for the log. The mean of no targets is NaN, and counts as 0."""
    return torch.where(torch.as_tensor(weight, device=loss.device) > 0, loss * weight, 0)


class Stepper:
    """Weighs a step's micro-batches, and keys their random numbers."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.seed = 0
        self.micro_batch: MicroBatch | None = None  # the one that is running, if `weigh` has seen it
        self._has_counted = False

    def use_seed(self, seed: int) -> None:
        """Takes the first rank's seed, since a script may give each rank its own."""
        self.seed = self.mesh.broadcast(lambda: seed)

    def weigh(
        self,
        counts: Sequence[Tensor | int],
        are_padding: Sequence[bool],
        sizes: Sequence[Tensor | int] | None = None,
        is_summed: bool = False,
    ) -> list[MicroBatch]:
        """Describes this replica's micro-batches of a step. All replicas must call it.

        Args:
            counts: Each micro-batch's targets, which its loss is told to divide by.
            sizes: What each loss is a mean over, if that is something else.
            is_summed: Whether each loss is a sum that is divided by the targets of all this replica's micro-batches.
        """
        dp, device = self.mesh.dp, self.mesh.device
        targets = _zeroed(counts, are_padding, device)
        shares = targets if sizes is None else _zeroed(sizes, are_padding, device)
        total = all_reduce(shares.sum(), dp)
        self._note_targets(total)
        if is_summed:
            targets, shares = (_zeroed([each.sum()] * len(each), are_padding, device) for each in (targets, shares))
        weights = dp.size * shares / total.clamp(min=1)  # ZeRO averages over the replicas
        divisors = torch.where(targets > 0, targets, 1)
        return [
            MicroBatch(self.number_of(index), index == len(counts) - 1, is_padding, divisors[index], weights[index])
            for index, is_padding in enumerate(are_padding)
        ]

    def number_of(self, index: int) -> int:
        """Returns the place among all replicas' micro-batches of this replica's at `index` in a step."""
        return index * self.mesh.dp.size + self.mesh.dp.rank

    def own_rng(self, step: int, number: int, *call: int) -> AbstractContextManager[None]:
        """Gives a micro-batch random numbers that depend on its place alone. Resumed runs rely on this key."""
        return fork_rng(self.mesh.device, self.seed, step, number, *call)

    def _note_targets(self, total: Tensor) -> None:
        """Warns if the first step has nothing to learn from. Later ones are not looked at, which would be a wait."""
        if not self._has_counted and total == 0 and self.mesh.rank == 0:
            warnings.warn(
                "All labels of the first step are -100, so its loss is 0 and it trains nothing. Check the collator "
                "and the masking, and that truncation leaves some targets.",
                stacklevel=2,
            )
        self._has_counted = True


def _zeroed(counts: Sequence[Tensor | int], are_padding: Sequence[bool], device: torch.device) -> Tensor:
    pairs = zip((torch.as_tensor(count, device=device) for count in counts), are_padding, strict=True)
    return torch.stack([torch.zeros_like(count) if is_padding else count for count, is_padding in pairs])


def require_progress(engine: DeepSpeedEngine, steps: int, skipped: int) -> None:
    """Refuses to let a run end as a success if the engine has skipped all its `steps`."""
    if 0 < steps <= skipped:
        scale = 'With fp16, lower "initial_scale_power" or use bf16. ' if engine.fp16_enabled() else ""
        raise RefusalError(
            f"All {steps} steps of this run were skipped, because their gradients were not finite, so the weights "
            f"are as they were. {scale}Look for NaN or infinity in the weights, the inputs and the loss."
        )
