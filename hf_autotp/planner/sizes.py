"""The sizes of the largest share of a model in a TP group. They come from the plan that would split it."""

from dataclasses import dataclass
from typing import Any

from deepspeed.module_inject.autotp_config import AutoTPConfig
from torch import Tensor

from hf_autotp._upstream import shape_of
from hf_autotp.planner.layers import Layer, describe_layers, part_of
from hf_autotp.sharding.families import is_stock
from hf_autotp.sharding.peft import without_adapters
from hf_autotp.sharding.plan import Plan, build_plan
from hf_autotp.sharding.spec import ShardSpec


@dataclass(frozen=True)
class ShardSizes:
    """In numbers of values."""

    tp_size: int
    weights: float
    trained: float
    largest: float  # tensor
    layers: list[Layer]
    vocabulary: int  # whole
    chunks_logits: bool
    can_checkpoint: bool
    is_adapted: bool


def measure_shards(model: Any, tp_size: int, tp_specs: AutoTPConfig | None = None) -> ShardSizes:
    """Raises the reason if the model cannot be split so. It reads no weight, and leaves the model as it is."""
    plan, core = build_plan(model, tp_size, tp_specs), without_adapters(model)
    if not plan.stacks:
        raise ValueError(f"{type(core).__name__} has no stack of layers whose activations could be estimated.")
    specs = _specs_by_weight(plan)
    sizes = {weight: shape_of(weight).numel() * part_of(specs.get(weight)) for weight in model.parameters()}
    head = core.get_output_embeddings()
    return ShardSizes(
        tp_size,
        weights=sum(sizes.values()),
        trained=sum(size for weight, size in sizes.items() if weight.requires_grad),
        largest=max(sizes.values()),
        layers=[layer for stack in plan.stacks for layer in describe_layers(stack, sizes, tp_size)],
        vocabulary=0 if head is None else max(shape_of(weight)[0] for weight in head.parameters()),
        chunks_logits=tp_size > 1 and plan.is_proven and is_stock(core, "ForCausalLM"),
        can_checkpoint=core.supports_gradient_checkpointing,
        is_adapted=hasattr(model, "peft_config"),
    )


def _specs_by_weight(plan: Plan) -> dict[Tensor, ShardSpec]:
    layers: dict[Any, ShardSpec] = dict(plan.vocabulary)
    for stack in plan.stacks:
        layers |= stack.specs()
    specs = {layer.weight: spec for layer, spec in layers.items()}
    for experts in (experts for stack in plan.stacks for experts in stack.experts):
        specs |= {getattr(experts.module, name): spec for name, spec in experts.specs.items()}
    return specs
