"""Finds the formula that a module computes, by comparing it with those of our fused ops.

So a new family needs no new code, and a release that changes a module is followed. The dry run could miss such a
change: a tiny model's activations stay below any clamp. Here each module runs alone, on values from very small to very
large, with stand-ins for its weights, which may not have been read yet.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from hf_autotp._upstream import apply_gate, shape_of
from hf_autotp.deferred import HOST
from hf_autotp.kernels import plain
from hf_autotp.kernels.delta_rule import gated_delta_rule
from hf_autotp.kernels.variants import Activation
from hf_autotp.log import quietly
from hf_autotp.overrides import shadowed, temporarily, with_globals
from hf_autotp.rng import fork_rng
from hf_autotp.sharding.families import is_unpatched
from hf_autotp.sharding.formulas import (
    DELTA_RULE_FUNCTION,
    ROPE_FUNCTION,
    DeltaRuleFormula,
    Formula,
    Gate,
    MlpFormula,
    NormFormula,
    RopeFormula,
    Tables,
)
from hf_autotp.sharding.forwards import has_own_forward
from hf_autotp.sharding.survey import features_of, is_linear

_TOKENS, _WIDTH = 9, 16
_TOLERANCE = 1e-4  # relative, for each token
_EPS_NAMES = "variance_epsilon", "eps"

F = TypeVar("F")


def find_formulas(model: nn.Module) -> dict[nn.Module, Formula | None]:
    """Returns the formula of each of transformers' modules that has one, and None for those that should have."""
    with _probing():
        formulas = {module: _formula_of(module) for module in filter(_is_as_written, model.modules())}
    return {module: formula for module, formula in formulas.items() if formula is not None or _is_expected(module)}


def _formula_of(module: nn.Module) -> Formula | None:
    if _eps_name(module) is not None:
        return _norm_formula(module, [1])
    if _looks_gated(module):
        return _mlp_formula(module)
    if (function := _only_rope_of(module)) is not None:
        return _attention_formula(module, function)
    if (function := function_called_by(module, DELTA_RULE_FUNCTION)) is not None and find_spec("fla") is None:
        return _delta_rule_formula(function)
    return None


def _is_expected(module: nn.Module) -> bool:
    """Tells whether a user would expect a module to be fused."""
    name = type(module).__name__
    return name.endswith("RMSNorm") or (name.endswith("MLP") and _looks_gated(module)) or bool(_only_rope_of(module))


def _only_rope_of(module: nn.Module) -> Any:
    """Returns a module's rotary function, unless it may call another in its place, as latent attention does."""
    names = inspect.unwrap(type(module).forward).__code__.co_names
    return None if f"{ROPE_FUNCTION}_interleave" in names else function_called_by(module, ROPE_FUNCTION)


def norm_formula(module: nn.Module, model: nn.Module, group_counts: Iterable[int] = (1,)) -> NormFormula | None:
    """Returns what one of a model's norms computes, if it is an RMSNorm over one of these numbers of groups."""
    if not _is_as_written(module) or _eps_name(module) is None or has_own_forward(module, model):
        return None
    with _probing():
        return _norm_formula(module, group_counts)


def function_called_by(module: nn.Module, name: str) -> Any:
    """Returns the function that a module's forward calls by this name, or None if it calls none or a patched one."""
    forward = inspect.unwrap(type(module).forward)
    function = forward.__globals__.get(name) if name in forward.__code__.co_names else None
    return function if function is not None and is_unpatched(function) else None


def _as_written(function: Any) -> Callable[..., Any]:
    # The `kernels` package turns a function into a module, whose instance may hold a GPU's kernel.
    return partial(type(function).forward, function) if isinstance(function, nn.Module) else function


def _is_as_written(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.models.") and is_unpatched(type(module).forward)


@contextmanager
def _probing() -> Iterator[None]:
    with torch.no_grad(), fork_rng(HOST, 0), torch.autocast("cpu", enabled=False):
        yield


def _eps_name(module: nn.Module) -> str | None:
    """Returns the name of a module's epsilon, if it has no more than a norm's weight."""
    name = next((name for name in _EPS_NAMES if isinstance(vars(module).get(name), float)), None)
    if name is None or list(module.children()):
        return None
    shapes = {key: len(shape_of(weight)) for key, weight in module.named_parameters()}
    return name if shapes in ({}, {"weight": 1}) else None


def _norm_formula(module: Any, group_counts: Iterable[int]) -> NormFormula | None:
    eps_name, weights = _eps_name(module), list(module.parameters())
    assert eps_name is not None
    width = shape_of(weights[0]).numel() if weights else _WIDTH
    hidden, gate, weight = _samples(width), _random(1, _TOKENS, width), _random(width) if weights else torch.ones(())
    is_gated = "gate" in inspect.signature(type(module).forward).parameters

    def run(dtype: torch.dtype) -> Tensor:
        inputs = (each.to(dtype) for each in ((hidden, gate) if is_gated else (hidden,)))
        return _run(module, *inputs, **({"weight": weight.to(dtype)} if weights else {}))

    def expected(formula: NormFormula) -> Tensor:
        grouped = (hidden * silu(gate) if formula.gate is Gate.BEFORE else hidden).unflatten(-1, (formula.groups, -1))
        normalised = rms_norm(grouped, grouped.shape[-1:], eps=getattr(module, eps_name)).flatten(-2)
        return normalised * (formula.offset + weight) * (silu(gate) if formula.gate is Gate.AFTER else 1)

    with suppress(Exception):  # its code does not run on the stand-ins
        if run(torch.bfloat16).dtype == torch.bfloat16:
            gates = [Gate.BEFORE, Gate.AFTER] if is_gated else [Gate.NONE]
            candidates = [NormFormula(eps_name, *each) for each in product((0, 1), gates, group_counts)]
            return _closest(run(torch.float32), {formula: expected(formula) for formula in candidates})
    return None


def _looks_gated(module: nn.Module) -> bool:
    """Tells whether a module has only an activation and layers that map H -> 2 x I and I -> H."""
    layers = list(filter(is_linear, module.children()))
    others = [child for child in module.children() if child not in layers]
    if len(layers) not in (2, 3) or len(others) > 1 or list(module.parameters(recurse=False)):
        return False
    if any(list(other.parameters()) or not _is_stock_activation(other) for other in others):
        return False
    outputs = sum(features_of(layer, dim=0) for layer in layers)
    return any(outputs - features_of(row, dim=0) == 2 * features_of(row, dim=1) for row in layers)


def _is_stock_activation(activation: nn.Module) -> bool:
    return type(activation) in (nn.SiLU, nn.GELU) or is_unpatched(type(activation).forward)


def _mlp_formula(module: nn.Module) -> MlpFormula | None:
    layers = [name for name, child in module.named_children() if is_linear(child)]
    others = {
        name: partial(type(child).forward, child) for name, child in module.named_children() if name not in layers
    }
    hidden, calls = _samples(), list[str]()
    first, second = hidden.roll(1, -1), hidden.roll(2, -1)

    def stand_in(name: str, inputs: Tensor) -> Tensor:
        calls.append(name)
        if len(calls) == len(layers):  # the row
            return inputs.flip(-1)
        if len(layers) == 2:
            return torch.cat([inputs.roll(1, -1), inputs.roll(2, -1)], -1)
        return inputs.roll(len(calls), -1)

    with suppress(Exception):  # its code does not run on the stand-ins
        result = _run(module, hidden, **others, **{name: partial(stand_in, name) for name in layers})
        *columns, row = calls
        if sorted(calls) == sorted(layers) and len(inspect.signature(type(module).forward).parameters) == 2:
            orders = {tuple(columns[::-1]): (second, first), tuple(columns): (first, second)}
            candidates = {
                MlpFormula(order, row, tuple(others), activation): (activation.apply(gate) * up).flip(-1)
                for order, (gate, up) in orders.items()
                for activation in Activation
            }
            return _closest(result, candidates)
    return None


def gate_activation(experts: nn.Module) -> Activation | None:
    """Returns the activation of fused experts that compute activation(gate) * up from [gate, up], or else None."""
    with _probing(), suppress(Exception):  # they have no such function, or it does not run on the samples
        gate, up = _samples(), _samples()
        stand_ins = {name: partial(type(child).forward, child) for name, child in experts.named_children()}
        with shadowed(experts, **stand_ins):
            result = apply_gate(experts, torch.cat([gate, up], -1)[0])[None]
        if experts.has_gate:
            return _closest(result, {activation: activation.apply(gate) * up for activation in Activation})
    return None


def _attention_formula(attention: nn.Module, function: Any) -> RopeFormula | None:
    formula = _rope_formula(_as_written(function))
    return formula and replace(formula, reads_projections=formula.tensors == 2 and _reads_projections(attention))


def _rope_formula(function: Callable[..., Any]) -> RopeFormula | None:
    def matches(formula: RopeFormula, rotated_width: int) -> bool:
        width = rotated_width // 2 if formula.tables is Tables.BY_PAIR else rotated_width
        cos, sin, head = _random(1, _TOKENS, width), _random(1, _TOKENS, width), _samples()
        rope = formula.rope(cos, sin, _WIDTH)
        assert rope is not None
        with suppress(Exception):  # it does not take such tables
            results = function(*[head[None]] * formula.tensors, cos, sin)  # [rows, heads, positions, D]
            expected = {formula: plain.rotate(head.clone(), 1, rope, backwards=False)[None]}
            return all(_closest(result, expected) for result in (results if formula.tensors > 1 else [results]))
        return False

    for tensors, tables, is_interleaved in product((2, 1), Tables, (False, True)):
        if matches(formula := RopeFormula(tensors, tables, is_interleaved, is_partial=True), _WIDTH):
            return replace(formula, is_partial=matches(formula, _WIDTH // 2))
    return None


def _delta_rule_formula(function: Any) -> DeltaRuleFormula | None:
    rows, positions, heads = 1, 70, 2  # more than one chunk
    query, key, value = (_random(rows, positions, heads, _WIDTH) for _ in range(3))
    log_decay, beta = -_random(rows, positions, heads).abs() / 8, _random(rows, positions, heads).sigmoid()
    with suppress(Exception), quietly():  # its code does not run on these
        result, _ = _as_written(function)(query, key, value, g=log_decay, beta=beta, use_qk_l2norm_in_kernel=True)
        return _closest(result, {DeltaRuleFormula(): gated_delta_rule(query, key, value, log_decay, beta, None)[0]})
    return None


class _RopeReachedError(Exception):
    """Ends a trial of an attention module, with the arguments of its rotary function."""


def _reads_projections(attention: Any) -> bool:
    """Tells whether attention rotates the queries and keys, by the tables that it is given, before all else."""
    if not all(hasattr(attention, name) for name in ("q_proj", "k_proj", "head_dim")):
        return False
    forward = _stopping_at_rope(inspect.unwrap(type(attention).forward))
    heads = {name: _samples(attention.head_dim) for name in ("q_proj", "k_proj", "v_proj")}
    others = dict.fromkeys(dict(attention.named_children()))  # so that a call of one, a norm say, fails
    tables = _random(1, _TOKENS, attention.head_dim), _random(1, _TOKENS, attention.head_dim)
    required = [key for key, each in inspect.signature(forward).parameters.items() if each.default is each.empty]
    arguments = {key: None for key in required[2:] if key != "kwargs"} | {"position_embeddings": tables}
    try:
        with shadowed(attention, **others | {name: partial(_constant, head) for name, head in heads.items()}):
            forward(attention, _samples(), **arguments)
    except _RopeReachedError as reached:
        expected = heads["q_proj"][None], heads["k_proj"][None], *tables
        return len(reached.args) == len(expected) and all(map(torch.equal, reached.args, expected))
    except Exception:  # its code does not run on the stand-ins
        return False
    return False


@cache
def _stopping_at_rope(forward: Any) -> Callable[..., Any]:
    def stop(*args: Any, **kwargs: Any) -> None:
        raise _RopeReachedError(*args, *kwargs.values())

    return with_globals(forward, **{ROPE_FUNCTION: stop})


def _constant(output: Tensor, inputs: Tensor) -> Tensor:
    return output.clone()


def _random(*shape: int) -> Tensor:
    return torch.randn(*shape, dtype=torch.float32, device=HOST)


def _samples(width: int = _WIDTH) -> Tensor:
    """Returns [1, tokens, width] random values, with the tokens' magnitudes running from 1e-4 to 1e4."""
    return _random(1, _TOKENS, width) * torch.logspace(-4, 4, _TOKENS, dtype=torch.float32, device=HOST)[:, None]


def _run(module: nn.Module, *inputs: Tensor, **stand_ins: object) -> Tensor:
    with shadowed(module, **stand_ins), temporarily(module, training=True):
        return type(module).forward(module, *inputs)


def _closest(result: Tensor, candidates: Mapping[F, Tensor]) -> F | None:
    """Returns the formula whose values are closest to `result`, if they are within the tolerance."""
    errors = {
        formula: float(((result - values).norm(dim=-1) / values.norm(dim=-1)).max())
        for formula, values in candidates.items()
        if values.shape == result.shape
    }
    return min((formula for formula in errors if errors[formula] <= _TOLERANCE), key=errors.__getitem__, default=None)
