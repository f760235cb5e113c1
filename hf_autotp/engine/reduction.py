"""Brings the replicas' gradients together in collectives whose sizes and order never depend on a replica's data.

DeepSpeed reduces the gradients that a backward pass has made, as they come. Replicas that use different weights would
then add one weight's gradient to another's, or wait for ever.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

from hf_autotp import _upstream
from hf_autotp._contract import Speedup, is_available
from hf_autotp.config.reduction import zero2_reduces_once
from hf_autotp.engine.buffers import Buffers
from hf_autotp.engine.lockstep import require_same_weights
from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Group


class Reduction(ABC):
    """Notes which weights get a gradient on this replica, and has ZeRO average the gradients over the replicas."""

    def __init__(self, engine: DeepSpeedEngine, buffers: Buffers, names: Mapping[Tensor, str], dp: Group) -> None:
        self._engine, self._zero, self._buffers, self._names, self._dp = engine, engine.optimizer, buffers, names, dp

    @abstractmethod
    @contextmanager
    def backward_pass(self, loss: Tensor, is_last: bool) -> Iterator[None]:
        """Surrounds `engine.backward`. A step's last micro-batch may have several, or none."""

    @abstractmethod
    def used(self) -> Collection[Tensor]:
        """Returns the weights that have had a gradient on this replica since the last step."""

    @abstractmethod
    def finish(self, used_anywhere: Collection[Tensor]) -> None:
        """Leaves each rank with its part of the step's gradients, where ZeRO's step looks for it."""

    @property
    def leaves_gradients_alone(self) -> bool:
        """Tells whether nothing looks at the weights' gradients until `backward_pass` ends."""
        return False

    def expect_idle(self, weights: Collection[Tensor]) -> None:  # noqa: B027
        """Hears between two steps of the weights that have been without a gradient before."""


def reduction_for(engine: DeepSpeedEngine, buffers: Buffers, names: Mapping[Tensor, str], dp: Group) -> Reduction:
    stage = engine.zero_optimization_stage()
    if stage == 3:
        return _InLockstep(engine, buffers, names, dp)
    if stage == 1 or _can_hold_gradients(engine, dp):
        return _OnceAStep(engine, buffers, names, dp)
    return _InFixedOrder(engine, buffers, names, dp)


def _can_hold_gradients(engine: DeepSpeedEngine, dp: Group) -> bool:
    """Tells whether ZeRO-2 is to reduce once a step. `overlap_comm` asks for reductions during each backward pass."""
    model_dtype, accumulation_dtype = engine.get_data_types()
    return (
        (engine.gradient_accumulation_steps() > 1 or dp.size == 1)
        and not engine.zero_overlap_comm()
        and model_dtype == accumulation_dtype
        and zero2_reduces_once(dp.size, is_offloaded=engine.zero_cpu_offload())
        and is_available(Speedup.ONE_REDUCTION)
    )


class _OnceAStep(Reduction):
    """Lets autograd accumulate the gradients, and reduces all before the step, with zeros for those it lacks."""

    def __init__(self, engine: DeepSpeedEngine, buffers: Buffers, names: Mapping[Tensor, str], dp: Group) -> None:
        super().__init__(engine, buffers, names, dp)
        _upstream.remove_gradient_hooks(self._zero)
        engine.enable_backward_allreduce = False
        self._held: dict[Tensor, Tensor] = {}

    @property
    def leaves_gradients_alone(self) -> bool:
        return not self._zero.use_separate_grad_accum

    @contextmanager
    def backward_pass(self, loss: Tensor, is_last: bool) -> Iterator[None]:
        self._put_back()
        yield
        if self._zero.partition_gradients:  # ZeRO-2 would have taken them, so a script's zero_grad() must not lose them
            for weight in self._buffers.fragments:
                if weight.grad is not None:
                    self._held[weight], weight.grad = weight.grad, None

    def used(self) -> Collection[Tensor]:
        self._put_back()
        return {each for each in self._buffers.fragments if self._zero.get_gradient_for_reduction(each) is not None}

    def finish(self, used_anywhere: Collection[Tensor]) -> None:
        for weight in used_anywhere:
            if self._zero.get_gradient_for_reduction(weight) is None:
                weight.grad = torch.zeros_like(weight)
        self._zero.backward_epilogue()  # which moves those zeros to a wider accumulator, if there is one
        self._zero.setup_buckets()
        self._zero.reduce_gradients()

    def _put_back(self) -> None:
        while self._held:
            weight, gradient = self._held.popitem()
            weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)


class _DuringBackward(Reduction):
    """A reduction that DeepSpeed's hooks make in each backward pass."""

    def __init__(self, engine: DeepSpeedEngine, buffers: Buffers, names: Mapping[Tensor, str], dp: Group) -> None:
        super().__init__(engine, buffers, names, dp)
        self._used: set[Tensor] = set()
        self._has_seen_last = False

    def used(self) -> Collection[Tensor]:
        return self._used

    def finish(self, used_anywhere: Collection[Tensor]) -> None:
        if not self._has_seen_last:
            self._zero.overlapping_partition_gradients_reduce_epilogue()
        self._used, self._has_seen_last = set(), False


class _InFixedOrder(_DuringBackward):
    """Hands ZeRO-2 each gradient once all before it in a fixed order have come, and zeros for those that never do."""

    def __init__(self, engine: DeepSpeedEngine, buffers: Buffers, names: Mapping[Tensor, str], dp: Group) -> None:
        super().__init__(engine, buffers, names, dp)
        self._order = self._backwards = [weight for weight in reversed(list(names)) if weight in buffers.fragments]
        self._waiting, self._ready, self._handed = deque(self._order), set[Tensor](), set[Tensor]()
        zero = self._zero
        self._reduce, self._end_pass = zero.process_gradients, zero.overlapping_partition_gradients_reduce_epilogue
        zero.process_gradients, zero.overlapping_partition_gradients_reduce_epilogue = self._on_gradient, self._flush

    @contextmanager
    def backward_pass(self, loss: Tensor, is_last: bool) -> Iterator[None]:
        self._dp.barrier("run a backward pass")
        self._has_seen_last = is_last
        yield

    def expect_idle(self, weights: Collection[Tensor]) -> None:
        """Puts them last, since a weight that gets no gradient holds up all those after it."""
        self._order = sorted(self._backwards, key=lambda weight: weight in weights)
        self._waiting = deque(self._order)

    def _on_gradient(self, weight: Tensor, buffer: int) -> None:
        if weight in self._handed:
            raise RefusalError(
                f"{self._names[weight]} got two gradients in one backward pass, as it does when reentrant "
                "checkpointing replays a layer twice, and ZeRO-2 has already sent the first. Set use_reentrant=False "
                "in the checkpointing's arguments, or use ZeRO stage 1."
            )
        self._used.add(weight)
        self._ready.add(weight)
        while self._waiting and self._waiting[0] in self._ready:
            self._hand_over(self._waiting.popleft())

    def _flush(self) -> None:
        while self._waiting:
            if (weight := self._waiting.popleft()) not in self._ready:
                weight.grad = torch.zeros_like(weight)
            self._hand_over(weight)
        self._end_pass()
        self._waiting, self._ready, self._handed = deque(self._order), set(), set()

    def _hand_over(self, weight: Tensor) -> None:
        self._handed.add(weight)
        self._reduce(weight, self._buffers.buffer_of[weight])


class _InLockstep(_DuringBackward):
    """Leaves the order to ZeRO-3, which gathers weights as backward needs them, and so needs one graph on all."""

    def __init__(self, engine: DeepSpeedEngine, buffers: Buffers, names: Mapping[Tensor, str], dp: Group) -> None:
        super().__init__(engine, buffers, names, dp)
        _upstream.hook_gradients(self._zero, buffers.fragments, self._on_gradient)

    @contextmanager
    def backward_pass(self, loss: Tensor, is_last: bool) -> Iterator[None]:
        require_same_weights(loss, self._names, self._dp)
        self._has_seen_last = is_last
        yield

    def _on_gradient(self, weight: Tensor) -> None:
        self._used.add(weight)
