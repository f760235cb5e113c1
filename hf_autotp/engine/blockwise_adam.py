"""Steps a flat parameter a slice at a time under bitsandbytes' Adam, whose 8-bit state has a scale for each block."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_autotp.overrides import temporarily

BLOCK = 256  # values, at a multiple of which a slice must start

_ELEMENTS_BY_ENTRY = {"state1": 1, "state2": 1, "absmax1": BLOCK, "absmax2": BLOCK}


def is_blockwise_adam(optimizer: torch.optim.Optimizer) -> bool:
    """Tells whether an optimizer is bitsandbytes' Adam or AdamW, in 8 or 32 bits, paged or not."""
    return type(optimizer).__module__ in ("bitsandbytes.optim.adam", "bitsandbytes.optim.adamw")


def blockwise_step(optimizer: Any, group: dict[str, Any], master: Tensor) -> Callable[[int, Tensor], None]:
    """Begins a step, and returns a function that steps a slice of `master`, from the slice's start and gradient."""
    whole = optimizer.state[master]
    if not whole:  # a short last slice would get a state in 32 bits
        with temporarily(optimizer, param_groups=[group]):
            optimizer.init_state(group, master, 0, 0)
    before = dict(whole)
    whole["step"] += 1

    def step_slice(start: int, gradient: Tensor) -> None:
        part = master.detach()[start : start + len(gradient)]
        sliced = _ELEMENTS_BY_ENTRY.keys() & before.keys()
        views = {key: _view(before[key], start, len(gradient), _ELEMENTS_BY_ENTRY[key]) for key in sliced}
        part.grad, optimizer.state[part] = gradient, before | views
        with temporarily(optimizer, param_groups=[group | {"params": [part]}]):
            optimizer.step()
        del optimizer.state[part]

    return step_slice


def _view(state: Tensor, start: int, length: int, elements: int) -> Tensor:
    view = state[start // elements : -(-(start + length) // elements)]
    vars(view).update(vars(state))  # the marks of a paged tensor
    return view
