"""Builds a model's sharding plan. Each part takes the best sharding that its structure allows:

attention by heads, an MLP and experts by features  ->  else each linear layer by itself  ->  else replicated
"""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from deepspeed.module_inject.autotp_config import AutoTPConfig
from torch import nn
from transformers import PreTrainedModel

from hf_autotp._upstream import shape_of
from hf_autotp.errors import RefusalError
from hf_autotp.sharding.attention import is_attention
from hf_autotp.sharding.blocks import find_blocks
from hf_autotp.sharding.capabilities import Capabilities, is_tested_release, of_model
from hf_autotp.sharding.experts import plan_experts
from hf_autotp.sharding.families import WITHOUT_TP, Family, family_of, is_stock
from hf_autotp.sharding.formulas import find_changed_formula
from hf_autotp.sharding.obstacles import require_plain, require_unobserved, require_unquantised
from hf_autotp.sharding.parts import (
    FULL_ON_EACH_RANK,
    Block,
    Gathered,
    Member,
    Part,
    Remark,
    Replicated,
    Specs,
    linear_specs,
)
from hf_autotp.sharding.peft import layers_behind, parameter_adapters, require_splittable_adapters, without_adapters
from hf_autotp.sharding.spec import ShardSpec
from hf_autotp.sharding.styles import Style
from hf_autotp.sharding.survey import Survey, features_of, inner_models, is_linear
from hf_autotp.sharding.vocabulary import heads_of_own_class, plan_vocabulary

_FEWEST_GATHERED_OUTPUTS = 16  # a smaller layer is not worth two collectives
_OWN_LINEAR = f"{FULL_ON_EACH_RANK}, as a subclass of nn.Linear with a forward or weights of its own"
_CHANGED_FORMULA = "no fused ops, since this release of transformers computes something else in"


@dataclass(frozen=True)
class Stack:
    """A transformers model's own layers, with the parts that they are made of."""

    model: PreTrainedModel
    layers: list[nn.Module]
    parts: list[Part]
    capabilities: Capabilities
    remarks: list[Remark]

    @property
    def blocks(self) -> list[Block]:
        return [part for part in self.parts if isinstance(part, Block)]

    def on_shards(self) -> list[Member]:
        """Returns the modules and parameters that see only a rank's tokens, heads or features."""
        if not self.capabilities.sequence_parallel:
            return [member for part in self.parts for member in part.on_shards()]
        children = list(self.model.children())  # the layers, and all that follows them
        return children[next(index for index, child in enumerate(children) if self.layers[0] in child.modules()) :]


@dataclass(frozen=True)
class Plan:
    tp_size: int
    family: Family  # of the outermost transformers model
    capabilities: Capabilities
    stacks: list[Stack]
    vocabulary: dict[nn.Module, ShardSpec]  # the embeddings and the heads
    remarks: list[str]  # what a user would not expect of it
    inner: dict[nn.Module, "Plan"] = field(default_factory=dict)  # of the transformers models in a script's own module

    @property
    def parts(self) -> list[Part]:
        return [part for stack in self.stacks for part in stack.parts]

    def by_model(self, model: nn.Module) -> dict[nn.Module, "Plan"]:
        """Returns the plan of each transformers model in `model`, whose plan this is."""
        return self.inner or {model: self}

    def specs(self) -> Specs:
        specs = {layer: linear_specs(layer, spec) for layer, spec in self.vocabulary.items()}
        for part in self.parts:
            specs |= part.specs()
        return specs


def build_plan(model: nn.Module, tp_size: int, tp_specs: AutoTPConfig | None = None) -> Plan:
    """Returns the plan of `model`, or raises the reason why it has none. The model is left as it is."""
    if not (models := inner_models(model)):
        raise RefusalError(
            f"{type(model).__name__} cannot be split, for it is no transformers model and holds none. {WITHOUT_TP}"
        )
    plans = {each: _plan_model(each, model, tp_size, tp_specs) for each in models}
    plan = plans[model] if model in plans else _joined(model, plans)
    if not plan.specs():
        raise RefusalError(f"{type(without_adapters(model)).__name__} has no layer that can be split. {WITHOUT_TP}")
    return plan


def _joined(module: nn.Module, plans: dict[nn.Module, Plan]) -> Plan:
    """Returns the plan of a script's own module: that of each model inside it, and the rest replicated."""
    first, stacks = next(iter(plans.values())), [stack for plan in plans.values() for stack in plan.stacks]
    vocabulary = {layer: spec for plan in plans.values() for layer, spec in plan.vocabulary.items()}
    inside = {weight for model in plans for weight in model.parameters()}
    own = [name.rpartition(".")[0] or name for name, weight in module.named_parameters() if weight not in inside]
    remarks = [line for plan in plans.values() for line in plan.remarks]
    remarks += _as_lines(Remark(FULL_ON_EACH_RANK, name.partition(".")[0]) for name in own)
    capabilities = of_model(Capabilities(), [stack.capabilities for stack in stacks])
    return Plan(first.tp_size, first.family, capabilities, stacks, vocabulary, remarks, plans)


def _plan_model(model: nn.Module, root: nn.Module, tp_size: int, tp_specs: AutoTPConfig | None) -> Plan:
    require_unquantised(model, "be split with autotp_size above 1")
    require_splittable_adapters(model)
    survey, is_users = Survey(model, tp_specs, root), tp_specs is not None
    if tp_specs is not None and not survey.follows(tp_specs):
        warnings.warn(
            f"No pattern of tensor_parallel.partition_config or preset_model matches a layer of "
            f"{type(survey.core).__name__}, so its layers stay whole on each rank. A pattern is a regular expression "
            "for a weight's full name, such as '.*q_proj\\.weight$'. Correct them, or delete the setting.",
            stacklevel=2,
        )
    stacks = [_plan_stack(each, survey, tp_size, is_users) for each in survey.stacks]
    vocabulary = plan_vocabulary(survey, tp_size)

    own = _claims(survey.core, tp_size, is_users)
    has_sharded_head = any(isinstance(layer, nn.Linear) for layer in vocabulary)
    own = replace(own, chunked_loss=own.chunked_loss and has_sharded_head and is_stock(survey.core, "ForCausalLM"))
    capabilities = of_model(own, [stack.capabilities for stack in stacks])
    remarks = [Remark(FULL_ON_EACH_RANK, type(tower).__name__) for tower in survey.towers]
    remarks += [remark for stack in stacks for remark in stack.remarks]
    remarks += [Remark(_OWN_LINEAR, type(head).__name__) for head in heads_of_own_class(survey.core)]

    plan = Plan(tp_size, family_of(survey.core), capabilities, stacks, vocabulary, _as_lines(remarks))
    _require_applicable(plan, survey)
    return plan


def _claims(model: PreTrainedModel, tp_size: int, is_users: bool) -> Capabilities:
    """Returns what the model's family may get, before its modules are looked at. `is_users` marks a user's own plan."""
    if tp_size == 1:  # which only the planner asks about: nothing is sharded, and the model runs its own code
        return Capabilities()
    claims = family_of(model).capabilities
    if is_users:
        return replace(claims, equal_gradients=False, skips_dry_run=False)
    return claims if is_tested_release() else replace(claims, skips_dry_run=False)


def _plan_stack(model: PreTrainedModel, survey: Survey, tp_size: int, is_users: bool) -> Stack:
    layers = survey.stacks[model]
    parts = list(_find_parts(layers, survey, tp_size))
    remarks = [remark for part in parts for remark in part.remarks()]
    capabilities = _claims(model, tp_size, is_users)
    if not _treats_tokens_alone(layers, parts, survey):
        capabilities = replace(capabilities, sequence_parallel=False)
    if capabilities.fused_ops and (changed := find_changed_formula(model)) is not None:
        capabilities = replace(capabilities, fused_ops=False, skips_dry_run=False)
        remarks.append(Remark(_CHANGED_FORMULA, changed))
    return Stack(model, layers, parts, capabilities, remarks)


def _find_parts(layers: list[nn.Module], survey: Survey, tp_size: int) -> Iterator[Part]:
    seen: set[Member] = set()

    def visit(module: nn.Module, style: Style | None, parent: nn.Module) -> Iterator[Part]:
        if module in seen:
            return
        seen.add(module)
        if is_linear(module):
            if style is not Style.REPLICATED and _is_worth_gathering(module, tp_size) and not survey.is_shared(module):
                # Adapters stay replicated here, as do their inputs and outputs.
                spec = ShardSpec.even(features_of(module, dim=0), tp_size)
                yield Gathered(layers_behind(module, 0)[0], spec, type(parent).__name__)
        elif style is Style.REPLICATED:
            if survey.declared_style(module):  # a router goes without saying
                yield Replicated(module)
        elif isinstance(module, nn.Linear):
            yield Replicated(module, _OWN_LINEAR, allows_sequence_parallel=not survey.is_foreign(module))
        elif (experts := plan_experts(module, tp_size)) is not None:
            yield experts
        elif _reads_weights_directly(module, survey):
            yield Replicated(module)
        else:
            for block in find_blocks(module, survey, tp_size, is_layer=module in layers):
                seen.update(block.on_shards())
                yield block
            for child in module.children():
                yield from visit(child, survey.style(child), module)

    for layer in layers:
        yield from visit(layer, survey.declared_style(layer), layer)


def _is_worth_gathering(linear: nn.Module, tp_size: int) -> bool:
    return features_of(linear, dim=0) >= max(tp_size, _FEWEST_GATHERED_OUTPUTS)


def _reads_weights_directly(module: nn.Module, survey: Survey) -> bool:
    """Tells a state-space mixer, experts in an unknown form, LoRA on a parameter, or a user's module with weights."""
    shapes = [shape_of(parameter) for parameter in module.parameters(recurse=False)]
    return (
        hasattr(module, "A_log")
        or any(isinstance(child, nn.Conv1d) for child in module.children())
        or any(len(shape) > 2 and min(shape) > 1 for shape in shapes)
        or bool(parameter_adapters(module))
        or (survey.is_foreign(module) and (bool(shapes) or any(map(is_linear, module.children()))))
    )


def _treats_tokens_alone(layers: list[nn.Module], parts: list[Part], survey: Survey) -> bool:
    """Tells whether the layers' structure lets each rank hold only its own tokens between the blocks."""
    if not all(part.allows_sequence_parallel for part in parts):
        return False
    if any(map(survey.is_shared, layers)) or not all(map(survey.is_familiar, layers)):
        return False
    # Attention that is no block would get a rank's tokens for a row.
    blocks = {part.module for part in parts if isinstance(part, Block)}
    attention = {module for layer in layers for module in layer.modules() if is_attention(module)}
    return attention <= blocks and blocks.isdisjoint(layers)


def _as_lines(remarks: Iterable[Remark]) -> list[str]:
    names: dict[str, list[str]] = {}
    for remark in sorted(set(remarks)):
        names.setdefault(remark.text, []).append(remark.name)
    return [f"{text}: {', '.join(each)}" for text, each in names.items()]


def _require_applicable(plan: Plan, survey: Survey) -> None:
    for module in plan.specs():
        require_plain(module, survey.names[module])
    for stack in plan.stacks:
        for member in stack.on_shards():
            if isinstance(member, nn.Module):
                require_unobserved(member, survey.names[member])
