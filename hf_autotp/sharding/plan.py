"""From a model to its plan. Each part takes the best split that its structure allows:

attention by heads, an MLP and experts by features  ->  else each linear layer by itself  ->  else a whole copy
"""

from dataclasses import dataclass, field
from typing import Any

from deepspeed.module_inject.autotp_config import AutoTPConfig
from torch import nn

from hf_autotp._upstream import shape_of
from hf_autotp.sharding.attention import is_attention
from hf_autotp.sharding.blocks import find_blocks
from hf_autotp.sharding.experts import Experts, plan_experts
from hf_autotp.sharding.families import WITHOUT_TP, family_of
from hf_autotp.sharding.obstacles import require_plain, require_unobserved, require_unquantised
from hf_autotp.sharding.parts import Block
from hf_autotp.sharding.peft import layers_behind, parameter_adapters, require_splittable_adapters
from hf_autotp.sharding.spec import ShardSpec
from hf_autotp.sharding.styles import Style
from hf_autotp.sharding.survey import Survey, features_of, is_linear
from hf_autotp.sharding.vocabulary import plan_vocabulary

_FEWEST_GATHERED_OUTPUTS = 16  # a smaller layer is not worth two collectives


@dataclass
class Stack:
    """A transformers model's own layers."""

    model: Any
    layers: list[Any]
    blocks: list[Block] = field(default_factory=list)
    experts: list[Experts] = field(default_factory=list)
    gathered: dict[nn.Module, ShardSpec] = field(default_factory=dict)
    full: list[nn.Module] = field(default_factory=list)
    sequence_parallel: bool = False

    def specs(self) -> dict[nn.Module, ShardSpec]:
        """Of each split linear layer, PEFT's among them. Dimension 0 is its outputs, and 1 its inputs."""
        slots = [(block.row, block.features.along(1)) for block in self.blocks]
        slots += [column for block in self.blocks for column in block.columns.items()]
        slots += [factor for experts in self.experts for factor in experts.factors.items()]
        return {layer: cut for slot, cut in slots for layer in layers_behind(slot, cut.dim)} | self.gathered

    def on_shards(self) -> list[Any]:
        """The modules and parameters that see only a rank's tokens, heads or features."""
        if not self.sequence_parallel:
            members = (member for block in self.blocks for member in (*block.columns, block.row, *block.replicated))
            return [*members, *(experts.slot for experts in self.experts)]
        children = list(self.model.children())  # the layers, and all that follows them
        return children[next(index for index, child in enumerate(children) if self.layers[0] in child.modules()) :]


@dataclass(frozen=True)
class Plan:
    stacks: list[Stack]
    vocabulary: dict[nn.Module, ShardSpec]  # the embeddings and the heads
    towers: list[nn.Module]
    is_proven: bool

    def remarks(self) -> list[str]:
        """What a user would not expect of the split."""
        gathered = {part for stack in self.stacks for part in stack.gathered}
        inside = (part for stack in self.stacks for layer in stack.layers for part in layer.modules())
        groups = {
            "split layer by layer, with whole activations": [
                part for part in inside if not gathered.isdisjoint(layers_behind(c, 0)[0] for c in part.children())
            ],
            "whole on each rank": [*self.towers, *(part for stack in self.stacks for part in stack.full)],
        }
        names = {what: sorted({type(part).__name__ for part in parts} - {"Linear"}) for what, parts in groups.items()}
        return [f"{what}: {', '.join(kinds)}" for what, kinds in names.items() if kinds]


def build_plan(model: nn.Module, tp_size: int, tp_specs: AutoTPConfig | None = None) -> Plan:
    """Plan the split of `model`, or raise with the reason why it has none. The model is left as it is."""
    require_unquantised(model, "be split with autotp_size above 1")
    require_splittable_adapters(model)
    survey = Survey(model, tp_specs)
    stacks = [_plan_stack(Stack(part, layers), survey, tp_size) for part, layers in survey.stacks.items()]
    is_proven = tp_specs is None and all(family_of(part).is_proven for part in (survey.core, *survey.stacks))
    plan = Plan(stacks, plan_vocabulary(survey, tp_size), survey.towers, is_proven)

    split = [*plan.vocabulary, *(layer for stack in stacks for layer in stack.specs())]
    split += [experts.module for stack in stacks for experts in stack.experts]
    if not split:
        raise ValueError(f"{type(survey.core).__name__} has no layer that can be split. {WITHOUT_TP}")
    for module in split:
        require_plain(module, survey.names[module])
    for stack in stacks:
        for member in stack.on_shards():
            if isinstance(member, nn.Module):
                require_unobserved(member, survey.names[member])
    return plan


def _plan_stack(stack: Stack, survey: Survey, tp_size: int) -> Stack:
    seen: set[nn.Module] = set()

    def visit(module: nn.Module, style: Style | None) -> None:
        if module in seen:
            return
        seen.add(module)
        if is_linear(module):
            if style is not Style.REPLICATED and _is_worth_gathering(module, tp_size) and not survey.is_shared(module):
                # Adapters stay whole here, as do their inputs and outputs.
                stack.gathered[layers_behind(module, 0)[0]] = ShardSpec.even(features_of(module, dim=0), tp_size)
        elif style is Style.REPLICATED:
            stack.full += [module] if survey.declared_style(module) else []  # a router goes without saying
        elif (experts := plan_experts(module, tp_size)) is not None:
            stack.experts.append(experts)
        elif _reads_weights_directly(module, survey):
            stack.full.append(module)
        else:
            for block in find_blocks(module, survey, tp_size, is_layer=module in stack.layers):
                stack.blocks.append(block)
                seen.update([block.row, *block.columns, *block.replicated])
            for child in module.children():
                visit(child, survey.style(child))

    for layer in stack.layers:
        visit(layer, survey.declared_style(layer))
    is_regular = not (stack.gathered or stack.full or any(map(survey.is_shared, stack.layers)))
    is_regular &= all(map(survey.is_familiar, stack.layers)) and _has_only_blocks(stack)
    stack.sequence_parallel = is_regular and family_of(stack.model).sequence_parallel
    return stack


def _is_worth_gathering(linear: nn.Module, tp_size: int) -> bool:
    return features_of(linear, dim=0) >= max(tp_size, _FEWEST_GATHERED_OUTPUTS)


def _reads_weights_directly(module: nn.Module, survey: Survey) -> bool:
    """A state-space mixer, experts in an unknown form, LoRA on a parameter; and, for all we know, a user's module."""
    shapes = [shape_of(parameter) for parameter in module.parameters(recurse=False)]
    return (
        hasattr(module, "A_log")
        or any(isinstance(child, nn.Conv1d) for child in module.children())
        or any(len(shape) > 2 and min(shape) > 1 for shape in shapes)
        or bool(parameter_adapters(module))
        or (survey.is_foreign(module) and (bool(shapes) or any(map(is_linear, module.children()))))
    )


def _has_only_blocks(stack: Stack) -> bool:
    """Attention that was left whole would get a rank's tokens for a row."""
    owners = {block.owner for block in stack.blocks}
    parts = (part for layer in stack.layers for part in layer.modules())
    return owners.isdisjoint(stack.layers) and all(part in owners for part in parts if is_attention(part))
