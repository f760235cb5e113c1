"""Finds the formula that a norm, a gated MLP or a rotary embedding computes, by comparing it with our fused ops'.

No name decides, so a new family needs no new code, and a release that changes a module is followed. The dry run could
miss such a change: a tiny model's activations stay below any clamp. Here each module runs alone, on values from very
small to very large, with stand-ins for its weights, which may not have been read yet.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, partial
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from hf_autotp._upstream import shape_of
from hf_autotp.deferred import HOST
from hf_autotp.kernels import plain
from hf_autotp.kernels.variants import Activation, Rope
from hf_autotp.overrides import shadowed, temporarily, with_globals
from hf_autotp.rng import fork_rng
from hf_autotp.sharding.families import is_unpatched
from hf_autotp.sharding.survey import features_of, is_linear

ROPE_FUNCTION = "apply_rotary_pos_emb"

_TOKENS, _WIDTH = 9, 16
_TOLERANCE = 1e-4  # relative, for each token
_EPS_NAMES = "variance_epsilon", "eps"

F = TypeVar("F")


class Gate(Enum):
    """The place at which a norm multiplies by the SiLU of a second input."""

    NONE = auto()
    BEFORE = auto()
    AFTER = auto()


@dataclass(frozen=True)
class NormFormula:
    eps_name: str  # the module's attribute
    offset: int  # that is added to the weight
    gate: Gate
    groups: int  # of features, each with statistics of its own


@dataclass(frozen=True)
class MlpFormula:
    """row(activation(gate) * up). Its members are given by their names in the module."""

    columns: tuple[str, ...]  # gate and up, or one layer that packs both
    row: str
    others: tuple[str, ...]  # the activation, if it is a module
    activation: Activation


class Tables(Enum):
    """The form in which a family hands over RoPE's cosines and sines."""

    BY_FEATURE = auto()
    BY_PAIR = auto()
    BY_PAIR_TWICE = auto()


@dataclass(frozen=True)
class RopeFormula:
    tensors: int  # that one call rotates: query and key, or one of them
    tables: Tables
    is_interleaved: bool
    is_partial: bool  # whether tables narrower than a head leave its other features as they are
    reads_projections: bool = False  # whether attention hands it its first two layers' outputs as they are

    def rope(self, cos: Tensor, sin: Tensor, head_width: int) -> Rope | None:
        """Returns the tables as the kernel takes them, or None if it cannot."""
        if cos.ndim != 3 or cos.requires_grad or sin.requires_grad:
            return None
        cos, sin = self._by_feature(cos), self._by_feature(sin)
        fits = cos.size(-1) <= head_width if self.is_partial else cos.size(-1) == head_width
        return Rope(cos, sin, head_width, self.is_interleaved) if fits and cos.size(-1) % 2 == 0 else None

    def _by_feature(self, table: Tensor) -> Tensor:
        if self.tables is Tables.BY_FEATURE:
            return table
        by_pair = table if self.tables is Tables.BY_PAIR else table[..., : table.size(-1) // 2]
        return by_pair.repeat_interleave(2, -1) if self.is_interleaved else by_pair.repeat(1, 1, 2)


Formula = NormFormula | MlpFormula | RopeFormula


def find_formulas(model: nn.Module) -> dict[nn.Module, Formula | None]:
    """Returns each of transformers' modules that looks like one of our fused ops, with None where it is none."""
    formulas: dict[nn.Module, Formula | None] = {}
    with _probing():
        for module in filter(_is_as_written, model.modules()):
            if _eps_name(module) is not None:
                formula = _norm_formula(module, [1])
                if formula is not None or type(module).__name__.endswith("RMSNorm"):  # a LayerNorm goes without saying
                    formulas[module] = formula
            elif _looks_gated(module):
                formulas[module] = _mlp_formula(module)
            elif (function := rope_function_of(module)) is not None:
                formulas[module] = _attention_formula(module, function)
    return formulas


def norm_formula(module: nn.Module, group_counts: Iterable[int] = (1,)) -> NormFormula | None:
    """Returns what a norm computes, if it is an RMSNorm over one of these numbers of groups."""
    if not _is_as_written(module) or _eps_name(module) is None or not is_unpatched(module.forward):
        return None
    with _probing():
        return _norm_formula(module, group_counts)


def rope_function_of(attention: nn.Module) -> Any:
    """Returns the rotary function that a module calls, or None if it calls none or a patched one."""
    forward = inspect.unwrap(type(attention).forward)
    function = forward.__globals__.get(ROPE_FUNCTION) if ROPE_FUNCTION in forward.__code__.co_names else None
    return function if function is not None and is_unpatched(function) else None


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
    if any(list(other.parameters()) or not is_stock_activation(other) for other in others):
        return False
    outputs = sum(features_of(layer, dim=0) for layer in layers)
    return any(outputs - features_of(row, dim=0) == 2 * features_of(row, dim=1) for row in layers)


def is_stock_activation(activation: nn.Module) -> bool:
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


def _attention_formula(attention: nn.Module, function: Any) -> RopeFormula | None:
    # The `kernels` package turns the function into a module, whose instance may hold a GPU's kernel.
    formula = _rope_formula(partial(type(function).forward, function) if isinstance(function, nn.Module) else function)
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
