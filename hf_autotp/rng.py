"""Gives torch, Python and NumPy random states that do not depend on what a script has drawn on one rank or another.

Code that a TP group runs in copies (NEFTune, a classifier's dropout, sampling) must draw the same numbers on all its
ranks; code that runs on shards (the decoder layers) must not.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from hf_autotp.deferred import HOST
from hf_autotp.mesh import Group

RngStates = list[Any]  # of Python, NumPy, torch on the host, and torch on the GPU if there is one


@contextmanager
def fork_rng(device: torch.device, *key: int) -> Iterator[None]:
    """Makes random numbers on the host and on `device` depend on `key` alone, until the block ends."""
    seed = int(np.random.SeedSequence([part % 2**64 for part in key]).generate_state(1)[0])
    with _restored_afterwards(device):
        random.seed(seed)
        np.random.seed(seed)
        for generator in generators_of(device):
            generator.manual_seed(seed)
        yield


@contextmanager
def first_ranks_rng(device: torch.device, group: Group) -> Iterator[None]:
    """Has all ranks draw what the first would draw alone, so that `set_seed` works as in one process."""
    states = group.broadcast(lambda: get_rng_states(device))
    with _restored_afterwards(device) if group.rank > 0 else nullcontext():
        set_rng_states(states, device)
        yield


@contextmanager
def continuing_from(states: RngStates) -> Iterator[None]:
    """Draws on the host from `states`, and advances those in place of the global generators."""
    with _restored_afterwards(HOST):
        set_rng_states(states)
        yield
        states[:] = get_rng_states()


def reseed(device: torch.device, key: int) -> None:
    """Seeds torch alone, whose states gradient checkpointing replays."""
    for generator in generators_of(device):
        generator.manual_seed(key)


def draw_key() -> int:
    """Draws a key for `fork_rng` from the current random state."""
    return int(torch.randint(2**62, (), device="cpu"))


def get_rng_states(device: torch.device = HOST) -> RngStates:
    return [random.getstate(), np.random.get_state(), *(generator.get_state() for generator in generators_of(device))]


def set_rng_states(states: RngStates, device: torch.device = HOST) -> None:
    python_state, numpy_state, *torch_states = states
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    # A checkpoint may come from a run with a GPU and resume without, or the reverse.
    for generator, state in zip(generators_of(device), torch_states, strict=False):
        generator.set_state(state)


@contextmanager
def _restored_afterwards(device: torch.device) -> Iterator[None]:
    states = get_rng_states(device)
    try:
        yield
    finally:
        set_rng_states(states, device)


def generators_of(device: torch.device) -> list[torch.Generator]:
    if device.type == "cpu":
        return [torch.default_generator]
    return [torch.default_generator, torch.get_device_module(device).default_generators[device.index]]
