"""Builds a model's plan: what is sharded and how, and which of our fused ops stand in for its modules."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from deepspeed.module_inject.autotp_config import AutoTPConfig
from torch import nn
from transformers import PreTrainedModel

from hf_autotp._upstream import untested_releases
from hf_autotp.errors import RefusalError
from hf_autotp.sharding.capabilities import ALL_EXTRAS, Capabilities, Extra, Extras, of_model
from hf_autotp.sharding.families import WITHOUT_TP, family_of
from hf_autotp.sharding.formulas import DeltaRuleFormula, Formula, MlpFormula, NormFormula, RopeFormula
from hf_autotp.sharding.matching import find_formulas
from hf_autotp.sharding.obstacles import require_plain
from hf_autotp.sharding.parts import FULL_ON_EACH_RANK, Experts, Part, Remark, Specs, linear_specs
from hf_autotp.sharding.peft import require_splittable_adapters, without_adapters
from hf_autotp.sharding.quantization import require_splittable_quantization
from hf_autotp.sharding.spec import ShardSpec
from hf_autotp.sharding.stacks import OWN_LINEAR, Stack, plan_stack, plan_tower
from hf_autotp.sharding.survey import Survey, inner_models
from hf_autotp.sharding.vocabulary import has_plain_head, heads_of_own_class, plan_vocabulary

_UNFUSED = "not fused, since no fused op computes the same"
_FUSED_OPS = {NormFormula: "norms", RopeFormula: "RoPE", MlpFormula: "gated MLPs", DeltaRuleFormula: "delta rule"}


@dataclass(frozen=True)
class Plan:
    tp_size: int
    capabilities: Capabilities
    fusions: dict[nn.Module, Formula]
    remarks: list[str]  # what a user would not expect of it
    stacks: list[Stack] = field(default_factory=list)
    towers: list[Stack] = field(default_factory=list)  # those that are sharded
    vocabulary: dict[nn.Module, ShardSpec] = field(default_factory=dict)  # the embeddings and the heads
    inner: dict[nn.Module, "Plan"] = field(default_factory=dict)  # of the transformers models in a script's own module

    @property
    def all_stacks(self) -> list[Stack]:
        return self.stacks + self.towers

    @property
    def parts(self) -> list[Part]:
        return [part for stack in self.all_stacks for part in stack.parts]

    @property
    def deals_experts(self) -> bool:
        return any(isinstance(part, Experts) and part.owned is not None for part in self.parts)

    @property
    def fused_ops(self) -> list[str]:
        """Returns the words for the kinds of fused op that it has."""
        kinds = set(map(type, self.fusions.values()))
        return [word for kind, word in _FUSED_OPS.items() if kind in kinds]

    def by_model(self, model: nn.Module) -> dict[nn.Module, "Plan"]:
        """Returns the plan of each transformers model in `model`, whose plan this is."""
        return self.inner or {model: self}

    def specs(self) -> Specs:
        specs = {layer: linear_specs(layer, spec) for layer, spec in self.vocabulary.items()}
        for part in self.parts:
            specs |= part.specs()
        return specs


def build_plan(
    model: nn.Module, tp_size: int, tp_specs: AutoTPConfig | None = None, extras: Extras = ALL_EXTRAS
) -> Plan:
    """Returns the plan of `model`, or raises the reason why it has none. The model is left as it is.

    The plan has each of the `extras` that the model's structure allows.
    """
    if not (models := inner_models(model)):
        raise RefusalError(
            f"{type(model).__name__} cannot be split, for it is no transformers model and holds none. {WITHOUT_TP}"
        )
    if models != [model]:  # a script's own module reads their logits
        extras -= {Extra.CHUNKED_LOSS}
    plans = {each: _plan_model(each, Survey(each, tp_specs, model, extras), tp_size, tp_specs) for each in models}
    plan = plans[model] if model in plans else _joined(model, plans)
    if not plan.specs():
        raise RefusalError(f"{type(without_adapters(model)).__name__} has no layer that can be split. {WITHOUT_TP}")
    return plan


def plan_without_tp(model: nn.Module, extras: Extras = ALL_EXTRAS) -> Plan:
    """Returns the plan that shards nothing: that of the fused ops and the chunked loss. It refuses no model."""
    if (models := inner_models(model)) == [model]:
        return _plan_kernels(without_adapters(model), extras)
    plans = {each: _plan_kernels(without_adapters(each), extras - {Extra.CHUNKED_LOSS}) for each in models}
    fusions = {module: formula for plan in plans.values() for module, formula in plan.fusions.items()}
    return Plan(1, Capabilities(), fusions, [], inner=plans)


def _plan_kernels(model: PreTrainedModel, extras: Extras, is_users: bool = False) -> Plan:
    formulas = find_formulas(model)
    fusions = {module: formula for module, formula in formulas.items() if formula is not None}
    unfused = [Remark(_UNFUSED, type(module).__name__) for module in formulas if module not in fusions]
    claims = _claims(model, is_users)
    capabilities = replace(
        claims,
        chunked_loss=Extra.CHUNKED_LOSS in extras and has_plain_head(model),
        skips_dry_run=claims.skips_dry_run and not unfused,  # or its code is not what we have tested
    )
    return Plan(1, capabilities, fusions if Extra.FUSED_OPS in extras else {}, _as_lines(unfused))


def _joined(module: nn.Module, plans: dict[nn.Module, Plan]) -> Plan:
    """Returns the plan of a script's own module: that of each model inside it, and the rest replicated."""
    inside = {weight for model in plans for weight in model.parameters()}
    own = [name.rpartition(".")[0] or name for name, weight in module.named_parameters() if weight not in inside]
    remarks = [line for plan in plans.values() for line in plan.remarks]
    remarks += _as_lines(Remark(FULL_ON_EACH_RANK, name.partition(".")[0]) for name in own)
    stacks = [stack for plan in plans.values() for stack in plan.stacks]
    return Plan(
        next(iter(plans.values())).tp_size,
        of_model(Capabilities(), [stack.capabilities for stack in stacks]),
        {fused: formula for plan in plans.values() for fused, formula in plan.fusions.items()},
        remarks,
        stacks,
        towers=[tower for plan in plans.values() for tower in plan.towers],
        vocabulary={layer: spec for plan in plans.values() for layer, spec in plan.vocabulary.items()},
        inner=plans,
    )


def _plan_model(model: nn.Module, survey: Survey, tp_size: int, tp_specs: AutoTPConfig | None) -> Plan:
    require_splittable_quantization(model)
    require_splittable_adapters(model)
    if tp_specs is not None and not survey.follows(tp_specs):
        warnings.warn(
            f"No pattern of tensor_parallel.partition_config or preset_model matches a layer of "
            f"{type(survey.core).__name__}, so its layers stay whole on each rank. A pattern is a regular expression "
            "for a weight's full name, such as '.*q_proj\\.weight$'. Correct them, or delete the setting.",
            stacklevel=2,
        )
    is_users = tp_specs is not None
    stacks = [plan_stack(each, survey, tp_size, _claims(each, is_users)) for each in survey.stacks]
    towers = {tower: plan_tower(tower, survey, tp_size) for tower in survey.towers}
    sharded_towers = [stack for stack in towers.values() if stack is not None]
    vocabulary = plan_vocabulary(survey, tp_size)
    for layer in vocabulary:
        require_plain(layer, survey.names[layer])
    for stack in stacks:
        stack.require_applicable(survey)

    kernels = _plan_kernels(survey.core, survey.extras, is_users)
    capabilities = of_model(kernels.capabilities, [stack.capabilities for stack in (*stacks, *sharded_towers)])
    remarks = [Remark(FULL_ON_EACH_RANK, type(tower).__name__) for tower, stack in towers.items() if stack is None]
    remarks += [remark for stack in (*stacks, *sharded_towers) for remark in stack.remarks()]
    remarks += [Remark(OWN_LINEAR, type(head).__name__) for head in heads_of_own_class(survey.core)]
    lines = _as_lines(remarks) + kernels.remarks
    return Plan(tp_size, capabilities, kernels.fusions, lines, stacks, sharded_towers, vocabulary)


def _claims(model: PreTrainedModel, is_users: bool) -> Capabilities:
    """Returns what our tests have shown of the model's family. `is_users` marks a user's own plan."""
    is_tested = family_of(model).is_tested and not is_users
    return Capabilities(equal_gradients=is_tested, skips_dry_run=is_tested and not untested_releases())


def _as_lines(remarks: Iterable[Remark]) -> list[str]:
    names: dict[str, list[str]] = {}
    for remark in sorted(set(remarks)):
        names.setdefault(remark.text, []).append(remark.name)
    return [f"{text}: {', '.join(each)}" for text, each in names.items()]
