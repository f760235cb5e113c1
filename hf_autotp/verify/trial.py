"""Applies a plan to a tiny model, and compares the result with the model as it was."""

import gc
import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_autotp.deferred import HOST
from hf_autotp.mesh import Group
from hf_autotp.parallel.apply import apply_plan
from hf_autotp.parallel.chunked_loss import chunked_loss
from hf_autotp.parallel.hooks import Hooks
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.rng import fork_rng
from hf_autotp.sharding.plan import Plan
from hf_autotp.verify.tiny_model import sample_inputs, sample_loss, with_labels

TOLERANCE = 1e-3
_ROUNDING = 1e-5  # of the largest gradient, for the weights whose true gradient is zero
# A stack uses these before its first layer, or hands them to its blocks. Any other argument must be seen in use.
_USUAL_ARGUMENTS = """
    input_ids inputs_embeds attention_mask position_ids token_type_ids per_layer_inputs encoder_hidden_states
    encoder_attention_mask cache use_cache past_key_values cache_position logits_to_keep output_hidden_states
    output_attentions output_router_logits return_dict args kwargs
"""


class MismatchError(Exception):
    """Says how a tiny model under a plan differs from the model as it was, or why that cannot be told."""


class Result(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]


class Reference:
    """A tiny model that is left as it is, with the batch and the mode in which copies of it are compared with it."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self.inputs = model.eval(), sample_inputs(deepcopy(model).eval())
        model.train(self._trains_without_chance())
        self.result = _result_of(self.copy(), self.sample_loss)

    def copy(self) -> PreTrainedModel:
        return deepcopy(self._model)  # a recurrent model keeps state from a pass

    def sample_loss(self, model: PreTrainedModel) -> Tensor:
        return sample_loss(model, self.inputs)

    def own_loss(self, model: PreTrainedModel) -> Tensor:
        return model(**with_labels(self.inputs), return_dict=True)["loss"]

    @torch.no_grad()
    def _trains_without_chance(self) -> bool:
        """Tells whether training mode, which may run other code, gives the same loss for any random numbers."""
        try:
            first, second = (sample_loss(self.copy().train(), self.inputs, seed) for seed in (1, 2))
        except Exception:  # an architecture's own code, which may need more inputs to train
            return False
        return bool(first == second)


def try_plan(reference: Reference, make_plan: Callable[[nn.Module], Plan], group: Group) -> None:
    """Raises a `MismatchError` unless a copy under the plan equals the reference. The whole group must call it."""
    model = reference.copy()
    plan = make_plan(model)
    weights = {parameter: parameter.data for parameter in model.parameters()}
    coverage = _Coverage(model, plan, group)
    hooks, _ = apply_plan(model, plan, group)
    hooks.extend(coverage.hooks)  # or they would be warned of as a script's
    for parameter, sharding in shardings_of(model).items():
        parameter.data = sharding.spec.cut(weights[parameter], group.rank).clone()

    _require_equal(_sharded_result(model, reference.sample_loss, group), reference.result)
    coverage.require_complete()
    if plan.capabilities.chunked_loss:
        _try_chunked_loss(model, plan, reference, group)


def worst_difference(ours: Mapping[str, Tensor], true: Mapping[str, Tensor]) -> tuple[str, float] | None:
    """Returns the name whose tensor is furthest off, with its relative error, or None if all are within tolerance."""
    floor = _ROUNDING * max(float(tensor.norm()) for tensor in true.values())
    errors = {
        name: float(((ours[name] - tensor).norm() / (tensor.norm() + floor / TOLERANCE)).nan_to_num(torch.inf))
        for name, tensor in true.items()
    }
    name = max(errors, key=errors.__getitem__)
    return (name, errors[name]) if errors[name] > TOLERANCE else None


class _Coverage:
    """Notes what a pass reaches of the stacks with sequence parallelism and of the towers."""

    def __init__(self, model: nn.Module, plan: Plan, group: Group) -> None:
        names = {module: name for name, module in model.named_modules()}
        sequences = [stack for stack in plan.stacks if stack.capabilities.sequence_parallel]
        self._group, self._unreached, self.hooks = group, dict[Any, str](), Hooks()
        for part in (part for stack in (*sequences, *plan.towers) for part in stack.parts if part.specs()):
            self._unreached[part.module] = f"no input reaches {names[part.module]}"
            self.hooks.before(part.module, partial(self._note_part, names[part.module]), with_kwargs=True)
        for stack in sequences:
            for name in inspect.signature(stack.model.forward).parameters.keys() - set(_USUAL_ARGUMENTS.split()):
                self._unreached[stack.model, name] = f"no input gives {type(stack.model).__name__} its {name}"
            self.hooks.before(stack.model, self._note_arguments, with_kwargs=True)

    def require_complete(self) -> None:
        if self._unreached:
            raise MismatchError(min(self._unreached.values()))

    def _note_part(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Collectives of different sizes would end the process, where this raises.
        shape = next((list(each.shape) for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
        self._group.barrier(f"pass {shape} to {name}")
        self._unreached.pop(module, None)

    def _note_arguments(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for name, value in kwargs.items():
            if value is not None and not (isinstance(value, list | tuple) and not value):
                self._unreached.pop((model, name), None)


def _try_chunked_loss(model: PreTrainedModel, plan: Plan, reference: Reference, group: Group) -> None:
    try:
        true = _result_of(reference.copy(), reference.own_loss)
    except Exception:  # an architecture's own code, on labels that it may not take
        raise MismatchError("the model computes no loss from token labels") from None

    def loss_of(model: PreTrainedModel) -> Tensor:
        with chunked_loss(model, plan) as deferral:
            loss = reference.own_loss(model)
        if deferral.read_by is not None or not deferral.has_scored:
            raise MismatchError(f"the loss needs the logits for {deferral.read_by or 'something else'}")
        if deferral.calls:
            gc.collect()
        if deferral.calls:
            raise MismatchError("the model keeps its logits")
        return loss

    _require_equal(_sharded_result(model, loss_of, group), true)


def _require_equal(ours: Result, true: Result) -> None:
    matrices = {name: gradient for name, gradient in true.gradients.items() if gradient.ndim > 1}  # which a plan cuts
    if (worst := worst_difference(ours.gradients, true.gradients)) is not None:
        worst = worst_difference(ours.gradients, matrices) or worst
        raise MismatchError(f"the gradient of {worst[0]} is off by {worst[1]:.1%}")
    if not abs(ours.loss - true.loss) <= TOLERANCE * abs(true.loss):
        raise MismatchError(f"the loss is {ours.loss:.4f}, not {true.loss:.4f}")


def _sharded_result(model: PreTrainedModel, loss_of: Callable[[PreTrainedModel], Tensor], group: Group) -> Result:
    """Returns the loss and the full gradients."""

    def in_step(model: PreTrainedModel) -> Tensor:
        loss = loss_of(model)
        group.barrier("run backward through the tiny model")
        return loss

    group.barrier("run the sharded tiny model")
    try:
        loss, gradients = _result_of(model, in_step)
    except MismatchError:
        raise
    except Exception as error:  # an architecture's own code, on shards that it does not expect
        reason = " ".join(str(error).split())
        raise MismatchError(f"the split model fails in {_failing_module(model, error)} ({reason:.200})") from None
    shardings = shardings_of(model)
    for name, parameter in model.named_parameters():
        if parameter in shardings:
            gradients[name] = shardings[parameter].gather(gradients[name])
    return Result(loss, gradients)


@torch.enable_grad()
def _result_of(model: PreTrainedModel, loss_of: Callable[[PreTrainedModel], Tensor]) -> Result:
    model.zero_grad()
    with fork_rng(HOST, 0):
        loss = loss_of(model)
        loss.backward()
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    return Result(loss.item(), gradients)


def _failing_module(model: nn.Module, error: Exception) -> str:
    names, innermost, trace = {id(module): name for name, module in model.named_modules()}, "", error.__traceback__
    while trace is not None:
        innermost, trace = names.get(id(trace.tb_frame.f_locals.get("self")), innermost), trace.tb_next
    return innermost or "its forward or backward pass"
