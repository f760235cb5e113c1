"""Chooses the layers that multiply in FP8. Only their full sizes count, so each layout makes the same choice."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from hf_autotp.sharding.capabilities import ALL_EXTRAS, Capabilities
from hf_autotp.sharding.parts import Attention, Block, Mlp, Part
from hf_autotp.sharding.peft import is_lora
from hf_autotp.sharding.plan import Plan
from hf_autotp.sharding.quantization import unpacked_shape
from hf_autotp.sharding.stacks import plan_stack
from hf_autotp.sharding.survey import Survey, inner_models

FEWEST_FEATURES = 2048  # in a narrower block, the casts and their launches take what the matmuls gain


def fp8_layers(model: nn.Module, plan: Plan | None) -> list[nn.Linear]:
    """Returns the linear layers of the blocks that gain by FP8. A model with no TP is surveyed for its blocks."""
    stacks = [] if plan is None else plan.stacks
    if not stacks:
        surveys = [Survey(each, None, model, ALL_EXTRAS) for each in inner_models(model)]
        stacks = [plan_stack(each, survey, 1, Capabilities()) for survey in surveys for each in survey.stacks]
    return [layer for stack in stacks for block in stack.blocks if suits_fp8(block) for layer in _bases_of(block)]


def suits_fp8(part: Part) -> bool:
    """Tells whether a part is attention or an MLP of linear layers that is wide enough to gain."""
    if not isinstance(part, Attention | Mlp):
        return False
    *_, row = layers = list(_bases_of(part))
    if not all(isinstance(layer, nn.Linear) for layer in layers):
        return False
    return min(unpacked_shape(row.weight)[0], sum(spec.total for spec in part.columns.values())) >= FEWEST_FEATURES


def _bases_of(block: Block) -> Iterator[Any]:
    for slot in (*block.columns, block.row):
        yield slot.base_layer if is_lora(slot) else slot
