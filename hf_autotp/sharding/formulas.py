"""Finds the modules that a fused op can replace, and checks that they still compute its formula.

A release of transformers may change a module and keep its name. The dry run can miss that: a tiny model's activations
stay below any clamp. So each module is also run alone, on values from very small to very large.
"""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu
from transformers import PreTrainedModel
from transformers.activations import SiLUActivation

from hf_autotp.deferred import HOST
from hf_autotp.kernels.autograd import rotate
from hf_autotp.overrides import shadowed, temporarily
from hf_autotp.rng import fork_rng
from hf_autotp.sharding.families import home_of, is_unpatched

_TOKENS, _WIDTH = 9, 8
_TOLERANCE = 1e-4  # relative, for each token


def fusable_modules(model: PreTrainedModel) -> Iterator[Any]:
    """Yields the modules of the model's own architecture whose class has the forward that it was written with."""
    home = home_of(model)
    for module in model.modules():
        if type(module).__module__ == home and is_unpatched(type(module).forward):
            yield module


def is_rms_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("RMSNorm")


def is_swiglu_mlp(module: nn.Module) -> bool:
    has_silu = type(getattr(module, "act_fn", None)) is SiLUActivation
    return type(module).__name__.endswith("MLP") and has_silu and is_unpatched(SiLUActivation.forward)


def rope_of(module: nn.Module) -> Any:
    """Returns the `apply_rotary_pos_emb` that an attention module calls, or None if it has none or a patched one."""
    if not type(module).__name__.endswith("Attention"):
        return None
    rope = inspect.unwrap(type(module).forward).__globals__.get("apply_rotary_pos_emb")
    return rope if is_unpatched(rope) else None


@torch.no_grad()
def find_changed_formula(model: PreTrainedModel) -> str | None:
    """Returns the class name of the first module that computes something else than its fused op would."""
    with fork_rng(HOST, 0), HOST, torch.autocast("cpu", enabled=False):
        for module in fusable_modules(model):
            try:
                is_known = _computes_its_formula(module)
            except Exception:  # its code has changed so far that it does not run on the stand-ins
                is_known = False
            if not is_known:
                return type(module).__name__
    return None


def _computes_its_formula(module: Any) -> bool:
    if is_rms_norm(module):
        hidden, weight = _samples(), 1 + _samples(scaled=False)[0, 0]
        expected = rms_norm(hidden, weight.shape, weight, module.variance_epsilon)
        return _agree(_run(module, hidden, weight=weight), expected)
    if is_swiglu_mlp(module):
        # Permutations stand in for the linear layers, whose weights may not have been read yet.
        hidden = _samples()
        gate, up, down = (partial(torch.roll, shifts=shift, dims=-1) for shift in (1, 2, 3))
        activation = partial(SiLUActivation.forward, module.act_fn)
        result = _run(module, hidden, gate_proj=gate, up_proj=up, down_proj=down, act_fn=activation)
        return _agree(result, down(silu(gate(hidden)) * up(hidden)))
    if (rope := rope_of(module)) is not None:
        inputs = _samples()[None], _samples()[None], _samples(scaled=False), _samples(scaled=False)  # q, k, cos, sin
        # The `kernels` package turns the function into a module, whose instance may hold a GPU's kernel.
        results = type(rope).forward(rope, *inputs) if isinstance(rope, nn.Module) else rope(*inputs)
        return all(_agree(*pair) for pair in zip(results, rotate(*inputs), strict=True))
    return True


def _samples(scaled: bool = True) -> Tensor:
    """Returns [1, tokens, width] random values. If `scaled`, the tokens' magnitudes run from 1e-4 to 1e4."""
    values = torch.randn(1, _TOKENS, _WIDTH, dtype=torch.float32)
    return values * torch.logspace(-4, 4, _TOKENS, dtype=torch.float32)[:, None] if scaled else values


def _run(module: nn.Module, hidden: Tensor, **stand_ins: object) -> Tensor:
    with shadowed(module, **stand_ins), temporarily(module, training=True):
        return type(module).forward(module, hidden)


def _agree(result: Tensor, expected: Tensor) -> bool:
    errors = (result - expected).norm(dim=-1)
    return result.shape == expected.shape and bool((errors <= _TOLERANCE * expected.norm(dim=-1)).all())
