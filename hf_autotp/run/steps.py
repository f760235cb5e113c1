"""Training steps whose loss is the mean over the global batch, however that batch is cut up.

Each micro-batch is run as if it were the global batch, so any loss gives that micro-batch's mean. The mean is then
weighted by the micro-batch's part of the step's targets.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

from hf_autotp import _upstream
from hf_autotp._contract import Speedup, is_available
from hf_autotp.config.reduction import zero2_reduces_once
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
    """Weighs a step's micro-batches, keys their random numbers, and accumulates their gradients."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.seed = 0
        self.micro_batch: MicroBatch | None = None  # the one that is running, if `weigh` has seen it
        self._held: dict[Tensor, Tensor] | None = None  # each weight's gradient so far, which ZeRO-2 has not seen

    def use_seed(self, seed: int) -> None:
        """Takes the first rank's seed, since a script may give each rank its own."""
        self.seed = self.mesh.broadcast(lambda: seed)

    def weigh(
        self, batches: Sequence[Any], are_padding: Sequence[bool], count: CountTargets, is_summed: bool = False
    ) -> list[MicroBatch]:
        """Describes this replica's micro-batches of a step. All replicas must call it.

        With `is_summed`, each loss is a sum that is divided by the targets of all this replica's micro-batches.
        """
        dp, device = self.mesh.dp, self.mesh.device
        counts = [torch.as_tensor(count(batch), device=device) for batch in batches]
        own = _zeroed(counts, are_padding).sum()
        targets = _zeroed([own] * len(counts) if is_summed else counts, are_padding)
        weights = dp.size * targets / all_reduce(own, dp).clamp(min=1)  # ZeRO averages over the replicas
        divisors = torch.where(targets > 0, targets, 1)
        return [
            MicroBatch(self.number_of(index), index == len(batches) - 1, is_padding, divisors[index], weights[index])
            for index, is_padding in enumerate(are_padding)
        ]

    def number_of(self, index: int) -> int:
        """Returns the place among all replicas' micro-batches of this replica's at `index` in a step."""
        return index * self.mesh.dp.size + self.mesh.dp.rank

    def own_rng(self, step: int, number: int, *call: int) -> AbstractContextManager[None]:
        """Gives a micro-batch random numbers that depend on its place alone. Resumed runs rely on this key."""
        return fork_rng(self.mesh.device, self.seed, step, number, *call)

    @contextmanager
    def backward_pass(self, engine: DeepSpeedEngine, is_last: bool | None) -> Iterator[None]:
        """Surrounds `engine.backward`. With no `is_last`, the engine's own count tells when a step ends."""
        if is_last is None:
            is_last = engine.is_gradient_accumulation_boundary()
        else:
            engine.set_gradient_accumulation_boundary(is_last)
        # With one device a process, autograd's device thread adds only the cost of handing work over.
        with torch.autograd.set_multithreading_enabled(False):
            if self._held is None and (is_last or not _can_hold_gradients(engine)):
                yield
                return
            for weight, gradient in (self._held or {}).items():
                weight.grad = gradient
            self._held = None
            with _upstream.coalescing_gradients(engine, reduces=is_last):
                yield
        if not is_last:
            self._held = _take_gradients(engine)


def _zeroed(counts: Sequence[Tensor], are_padding: Sequence[bool]) -> Tensor:
    pairs = zip(counts, are_padding, strict=True)
    return torch.stack([torch.zeros_like(count) if is_padding else count for count, is_padding in pairs])


def _can_hold_gradients(engine: DeepSpeedEngine) -> bool:
    """Tells whether ZeRO-2 is to reduce once a step. `overlap_comm` asks for reductions during each backward pass."""
    if engine.zero_optimization_stage() != 2 or engine.zero_overlap_comm():
        return False
    model_dtype, accumulation_dtype = engine.get_data_types()
    return (
        model_dtype == accumulation_dtype
        and zero2_reduces_once(engine.dp_world_size, is_offloaded=engine.zero_cpu_offload())
        and is_available(Speedup.ONE_REDUCTION)
        and not engine.inside_no_sync_ctxt
    )


def _take_gradients(engine: DeepSpeedEngine) -> dict[Tensor, Tensor]:
    """Takes the gradients off the weights, as a reduction would have: a script's `zero_grad()` must not lose them."""
    held = {}
    for group in engine.optimizer.bit16_groups:
        for weight in group:
            if weight.grad is not None:
                held[weight], weight.grad = weight.grad, None
    return held
