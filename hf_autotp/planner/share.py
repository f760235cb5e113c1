"""The sizes of the largest share of a model in a TP group. They come from the plan that would split it."""

from dataclasses import dataclass
from typing import Any

from deepspeed.module_inject.autotp_config import AutoTPConfig
from torch import Tensor

from hf_autotp._upstream import shape_of
from hf_autotp.plan.adapters import without_adapters
from hf_autotp.plan.build import Plan, build_plan
from hf_autotp.plan.families import is_stock
from hf_autotp.plan.layout import Layout
from hf_autotp.planner.layers import Layer, describe_layers, part_of


@dataclass(frozen=True)
class Share:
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


def take_share(model: Any, tp_size: int, partitions: AutoTPConfig | None = None) -> Share:
    """Raises the reason if the model cannot be split so. It reads no weight, and leaves the model as it is."""
    plan, core = build_plan(model, tp_size, partitions), without_adapters(model)
    if not plan.stacks:
        raise ValueError(f"{type(core).__name__} has no stack of layers whose activations could be estimated.")
    layouts = _layouts_by_weight(plan)
    sizes = {weight: shape_of(weight).numel() * part_of(layouts.get(weight)) for weight in model.parameters()}
    head = core.get_output_embeddings()
    return Share(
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


def _layouts_by_weight(plan: Plan) -> dict[Tensor, Layout]:
    layers: dict[Any, Layout] = dict(plan.vocabulary)
    for stack in plan.stacks:
        layers |= stack.layouts()
    layouts = {layer.weight: layout for layer, layout in layers.items()}
    for experts in (experts for stack in plan.stacks for experts in stack.experts):
        layouts |= {getattr(experts.module, name): layout for name, layout in experts.layouts.items()}
    return layouts
