"""Random streams that do not depend on what a script has drawn on one rank or another.

Code that a TP group runs in copies (NEFTune, a classifier's dropout, sampling) must draw the same numbers on all its
ranks; code that runs on shards (the decoder layers) must not.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from hf_autotp.mesh import Group


@contextmanager
def torch_stream(device: torch.device, *key: int) -> Iterator[None]:
    """Inside, torch's numbers on the host and on `device` depend on `key` alone."""
    with _borrowed(_generators(device)) as generators:
        for generator in generators:
            generator.manual_seed(_seed(key))
        yield


@contextmanager
def first_ranks_stream(device: torch.device, group: Group) -> Iterator[None]:
    """Inside, all ranks draw what the first would draw alone, so `torch.manual_seed` works as in one process."""
    generators = _generators(device)
    states = group.share(lambda: [generator.get_state() for generator in generators])
    with _borrowed(generators if group.rank > 0 else []):
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        yield


@contextmanager
def stream(device: torch.device, *key: int) -> Iterator[None]:
    """`torch_stream`, and the same for Python and NumPy, which a user's loss may draw from."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(_seed(key))
    np.random.seed(_seed(key))
    try:
        with torch_stream(device, *key):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def draw_key() -> int:
    """A key for a new stream, taken from the current one."""
    return int(torch.randint(2**62, (), device="cpu"))


def _seed(key: tuple[int, ...]) -> int:
    return int(np.random.SeedSequence([part % 2**64 for part in key]).generate_state(1)[0])


def _generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cpu":
        return [torch.default_generator]
    return [torch.default_generator, torch.get_device_module(device).default_generators[device.index]]


@contextmanager
def _borrowed(generators: list[torch.Generator]) -> Iterator[list[torch.Generator]]:
    states = [generator.get_state() for generator in generators]
    try:
        yield generators
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
