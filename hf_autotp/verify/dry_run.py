"""Decides which extras a model gets, by trying its plan on a tiny copy on the host before the model is sharded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property, partial

import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel

from hf_autotp import _upstream
from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Group, Mesh, tp_groups
from hf_autotp.sharding.capabilities import ALL_EXTRAS, Extra, Extras
from hf_autotp.sharding.families import WITHOUT_TP, family_of, home_of, is_unpatched
from hf_autotp.sharding.parts import Attention, Block, Experts, Gathered, GroupedLinear
from hf_autotp.sharding.peft import without_adapters
from hf_autotp.sharding.plan import Plan
from hf_autotp.verify.tiny_model import ShrinkingError, build_tiny_model
from hf_autotp.verify.trial import MismatchError, Reference, try_plan

MakePlan = Callable[[nn.Module, Extras], Plan]

_UNCHECKED = "with autotp_check=False, it gets only what needs no dry run"
_TIMEOUT = timedelta(minutes=2)  # for which ranks wait for one that has failed in the middle of a pass


def proven_plan(model: nn.Module, plan: Plan, make_plan: MakePlan, mesh: Mesh, checks: bool) -> Plan:
    """Returns `plan` without the extras that the dry run refutes, or that would need one if it `checks` nothing."""
    lost: dict[Extra, str] = {}
    for inner, own_plan in plan.by_model(model).items():
        if not _needs_dry_run(inner, own_plan):
            continue
        if checks:
            lost |= dry_run(inner, own_plan, make_plan, mesh)
        else:
            lost |= dict.fromkeys(ALL_EXTRAS - _extras_without_dry_run(inner, own_plan), "")
    if not lost:
        return plan
    plan = make_plan(model, ALL_EXTRAS - lost.keys())
    reasons = [f"without {extra.value}: {reason}" for extra, reason in lost.items() if reason]
    return replace(plan, remarks=plan.remarks + (reasons if checks else [_UNCHECKED]))


def _extras_without_dry_run(model: nn.Module, plan: Plan) -> Extras:
    """Returns the extras that a model gets untried: those that our tests, or its family's declaration, vouch for."""
    core, extras = without_adapters(model), {Extra.FUSED_OPS}  # each of which has been compared with its module
    is_vouched_for = all(family_of(stack.model).sequence_parallel for stack in plan.stacks)
    if is_vouched_for and not any(isinstance(part, Gathered) for stack in plan.stacks for part in stack.parts):
        extras.add(Extra.SEQUENCE_PARALLEL)
    if all(family_of(stack.model).is_tested for stack in plan.stacks):
        extras.add(Extra.EXPERT_PARALLEL)
    if family_of(core).is_tested and is_unpatched(type(core).forward):
        extras.add(Extra.CHUNKED_LOSS)
    return frozenset(extras)


def _needs_dry_run(model: nn.Module, plan: Plan) -> bool:
    if not (plan.specs() if plan.tp_size > 1 else plan.fusions or plan.capabilities.chunked_loss):
        return False
    has_own_forward = not is_unpatched(type(without_adapters(model)).forward)
    return not plan.capabilities.skips_dry_run or (plan.capabilities.chunked_loss and has_own_forward)


def dry_run(model: nn.Module, plan: Plan, make_plan: MakePlan, mesh: Mesh) -> dict[Extra, str]:
    """Returns the extras of `plan` that are not proven, each with the reason, alike on all ranks.

    It raises on all ranks if a plan without any is wrong too.
    """
    core = without_adapters(model)
    mesh.barrier(f"try the split of a {type(core).__name__}")
    trials = _Trials(model, plan, make_plan, mesh)
    if (first_failure := trials.failure_with(ALL_EXTRAS)) is None:
        return {}
    if plan.capabilities.skips_dry_run:  # only its own loss is new
        return {Extra.CHUNKED_LOSS: first_failure}
    kept, lost = Extras(), {}
    if plan.specs() and (failure := trials.failure_with(kept)) is not None:
        raise RefusalError(
            f"The split of {type(core).__name__} is not proven. {_way_out(failure, trials)}. {WITHOUT_TP}"
        )
    for extra in Extra:
        changes_plan = trials.plan_with(kept | {extra}) != trials.plan_with(kept)
        if not changes_plan or (failure := trials.failure_with(kept | {extra})) is None:
            kept |= {extra}
        else:
            lost[extra] = failure
    return lost


def _way_out(failure: str, trials: "_Trials") -> str:
    if trials.is_untried:
        return f"{failure}, so its split cannot be tried. To go on untried, set autotp_check=False"
    return (
        f"In a shrunken copy, {failure}. Correct its plan with hf_autotp.register_family: the style "
        "'colwise_gather_output' suits any linear layer, and 'replicate' any module"
    )


@dataclass
class _Trials:
    """Tries plans on one tiny copy of a model. All ranks must call its methods."""

    model: nn.Module
    plan: Plan  # with all extras
    make_plan: MakePlan
    mesh: Mesh
    is_untried: bool = False  # whether the last failure was the tiny copy's, and not the plan's

    def __post_init__(self) -> None:
        self._plans = {ALL_EXTRAS: self.plan}

    def plan_with(self, extras: Extras) -> Plan:
        if extras not in self._plans:
            self._plans[extras] = self.make_plan(self.model, extras)
        return self._plans[extras]

    def failure_with(self, extras: Extras) -> str | None:
        """Returns the first rank's reason why the plan with these extras is not proven, or None if it is."""
        failure, self.is_untried = None, False
        with _cpu_group(self.mesh) as group, _upstream.without_gpu_kernels():
            try:
                if isinstance(self._reference, ShrinkingError):
                    raise self._reference
                try_plan(self._reference, partial(self._tiny_plan, extras), group)
            except ShrinkingError as error:
                failure, self.is_untried = str(error), True
            except MismatchError as error:
                failure = str(error)
            except Exception as error:  # an architecture's own code, or another rank that has failed
                failure = f"{type(error).__name__}: {error}"
        return self.mesh.first_reason(failure)

    @cached_property
    def _reference(self) -> Reference | ShrinkingError:
        try:
            return Reference(_tiny_copy_of(without_adapters(self.model), self.plan))
        except ShrinkingError as error:
            return error
        except Exception as error:  # an architecture's own code
            return ShrinkingError(f"Its shrunken copy cannot be trained ({type(error).__name__}: {error!s:.200})")

    def _tiny_plan(self, extras: Extras, tiny_model: nn.Module) -> Plan:
        """Returns the tiny copy's plan, which must have all that the model's has, and no further extra."""
        plan = self.plan_with(extras)
        has_it = {
            Extra.TOWERS: bool(plan.towers),
            Extra.SEQUENCE_PARALLEL: plan.capabilities.sequence_parallel,
            Extra.EXPERT_PARALLEL: plan.deals_experts,
            Extra.CHUNKED_LOSS: plan.capabilities.chunked_loss,
        }
        tiny_plan = self.make_plan(tiny_model, Extras(extra for extra in extras if has_it.get(extra, True)))
        if lacking := _features(plan) - _features(tiny_plan):
            raise ShrinkingError(f"Its shrunken copy has no {min(lacking)}")
        is_same_head = type(tiny_model).forward is type(without_adapters(self.model)).forward
        if plan.capabilities.chunked_loss and not (tiny_plan.capabilities.chunked_loss and is_same_head):
            raise ShrinkingError("Its shrunken copy lacks its loss")
        return tiny_plan


def _tiny_copy_of(model: PreTrainedModel, plan: Plan) -> PreTrainedModel:
    """Returns a tiny copy of the model, or else of what is inside it.

    A subclass may need more than a config, and a head other inputs than ours.
    """
    inner = model.base_model, *(stack.model for stack in plan.stacks)
    parts = [part for part in (model, *inner) if isinstance(part, PreTrainedModel)]
    configs = {kind: part.config for part in parts for kind in (type(part), _class_at_home(part))}
    failures = []
    for kind, config in configs.items():
        try:
            return build_tiny_model(kind, config, plan.tp_size)
        except ShrinkingError as error:
            failures.append(error)
    raise failures[0]


def _class_at_home(model: nn.Module) -> type:
    return next(kind for kind in type(model).__mro__ if kind.__module__ == home_of(model))


def _features(plan: Plan) -> set[str]:
    """Describes the blocks, experts and towers that a plan shards, and the stacks whose tokens it does."""
    kinds = {type(part.module) for part in plan.parts if isinstance(part, Block | Experts | GroupedLinear)}
    kinds |= {type(part.indexer.module) for part in plan.parts if isinstance(part, Attention) and part.indexer}
    kinds |= {type(tower.model) for tower in plan.towers}
    sharded = {f"split {kind.__name__}" for kind in kinds if not kind.__module__.startswith("liger_kernel.")}
    if plan.deals_experts:
        sharded.add(Extra.EXPERT_PARALLEL.value)
    sequences = (stack.model for stack in plan.stacks if stack.capabilities.sequence_parallel)
    return sharded | {f"sequence parallelism in {type(model).__name__}" for model in sequences}


@contextmanager
def _cpu_group(mesh: Mesh) -> Iterator[Group]:
    """Returns the TP group with channels of its own, which a failure may leave in any state."""
    if mesh.tp.size == 1:
        yield mesh.tp
        return
    members = [list(ranks) for ranks in tp_groups(mesh.tp.size)]
    channel, _ = dist.new_subgroups_by_enumeration(members, _TIMEOUT, "gloo")
    try:
        yield replace(mesh.tp, device_group=channel, cpu_group=channel)
    finally:
        dist.destroy_process_group(channel)
