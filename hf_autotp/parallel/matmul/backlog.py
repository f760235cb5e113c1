"""Keeps the weights' gradients for when backward waits for a collective, and adds them straight to `.grad`.

Nothing in backward depends on a weight's gradient, so those matmuls can hide the collectives on which all else does.
In a gated layer they pair up like this, each of the two second gathers coming right behind a gather of dY:

| Collective            | Beside it                                             |
|-----------------------|-------------------------------------------------------|
| MLP: all-gather dY    | dW of up, of the layer above                          |
| MLP: scatter dX       | dW of the output and of query, key and value, above   |
| Attention: gather dY  | dW of down                                            |
| Attention: scatter dX | dW of gate                                            |

Which collectives run, and when, depends only on what all ranks of a group have in common.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from hf_autotp import _upstream
from hf_autotp.parallel.matmul import pieces
from hf_autotp.parallel.matmul.overlap import give_head_start
from hf_autotp.parallel.matmul.products import Factors, merged_view

_MOST_JOBS = 3  # that are left after a collective, each of which holds activations
_ENOUGH = 0.6  # of a collective's time; the next job would mostly run past its end

Regather = Callable[[ExitStack], Tensor]  # starts to gather a block's input, which is there once the stack closes


class _Job(NamedTuple):
    weights: Sequence[Tensor]
    factors: Factors
    features: float  # which tell how long it takes
    arrival: ExitStack | None  # of the inputs


class Backlog:
    """The gradients that one backward pass has yet to compute."""

    def __init__(self, weights: Collection[Tensor]) -> None:
        self._weights = weights
        self._graph: int | None = None
        self._jobs = deque[_Job]()
        self._waiting: tuple[Sequence[Tensor], int, Tensor, Regather] | None = None  # for its inputs to be gathered

    def note_graph(self, gradient: Tensor) -> None:
        self._graph = _upstream.running_graph()

    def takes(self, weights: Sequence[Tensor]) -> bool:
        """Tells whether these weights' gradients may pass autograd by. A pass inside this one may want them itself."""
        is_own_pass = _upstream.running_graph() == self._graph
        return is_own_pass and all(weight.requires_grad and weight in self._weights for weight in weights)

    def add(
        self,
        weights: Sequence[Tensor],
        features: int,
        gradient: Tensor,
        inputs: Tensor,
        arrival: ExitStack | None = None,
    ) -> None:
        """Puts off dW = dY^T X of a pack's weights. Layers that can each hide a collective become a job each."""
        sizes, factors = [weight.size(0) for weight in weights], Factors(weights, gradient, inputs)
        if features * min(sizes) / sum(sizes) < _ENOUGH * pieces.BALANCE:
            self._jobs.append(_Job(weights, factors, features, arrival))
        else:
            self._jobs.extend(_Job([weight], factors, features / len(weights), arrival) for weight in weights)

    def add_with_gather(self, weights: Sequence[Tensor], features: int, gradient: Tensor, regather: Regather) -> None:
        """Puts off dW, and the gather of X until the wire is about to be idle."""
        self._start_gather()
        self._waiting = weights, features, gradient, regather

    def work(self, starts_gather: bool = False) -> None:
        """Computes gradients for about as long as the collective takes that has just been started."""
        ready, done = len(self._jobs), 0.0
        if starts_gather:
            self._start_gather()
        if ready:
            give_head_start(self._jobs[0].weights[0])
        while ready and (done < _ENOUGH * pieces.BALANCE or ready > _MOST_JOBS):
            done, ready = done + self._run_next(), ready - 1

    def finish(self) -> None:
        self._start_gather()
        while self._jobs:
            self._run_next()

    def _start_gather(self) -> None:
        if self._waiting is not None:
            (weights, features, gradient, regather), self._waiting, arrival = self._waiting, None, ExitStack()
            self.add(weights, features, gradient, regather(arrival), arrival)

    def _run_next(self) -> float:
        job = self._jobs.popleft()
        if job.arrival is not None:
            job.arrival.close()
        accumulate(job.weights, job.factors)
        return job.features


def accumulate(weights: Sequence[Tensor], factors: Factors) -> None:
    """Adds dW to the weights' `.grad` in the matmul. Autograd would hold it a second time, and add it in a pass."""
    held = [each for weight in weights if (each := weight.grad) is not None]
    if not held:
        for weight, part in zip(weights, _cut_for(weights, factors.gradient_of(weights)), strict=True):
            weight.grad = part
    elif len(held) == len(weights) and (merged := merged_view(held, 0)) is not None:
        factors.gradient_of(weights, add_to=merged)
    else:
        for weight in weights:
            accumulate([weight], factors)


def _cut_for(weights: Sequence[Tensor], merged: Tensor) -> Sequence[Tensor]:
    return [merged] if len(weights) == 1 else merged.split_with_sizes([weight.size(0) for weight in weights])


_current = ContextVar[Backlog | None]("backlog", default=None)


def backlog_for(weights: Sequence[Tensor]) -> Backlog | None:
    """Returns the backlog of the running backward pass, if it has one and that takes these weights."""
    backlog = _current.get()
    return backlog if backlog is not None and backlog.takes(weights) else None


def weight_gradients(weights: Sequence[Tensor], gradient: Tensor, inputs: Tensor) -> Sequence[Tensor | None]:
    """Computes dW = dY^T X of layers that read one input now, and returns what autograd is to have of it."""
    factors = Factors(weights, gradient, inputs)
    if backlog_for(weights) is None:
        return _cut_for(weights, factors.gradient_of(weights))
    accumulate(weights, factors)
    return [None] * len(weights)


@contextmanager
def keeping_backlog(loss: Tensor, weights: Collection[Tensor]) -> Iterator[None]:
    """Surrounds a backward pass from `loss` on this thread, in which nothing looks at these weights' gradients."""
    backlog = Backlog(weights)
    with ExitStack() as stack:
        stack.callback(_current.reset, _current.set(backlog))
        if loss.requires_grad:
            stack.enter_context(loss.register_hook(backlog.note_graph))
        yield
        with torch.no_grad():
            backlog.finish()
