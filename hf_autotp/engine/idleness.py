"""Leaves the weights that got no gradient alone, as torch's optimizers do: no momentum, no decay and no step count.

ZeRO gives the optimizer one flat parameter for many weights, with one count of steps. So that parameter is stepped in
spans, each with a view of the state and with the count of its own weights.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_autotp.engine.blockwise_adam import blockwise_step, is_blockwise_adam
from hf_autotp.engine.buffers import Buffers, overlap
from hf_autotp.errors import RefusalError
from hf_autotp.overrides import temporarily

State = dict[str, Any]

_QUANTIZING_PACKAGES = "bitsandbytes.", "torchao."


class _Span(NamedTuple):
    """Neighbouring elements of a buffer that have missed the same number of steps."""

    elements: range
    missed: int


class Idleness:
    """Counts the steps that each weight has missed. The counts are the same on all ranks."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self.missed = Counter[Tensor]()
        self.idle: Collection[Tensor] = ()  # in the step that is about to be taken
        self.steps = 0  # taken before that

    @property
    def is_uniform(self) -> bool:
        """Tells whether all weights have had a gradient in all steps, this one too."""
        return not self.idle and not self.missed

    def require_countable(self, optimizer: torch.optim.Optimizer, names: Mapping[Tensor, str]) -> None:
        """Refuses a weight that comes back to an optimizer whose state cannot be set to that weight's own count."""
        returning = [names[weight] for weight in self.missed if weight not in self.idle]
        numbers = {key for state in optimizer.state.values() for key, value in state.items() if _is_number(value)}
        if returning and (_quantizes(optimizer) or numbers - {"step"}):
            raise RefusalError(
                f"{returning[0]} has a gradient now and had none in an earlier step, so it needs a step count of its "
                f"own, which {type(optimizer).__name__} cannot keep under ZeRO. Use optim='adamw_torch', or keep that "
                "weight frozen."
            )

    @contextmanager
    def stepping(
        self, optimizer: torch.optim.Optimizer, group: State, master: Tensor, step: Callable[[], object] | None = None
    ) -> Iterator[Callable[[int, Tensor], None]]:
        """Gives a function that steps a slice of `master`, from the slice's start and gradient."""
        if is_blockwise_adam(optimizer):
            with self._putting_back([master]):
                yield blockwise_step(optimizer, group, master)
            return
        spans = self._active_spans(master)
        span_step = _SpanStep(optimizer, group, master, step or optimizer.step, self.steps)

        def step_slice(start: int, gradient: Tensor) -> None:
            for elements, missed in spans:
                in_slice, _ = overlap(range(start, start + len(gradient)), elements)
                if in_slice.stop > in_slice.start:
                    span_step.take(slice(start + in_slice.start, start + in_slice.stop), gradient[in_slice], missed)

        yield step_slice
        span_step.finish()

    @contextmanager
    def applied_to(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        """Has an optimizer that DeepSpeed calls for whole buffers leave the idle weights alone."""
        step = self._step_and_put_back if _quantizes(optimizer) else self._step_in_spans
        with temporarily(optimizer, step=partial(step, optimizer, optimizer.step)):
            yield

    def _step_in_spans(self, optimizer: torch.optim.Optimizer, step: Callable[..., object], **options: Any) -> None:
        for group in optimizer.param_groups:
            for master in group["params"]:
                with self.stepping(optimizer, group, master, partial(step, **options)) as step_slice:
                    step_slice(0, master.grad)

    def _step_and_put_back(self, optimizer: torch.optim.Optimizer, step: Callable[[], object]) -> None:
        with self._putting_back([master for group in optimizer.param_groups for master in group["params"]]):
            step()

    @contextmanager
    def _putting_back(self, masters: list[Tensor]) -> Iterator[None]:
        """Undoes the idle weights' step, for a state that cannot be cut at them. Theirs may then not be used again."""
        stepped = set(masters)
        idle = [weight for weight in self.idle if self._buffers.masters[self._buffers.buffer_of[weight]] in stepped]
        before = {weight: self._buffers.master(weight).clone() for weight in idle}
        yield
        for weight, values in before.items():
            self._buffers.master(weight).copy_(values)

    def _active_spans(self, master: Tensor) -> list[_Span]:
        if self.is_uniform:
            return [_Span(range(len(master)), 0)]
        buffers, spans = self._buffers, list[_Span]()
        for weight, (place, _) in buffers.fragments.items():  # in the buffers' order
            if buffers.masters[buffers.buffer_of[weight]] is not master or weight in self.idle:
                continue
            span = _Span(range(place.start, place.stop), self.missed[weight])
            if spans and (spans[-1].elements.stop, spans[-1].missed) == (place.start, span.missed):
                span = _Span(range(spans.pop().elements.start, place.stop), span.missed)
            spans.append(span)
        return spans


class _SpanStep:
    """One step of a flat parameter, taken a span at a time. Its state stays that of the whole parameter."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, group: State, master: Tensor, step: Callable[[], object], steps: int
    ) -> None:
        self._optimizer, self._group, self._master, self._step, self._steps = optimizer, group, master, step, steps
        self._before = dict(optimizer.state[master])  # which is empty at the first step
        self._is_counted = False

    def take(self, span: slice, gradient: Tensor, missed: int) -> None:
        state = {key: old[span] if _is_buffer(old) else deepcopy(old) for key, old in self._before.items()}
        # The optimizer makes a weight's first state, unless it has done so in its constructor.
        if missed and missed >= self._steps and not isinstance(self._optimizer, torch.optim.Adagrad):
            state = {}
        elif missed and "step" in state:
            state["step"] -= missed
        views = dict(state)
        for key, value in self._run(self._master.detach()[span], gradient, state).items():
            if _is_buffer(value) and value is not views.get(key):
                self._whole(key, value)[span] = value
            elif not _is_buffer(value) and not missed:
                self._optimizer.state[self._master][key] = value
        self._is_counted |= not missed

    def finish(self) -> None:
        """Counts the step even if all of this rank's weights have missed some, so that all ranks' states look alike."""
        if not self._is_counted:
            self._count()
        self._group.update({key: value for key, value in self._group_after.items() if key != "params"})

    def _count(self) -> None:
        state = {key: old[:1].clone() if _is_buffer(old) else deepcopy(old) for key, old in self._before.items()}
        for key, value in self._run(self._master.new_zeros(1), self._master.new_zeros(1), state).items():
            if _is_buffer(value):
                self._whole(key, value)
            else:
                self._optimizer.state[self._master][key] = value

    def _run(self, values: Tensor, gradient: Tensor, state: State) -> State:
        part = values.detach()
        part.grad, self._optimizer.state[part] = gradient, state
        self._group_after = self._group | {"params": [part]}  # in which some optimizers count the steps
        with temporarily(self._optimizer, param_groups=[self._group_after]):
            self._step()
        if part.data_ptr() != values.data_ptr():  # the optimizer has assigned to `.data`
            values.copy_(part)
        part.grad = None  # or it would outlive its slice
        return self._optimizer.state.pop(part)

    def _whole(self, key: str, like: Tensor) -> Tensor:
        state = self._optimizer.state[self._master]
        if not _is_buffer(state.get(key)):
            state[key] = like.new_zeros(self._master.shape)
        return state[key]


def _is_buffer(state: object) -> bool:
    return isinstance(state, Tensor) and state.ndim > 0


def _is_number(state: object) -> bool:
    return state is not None and not _is_buffer(state)


def _quantizes(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer).__module__.startswith(_QUANTIZING_PACKAGES)
