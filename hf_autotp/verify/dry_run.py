"""Shards a tiny copy of an untested architecture, and compares it with the full copy, before the model is sharded."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist
from deepspeed.module_inject.autotp_config import AutoTPConfig
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Group, Mesh, tp_groups
from hf_autotp.parallel.apply import apply_plan
from hf_autotp.parallel.causal_loss import chunked_loss
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.sharding.capabilities import TESTED_TRANSFORMERS
from hf_autotp.sharding.families import WITHOUT_TP, home_of
from hf_autotp.sharding.parts import Block, Experts
from hf_autotp.sharding.peft import without_adapters
from hf_autotp.sharding.plan import Plan, build_plan
from hf_autotp.verify.tiny_model import ShrinkingError, build_tiny_model, sample_inputs, sample_loss

TOLERANCE = 1e-3
_ROUNDING = 1e-5  # of the largest gradient, for the weights whose true gradient is zero
_LOGIT_SCALE = 100
_TIMEOUT = timedelta(minutes=2)  # for which ranks wait for one that has failed in the middle of a pass


def dry_run(model: nn.Module, plan: Plan, mesh: Mesh, tp_specs: AutoTPConfig | None) -> None:
    """Shards a tiny copy of `model` on the host, and raises on all ranks if its results differ from the full copy's."""
    core = without_adapters(model)

    def compare(group: Group) -> None:
        try:
            tiny_model = _tiny_copy_of(core, plan, group.size)
            tiny_plan = build_plan(tiny_model, group.size, tp_specs)
            if lacking := _kinds(plan) - _kinds(tiny_plan):
                raise ShrinkingError(f"Its shrunken copy has no split {min(lacking)}")
        except ShrinkingError as error:
            raise RefusalError(
                f"{error}, so its split cannot be tried. To go on untried, set autotp_check=False"
            ) from None
        full_model = deepcopy(tiny_model)  # a recurrent model keeps state from a pass
        if (difference := _difference(tiny_model, full_model, tiny_plan, group)) is not None:
            raise RefusalError(
                f"In a shrunken copy, {difference}. Correct its plan with hf_autotp.register_family: the style "
                "'colwise_gather_output' suits any linear layer, and 'replicate' any module"
            )
        if tiny_plan.capabilities.chunked_loss and not _has_same_own_loss(tiny_model, full_model, tiny_plan):
            raise RefusalError(
                "In a shrunken copy, the loss without whole logits differs from the model's own. Run: pip install "
                f"transformers=={TESTED_TRANSFORMERS[-1]}, or have it gather its logits by calling "
                f"hf_autotp.register_family({core.config.model_type!r}, sequence_parallel=True)"
            )

    mesh.barrier(f"try the split of a {type(core).__name__}")
    with _cpu_group(mesh) as group:
        mesh.run_on_all(
            lambda: compare(group),
            lambda reason: RefusalError(f"The split of {type(core).__name__} is not proven. {reason}. {WITHOUT_TP}"),
        )


def worst_difference(ours: Mapping[str, Tensor], true: Mapping[str, Tensor]) -> tuple[str, float] | None:
    """Returns the name whose tensor is furthest off, with its relative error, or None if all are within tolerance."""
    floor = _ROUNDING * max(float(tensor.norm()) for tensor in true.values())
    errors = {
        name: float(((ours[name] - tensor).norm() / (tensor.norm() + floor / TOLERANCE)).nan_to_num(torch.inf))
        for name, tensor in true.items()
    }
    name = max(errors, key=errors.__getitem__)
    return (name, errors[name]) if errors[name] > TOLERANCE else None


def _tiny_copy_of(model: PreTrainedModel, plan: Plan, tp_size: int) -> PreTrainedModel:
    """Returns a tiny copy of the model, or else of what is inside it.

    A subclass may need more than a config, and a head other inputs than ours.
    """
    inner = model.base_model, *(stack.model for stack in plan.stacks)
    parts = [part for part in (model, *inner) if isinstance(part, PreTrainedModel)]
    configs = {kind: part.config for part in parts for kind in (type(part), _class_at_home(part))}
    failures = []
    for kind, config in configs.items():
        try:
            return build_tiny_model(kind, config, tp_size)
        except ShrinkingError as error:
            failures.append(error)
    raise failures[0]


def _class_at_home(model: nn.Module) -> type:
    return next(kind for kind in type(model).__mro__ if kind.__module__ == home_of(model))


def _kinds(plan: Plan) -> set[str]:
    """Returns the class names of the blocks and the experts that a plan shards."""
    kinds = {type(part.module) for part in plan.parts if isinstance(part, Block | Experts)}
    return {kind.__name__ for kind in kinds if not kind.__module__.startswith("liger_kernel.")}


def _difference(model: PreTrainedModel, full_model: PreTrainedModel, plan: Plan, group: Group) -> str | None:
    """Shards `model`, and describes how its loss or gradients then differ from those of `full_model`."""
    weights = {parameter: parameter.data for parameter in model.parameters()}
    true_loss, true_gradients = _loss_and_gradients(full_model)
    apply_plan(model, plan, group)
    shardings = shardings_of(model)
    for parameter, sharding in shardings.items():
        parameter.data = sharding.spec.cut(weights[parameter], group.rank).clone()
    group.barrier("run the sharded tiny model")
    try:
        loss, gradients = _loss_and_gradients(model)
    except Exception as error:  # an architecture's own code, on shards that it does not expect
        return f"the split model fails in {_failing_module(model, error)} ({' '.join(str(error).split()):.200})"
    for name, parameter in model.named_parameters():
        if parameter in shardings:
            gradients[name] = shardings[parameter].gather(gradients[name])
    if (worst := worst_difference(gradients, true_gradients)) is not None:
        return f"the gradient of {worst[0]} is off by {worst[1]:.1%}"
    return None if abs(loss - true_loss) <= TOLERANCE * true_loss else f"the loss is {loss:.4f}, not {true_loss:.4f}"


@torch.no_grad()
def _has_same_own_loss(model: PreTrainedModel, full_model: PreTrainedModel, plan: Plan) -> bool:
    """Compares the chunked loss with the model's own, on logits that are large enough to show a cap."""
    for each in (model, full_model):
        each.get_output_embeddings().weight.mul_(_LOGIT_SCALE)
    inputs = sample_inputs(model)
    with chunked_loss(model, plan):
        loss = model(**inputs, labels=inputs["input_ids"]).loss
    return bool(loss.isclose(full_model(**inputs, labels=inputs["input_ids"]).loss, rtol=TOLERANCE))


@torch.enable_grad()
def _loss_and_gradients(model: PreTrainedModel) -> tuple[float, dict[str, Tensor]]:
    model.eval().zero_grad()
    loss = sample_loss(model)
    loss.backward()
    return loss.item(), {
        name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()
    }


def _failing_module(model: nn.Module, error: Exception) -> str:
    names, innermost, trace = {id(module): name for name, module in model.named_modules()}, "", error.__traceback__
    while trace is not None:
        innermost, trace = names.get(id(trace.tb_frame.f_locals.get("self")), innermost), trace.tb_next
    return innermost or "its forward or backward pass"


@contextmanager
def _cpu_group(mesh: Mesh) -> Iterator[Group]:
    """Returns the TP group with channels of its own, which a failure may leave in any state."""
    members = [list(ranks) for ranks in tp_groups(mesh.tp.size)]
    channel, _ = dist.new_subgroups_by_enumeration(members, _TIMEOUT, "gloo")
    try:
        yield replace(mesh.tp, device_group=channel, cpu_group=channel)
    finally:
        dist.destroy_process_group(channel)
