"""Before an unproven architecture is split, a miniature of it is split and compared with the whole miniature."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.module_inject.autotp_config import AutoTPConfig
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_autotp.mesh import Group, Mesh
from hf_autotp.parallel.apply import apply_plan
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.sharding.families import WITHOUT_TP, home_of
from hf_autotp.sharding.peft import without_adapters
from hf_autotp.sharding.plan import Plan, build_plan
from hf_autotp.verify.tiny_model import ShrinkingError, build_tiny_model, sample_loss

TOLERANCE = 1e-3
_ROUNDING = 1e-5  # of the largest gradient, for the weights whose true gradient is zero
_TIMEOUT = timedelta(minutes=2)  # for which ranks wait for one that has failed in the middle of a pass


def dry_run(model: nn.Module, plan: Plan, mesh: Mesh, tp_specs: AutoTPConfig | None) -> None:
    """All ranks must call it, and all raise if the miniature's split differs. It runs on the host."""
    core = without_adapters(model)

    def compare(group: Group) -> None:
        try:
            tiny_model = _tiny_copy_of(core, plan, group.size)
            small_plan = build_plan(tiny_model, group.size, tp_specs)
            if lacking := _kinds(plan) - _kinds(small_plan):
                raise ShrinkingError(f"Its shrunken copy has no split {min(lacking)}")
        except ShrinkingError as error:
            raise ValueError(
                f"{error}, so its split cannot be tried. To go on untried, set autotp_check=False"
            ) from None
        if (difference := _difference(tiny_model, small_plan, group)) is not None:
            raise ValueError(
                f"In a shrunken copy, {difference}. Correct its plan with hf_autotp.register_family: the style "
                "'colwise_gather_output' suits any linear layer, and 'replicate' any module"
            )

    mesh.barrier(f"try the split of a {type(core).__name__}")
    with _host_group(mesh) as group:
        mesh.run_on_all(
            lambda: compare(group),
            lambda reason: ValueError(f"The split of {type(core).__name__} is not proven. {reason}. {WITHOUT_TP}"),
        )


def worst_difference(ours: Mapping[str, Tensor], true: Mapping[str, Tensor]) -> tuple[str, float] | None:
    """The name whose tensor is furthest off, with its relative error; None if all are within the tolerance."""
    floor = _ROUNDING * max(float(tensor.norm()) for tensor in true.values())
    errors = {
        name: float(((ours[name] - tensor).norm() / (tensor.norm() + floor / TOLERANCE)).nan_to_num(torch.inf))
        for name, tensor in true.items()
    }
    name = max(errors, key=errors.__getitem__)
    return (name, errors[name]) if errors[name] > TOLERANCE else None


def _tiny_copy_of(model: Any, plan: Plan, tp_size: int) -> Any:
    """A subclass may need more than a config, and a head other inputs than ours. Then what is inside will do."""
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
    owners = [block.owner for stack in plan.stacks for block in stack.blocks]
    owners += [experts.module for stack in plan.stacks for experts in stack.experts]
    return {type(owner).__name__ for owner in owners if not type(owner).__module__.startswith("liger_kernel.")}


def _difference(model: Any, plan: Plan, group: Group) -> str | None:
    weights = {parameter: parameter.data for parameter in model.parameters()}
    true_loss, true_gradients = _loss_and_gradients(deepcopy(model))  # a recurrent model keeps state from a pass
    apply_plan(model, plan, group)
    shardings = shardings_of(model)
    for parameter, sharding in shardings.items():
        parameter.data = sharding.spec.cut(weights[parameter], group.rank).clone()
    group.barrier("run the split miniature")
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


@torch.enable_grad()
def _loss_and_gradients(model: Any) -> tuple[float, dict[str, Tensor]]:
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
def _host_group(mesh: Mesh) -> Iterator[Group]:
    """The TP group with channels of its own, which a failure may leave in any state."""
    everyone, size = range(dist.get_world_size()), mesh.tp.size
    members = [list(everyone[first : first + size]) for first in everyone[::size]]
    channel, _ = dist.new_subgroups_by_enumeration(members, _TIMEOUT, "gloo")
    try:
        yield replace(mesh.tp, device_group=channel, cpu_group=channel)
    finally:
        dist.destroy_process_group(channel)
