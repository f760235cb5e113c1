"""Plans a stack of layers. Each part takes the best sharding that its structure allows:

blocks by heads or features, experts whole or by features  ->  else each linear layer by itself  ->  else replicated
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from hf_autotp._upstream import shape_of
from hf_autotp.errors import RefusalError
from hf_autotp.sharding.blocks import find_blocks
from hf_autotp.sharding.capabilities import Capabilities, Extra
from hf_autotp.sharding.experts import plan_experts, plan_grouped_linear
from hf_autotp.sharding.families import family_of
from hf_autotp.sharding.mixers import is_mixer, plan_mixer
from hf_autotp.sharding.obstacles import find_hook, require_plain, require_unobserved
from hf_autotp.sharding.parts import FULL_ON_EACH_RANK, Block, Gathered, Member, Part, Remark, Replicated
from hf_autotp.sharding.peft import layers_behind, parameter_adapters
from hf_autotp.sharding.sequence import allows_sequence_parallel, final_norm_of
from hf_autotp.sharding.spec import ShardSpec
from hf_autotp.sharding.styles import Style
from hf_autotp.sharding.survey import Survey, features_of, is_linear, layers_of

OWN_LINEAR = f"{FULL_ON_EACH_RANK}, as a subclass of nn.Linear with a forward or weights of its own"
_FEWEST_GATHERED_OUTPUTS = 16  # a smaller layer is not worth two collectives


@dataclass(frozen=True)
class Stack:
    """A transformers model's own layers, or a tower's, with the parts that they are made of."""

    model: Any
    layers: list[nn.Module]
    parts: list[Part]
    capabilities: Capabilities
    final_norm: nn.Module | None = None

    @property
    def blocks(self) -> list[Block]:
        return [part for part in self.parts if isinstance(part, Block)]

    @property
    def sequence_region(self) -> list[nn.Module]:
        """Returns the modules that run on a rank's tokens under sequence parallelism, in their order."""
        return self.layers if self.final_norm is None else [*self.layers, self.final_norm]

    def on_shards(self) -> list[Member]:
        """Returns the modules and parameters that see only a rank's tokens, heads or features."""
        if self.capabilities.sequence_parallel:
            return list(self.sequence_region)
        return [member for part in self.parts for member in part.on_shards()]

    def remarks(self) -> list[Remark]:
        return [remark for part in self.parts for remark in part.remarks()]

    def require_applicable(self, survey: Survey) -> None:
        for part in self.parts:
            for module in part.specs():
                require_plain(module, survey.names[module])
        for member in self.on_shards():
            if isinstance(member, nn.Module):
                require_unobserved(member, survey.names[member])


def plan_stack(model: Any, survey: Survey, tp_size: int, capabilities: Capabilities) -> Stack:
    """Returns the stack of one of the survey's models, with sequence parallelism if its structure allows that."""
    layers, declared = survey.stacks[model], family_of(model).sequence_parallel
    stack = Stack(model, layers, list(_find_parts(layers, survey, tp_size)), capabilities, final_norm_of(model, layers))
    if tp_size == 1 or declared is False or Extra.SEQUENCE_PARALLEL not in survey.extras:
        return stack
    if not declared and any(find_hook(module, "") is not None for module in stack.sequence_region):
        return stack  # so that the hook gets all tokens
    is_allowed = allows_sequence_parallel(model, stack.parts, survey)
    return replace(stack, capabilities=replace(capabilities, sequence_parallel=is_allowed))


def plan_tower(tower: nn.Module, survey: Survey, tp_size: int) -> Stack | None:
    """Returns a vision tower's stack, or None if it is to stay replicated."""
    if Extra.TOWERS not in survey.extras or not survey.sees_pictures(tower):
        return None
    layers = list(layers_of(tower))
    try:
        stack = Stack(tower, layers, list(_find_parts(layers, survey, tp_size)), Capabilities())
        stack.require_applicable(survey)
    except RefusalError:  # it has too few heads or a hook, say, which need not stop the language model
        return None
    return stack if any(part.specs() for part in stack.parts) else None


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
            yield Replicated(module, OWN_LINEAR, allows_sequence_parallel=not survey.is_foreign(module))
        elif (experts := plan_experts(module, tp_size, survey.extras)) is not None:
            yield experts
        elif (grouped := plan_grouped_linear(module, parent, tp_size, survey.extras)) is not None:
            yield grouped
        elif _reads_weights_directly(module, survey):
            yield plan_mixer(module, survey, tp_size) or Replicated(module)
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
    """Tells a mixer, experts in an unknown form, LoRA on a parameter, or a user's module with weights."""
    shapes = [shape_of(parameter) for parameter in module.parameters(recurse=False)]
    return (
        is_mixer(module)
        or any(len(shape) > 2 and min(shape) > 1 for shape in shapes)
        or bool(parameter_adapters(module))
        or (survey.is_foreign(module) and (bool(shapes) or any(map(is_linear, module.children()))))
    )
