"""Measures what the fullest rank of a TP group would hold of a model, from its sharding plan."""

from dataclasses import dataclass

from torch import Tensor, nn

from hf_autotp._upstream import shape_of
from hf_autotp.errors import RefusalError
from hf_autotp.planner.layers import Layer, describe_layers
from hf_autotp.sharding.peft import without_adapters
from hf_autotp.sharding.plan import Plan


@dataclass(frozen=True)
class ShardSizes:
    """The sizes of one rank's shards, in numbers of values."""

    tp_size: int
    weights: float
    trained: float
    largest: float  # tensor
    layers: list[Layer]
    vocabulary: int  # whole
    chunked_loss: bool
    can_checkpoint: bool
    is_adapted: bool


def measure_shards(model: nn.Module, plan: Plan) -> ShardSizes:
    """Returns the sizes that `plan` would give the fullest rank. It reads no weight, and leaves the model as it is."""
    core = without_adapters(model)
    if plan.inner:
        raise RefusalError(f"{type(core).__name__} is no transformers model, so its activations cannot be estimated.")
    if not plan.stacks:
        raise RefusalError(f"{type(core).__name__} has no stack of layers whose activations could be estimated.")
    sizes: dict[Tensor, float] = {weight: shape_of(weight).numel() for weight in model.parameters()}
    for module, specs in plan.specs().items():
        for name, spec in specs.items():
            weight = getattr(module, name)
            sizes[weight] = shape_of(weight).numel() * (max(spec.sizes) / spec.total)
    head = core.get_output_embeddings()
    return ShardSizes(
        plan.tp_size,
        weights=sum(sizes.values()),
        trained=sum(size for weight, size in sizes.items() if weight.requires_grad),
        largest=max(sizes.values()),
        layers=[layer for stack in plan.stacks for layer in describe_layers(stack, sizes, plan)],
        vocabulary=0 if head is None else max(shape_of(weight)[0] for weight in head.parameters()),
        chunked_loss=plan.capabilities.chunked_loss,
        can_checkpoint=core.supports_gradient_checkpointing,
        is_adapted=hasattr(model, "peft_config"),
    )
