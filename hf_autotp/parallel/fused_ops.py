"""Gives norms, gated MLPs and RoPE fewer kernels. Each fused op gives way to a user's patch or hook."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_autotp._upstream import functions_with_hub_kernels, hooks_of, is_bare, is_partitioned
from hf_autotp.kernels.autograd import glu, norm, norm_with_fp8, rotate
from hf_autotp.kernels.delta_rule import gated_delta_rule
from hf_autotp.kernels.variants import Activation
from hf_autotp.overrides import with_inner_globals
from hf_autotp.parallel.fp8 import is_in_fp8
from hf_autotp.parallel.matmul.ends import Source
from hf_autotp.parallel.matmul.local import glu_linear
from hf_autotp.sharding.families import is_unpatched
from hf_autotp.sharding.formulas import (
    DELTA_RULE_FUNCTION,
    ROPE_FUNCTION,
    Formula,
    Gate,
    MlpFormula,
    NormFormula,
    RopeFormula,
)
from hf_autotp.sharding.forwards import Replacement, globals_of, has_own_forward

ROTATED = None, None  # in place of the tables, for queries and keys that have been rotated already


def use_fused_ops(model: nn.Module, fusions: Mapping[nn.Module, Formula]) -> None:
    """Replaces the forward of each module in `fusions`, unless the script has."""
    layers = (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
    layer_of = {module: layer for layer in layers for module in layer.modules()}
    for module, formula in fusions.items():
        if has_own_forward(module, model):
            continue
        if isinstance(formula, NormFormula):
            module.forward = FusedNorm(module, formula)
        elif isinstance(formula, MlpFormula):
            module.forward = FusedMlp(module, formula, layer_of.get(module))
        elif isinstance(formula, RopeFormula):
            module.forward = FusedRope(module, formula)
        else:
            module.forward = FusedDeltaRule(module)


def is_checkpointed(layer: nn.Module | None) -> bool:
    return getattr(layer, "gradient_checkpointing", False)


class FusedOp(Replacement, ABC):
    """Stands in for a module's forward, for as long as that is what the module would compute."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.compared = module, type(module).forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.applies():
            return self.run(*args, **kwargs)
        return self.run_unfused(*args, **kwargs)

    def applies(self) -> bool:
        # torch.compile fuses the module's own code, where our kernels would break its graph.
        return not torch.compiler.is_compiling() and type(self.module).forward is self.compared

    @abstractmethod
    def run(self, *args: Any, **kwargs: Any) -> Any: ...

    def run_unfused(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)


class FusedNorm(FusedOp):
    """Runs RMSNorm as one kernel in place of eight, and keeps no fp32 copy of the input for backward."""

    def __init__(self, module: nn.Module, formula: NormFormula) -> None:
        super().__init__(module)
        self.formula = formula
        self.inputs = 1 if formula.gate is Gate.NONE else 2
        self.is_weighted = bool(list(module.parameters()))
        self.names_source = False  # on its output, so that a block need not keep that for backward
        self.reader: nn.Module | None = None  # a layer that reads its output, to which it then adds that in FP8

    def run(self, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != self.inputs or args[-1] is None:
            return self.run_unfused(*args, **kwargs)
        weight, dtype = self.module.weight if self.is_weighted else None, args[0].dtype
        if args[-1].dtype != dtype or (weight is not None and weight.dtype != dtype):  # then families give other types
            return self.run_unfused(*args)
        normalise = partial(self._normalise, weight)
        if self.inputs == 2:
            return gated(normalise, self.formula.gate, *args)
        output: Any = normalise(args[0])
        if self.names_source and output.requires_grad and is_plain(self.module):
            output.source = Source(args[0], normalise)
        return output

    def _normalise(self, weight: Tensor | None, hidden: Tensor) -> Tensor:
        offset, eps = self.formula.offset, getattr(self.module, self.formula.eps_name)
        if weight is not None and self.reader is not None and is_in_fp8(self.reader):
            return norm_with_fp8(hidden, weight, offset, eps)
        if weight is None or (offset == 0 and hidden.is_contiguous()):
            return rms_norm(hidden, hidden.shape[-1:], weight, eps)
        return norm(hidden, weight, offset, eps)


def gated(normalise: Callable[[Tensor], Tensor], place: Gate, hidden: Tensor, gate: Tensor | None = None) -> Tensor:
    """Applies a norm, with the SiLU of a gate before or after it."""
    if gate is None:
        return normalise(hidden)
    if place is Gate.BEFORE:
        return normalise(glu(gate.to(hidden.dtype), hidden, Activation.SILU))
    return glu(gate.to(hidden.dtype), normalise(hidden), Activation.SILU)


class FusedMlp(FusedOp):
    """Runs a gated MLP's activation and product as one kernel, and where it can, keeps neither for backward."""

    def __init__(self, module: nn.Module, formula: MlpFormula, layer: nn.Module | None) -> None:
        super().__init__(module)
        self.formula, self.layer = formula, layer
        self.activations = [getattr(module, name) for name in formula.others]
        self.with_collectives: Callable[[Tensor], Tensor] | None = None  # for one call: the whole MLP

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.with_collectives is not None:
            return self.with_collectives(*args)
        return super().__call__(*args, **kwargs)

    def applies(self) -> bool:
        activations = [getattr(self.module, name) for name in self.formula.others]
        return super().applies() and activations == self.activations and all(map(is_plain, activations))

    def run(self, *args: Any, **kwargs: Any) -> Tensor:
        (hidden,), row = (*args, *kwargs.values()), getattr(self.module, self.formula.row)
        if not hidden.numel():  # an expert with no tokens
            return self.run_unfused(hidden)
        outputs = [getattr(self.module, name)(hidden) for name in self.formula.columns]
        gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, -1)
        if type(row) is nn.Linear and self._may_skip_call(row):
            return glu_linear(gate, up, row.weight, self.formula.activation)
        return row(glu(gate, up, self.formula.activation))

    def _may_skip_call(self, row: nn.Linear) -> bool:
        # A checkpoint's replay skips the last matmul and all after it, which it could not within one function.
        if is_checkpointed(self.layer) or not torch.is_grad_enabled() or row.bias is not None or not is_plain(row):
            return False
        if is_in_fp8(row):
            return False
        weight = row.weight
        return weight.requires_grad and not is_partitioned(weight) and not torch.is_autocast_enabled(weight.device.type)


def is_plain(module: nn.Module, own_hook: object = None) -> bool:
    """Tells whether a call would run only the forward that the module was written with, or ours in its place."""
    if is_bare(module):
        return True
    forward = vars(module).get("forward")
    is_known = forward is None or isinstance(forward, Replacement) or is_unpatched(forward)
    return is_known and all(hook == own_hook for hook in hooks_of(module))


class FusedRope(FusedOp):
    """Runs an attention module's own forward, with our kernel in place of its rotary function."""

    def __init__(self, module: nn.Module, formula: RopeFormula) -> None:
        super().__init__(module)
        self.formula = formula

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("position_embeddings") is ROTATED:
            return self.run(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return _with_fused_rope(self.compared, self.formula)(self.module, *args, **kwargs)

    def may_rotate_early(self) -> bool:
        return self.applies() and is_unpatched(globals_of(self.compared)[ROPE_FUNCTION])


@cache
def _with_fused_rope(forward: Any, formula: RopeFormula) -> FunctionType:
    return with_inner_globals(forward, **{ROPE_FUNCTION: partial(_apply_rope, formula, globals_of(forward))})


def _apply_rope(formula: RopeFormula, home: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Takes and gives what the family's rotary function does, and leaves any unusual call to that."""
    tensors, tables, own = args[: formula.tensors], args[formula.tensors :], home[ROPE_FUNCTION]
    if len(tables) == 2 and tables[0] is None:
        return tensors
    is_by_token = kwargs == {"unsqueeze_dim": 2}  # [rows, positions, heads, D], and not [rows, heads, positions, D]
    if len(tables) != 2 or (kwargs and not is_by_token) or not is_unpatched(own):
        return own(*args, **kwargs)
    if tensors[0].ndim != 4 or len({(each.ndim, each.size(-1), each.dtype) for each in tensors}) > 1:
        return own(*args, **kwargs)
    by_token = tensors if is_by_token else tuple(each.transpose(1, 2) for each in tensors)
    rope = formula.rope(tables[0], tables[1], tensors[0].size(-1))
    if rope is None or not all(rope.suits(each.shape) for each in by_token):
        return own(*args, **kwargs)
    results = tuple(each if is_by_token else each.transpose(1, 2) for each in rotate(rope, *by_token))
    return results if formula.tensors > 1 else results[0]


class FusedDeltaRule(FusedOp):
    """Runs a gated delta net's own forward, with our form of the rule where it would run transformers' plain one."""

    def applies(self) -> bool:
        return super().applies() and not self._has_hub_kernel()

    def _has_hub_kernel(self) -> bool:
        rule = type(globals_of(self.compared)[DELTA_RULE_FUNCTION])  # of which each model has an instance of its own
        return any(type(function) is rule for function in functions_with_hub_kernels(self.module))

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return with_our_delta_rule(self.compared)(self.module, *args, **kwargs)


@cache
def with_our_delta_rule(forward: Any) -> FunctionType:
    return with_inner_globals(forward, **{DELTA_RULE_FUNCTION: partial(_apply_delta_rule, globals_of(forward))})


def _apply_delta_rule(home: Mapping[str, Any], *args: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """Takes and gives what transformers' function does, and leaves packed rows and a patched function to that."""
    own = home[DELTA_RULE_FUNCTION]
    is_usual = len(args) == 3 and args[0].numel() and kwargs.get("use_qk_l2norm_in_kernel")
    is_packed = kwargs.get("cu_seqlens") is not None or kwargs.get("seq_idx") is not None
    if is_packed or not (is_usual and is_unpatched(own) and is_unpatched(getattr(own, "forward", own))):
        return own(*args, **kwargs)
    query, key, value = args
    with torch.autocast(query.device.type, enabled=False):
        output, state = gated_delta_rule(query, key, value, kwargs["g"], kwargs["beta"], kwargs.get("initial_state"))
    return output, state if kwargs.get("output_final_state") else None
