"""Measures what the fullest rank of a TP group would hold of a model, from its sharding plan."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_autotp._upstream import runs_sdpa, shape_of
from hf_autotp.errors import RefusalError
from hf_autotp.four_bit.slots import is_fused_experts
from hf_autotp.planner.layers import Layer, describe_layers
from hf_autotp.planner.terms import NO_LOW_PRECISION, LowPrecision, Workload
from hf_autotp.sharding.fp8 import fp8_layers
from hf_autotp.sharding.model_configs import positions_of
from hf_autotp.sharding.peft import without_adapters
from hf_autotp.sharding.plan import Plan, build_plan
from hf_autotp.sharding.quantization import block_of, unpacked_shape

_CODE_BYTES, _SCALE_BYTES = 0.5, 4


@dataclass(frozen=True)
class ShardSizes:
    """The sizes of one rank's shards, in numbers of values."""

    tp_size: int
    weights: float
    trained: float
    full_weights: float  # of the whole model
    largest: float  # tensor
    layers: list[Layer]
    vocabulary: int  # whole
    chunked_loss: bool
    can_checkpoint: bool
    can_keep_attention: bool
    is_adapted: bool
    packed: float  # the weights that are held in 4 bits
    packed_bytes: float  # that those take, with their scales
    in_fp8: float  # the weights that are multiplied in FP8
    head: float  # its weight
    trained_head: float  # the same, unless it is frozen
    is_tied: bool  # whether the head is the embedding too
    is_encoder_decoder: bool
    positions: int | None  # that the model's config allows a row
    tower: "ShardSizes | None" = None  # the vision tower's part of all this
    frozen: tuple["ShardSizes", ...] = ()  # of the models that run beside this one

    @property
    def fp8_share(self) -> float:
        """Returns the share of the layers' matmuls that run in FP8."""
        return self.in_fp8 and min(1, self.in_fp8 / sum(layer.multiplied for layer in self.layers))

    def forward_only(self, workload: Workload) -> list["ShardSizes"]:
        """Returns the model of each pass without gradients over a micro-batch."""
        return [*self.frozen, *[self] * workload.method.own_passes]


def measure_shards(model: nn.Module, plan: Plan, low: LowPrecision = NO_LOW_PRECISION) -> ShardSizes:
    """Returns the sizes that `plan` would give the fullest rank. It reads no weight, and leaves the model as it is."""
    core = without_adapters(model)
    if plan.inner:
        raise RefusalError(f"{type(core).__name__} is no transformers model, so its activations cannot be estimated.")
    if not plan.stacks:
        raise RefusalError(f"{type(core).__name__} has no stack of layers whose activations could be estimated.")
    sizes: dict[Tensor, float] = {weight: unpacked_shape(weight).numel() for weight in model.parameters()}
    full_weights = sum(sizes.values())
    specs = {getattr(module, name): spec for module, own in plan.specs().items() for name, spec in own.items()}
    for weight, spec in specs.items():
        sizes[weight] *= max(spec.sizes) / spec.total
    packed = list(_four_bit_weights(plan)) if low.four_bit else []
    blocks = {weight: block_of(unpacked_shape(weight), specs.get(weight)) for weight in packed}
    head = core.get_output_embeddings()
    head_weight = None if head is None else max(head.parameters(), key=sizes.__getitem__)
    measured = ShardSizes(
        plan.tp_size,
        weights=sum(sizes.values()),
        trained=sum(size for weight, size in sizes.items() if weight.requires_grad),
        full_weights=full_weights,
        largest=max(sizes.values()),
        layers=[layer for stack in plan.stacks for layer in describe_layers(stack, sizes, plan)],
        vocabulary=0 if head_weight is None else shape_of(head_weight)[0],
        chunked_loss=plan.capabilities.chunked_loss,
        can_checkpoint=core.supports_gradient_checkpointing,
        can_keep_attention=runs_sdpa(core),
        is_adapted=hasattr(model, "peft_config"),
        packed=sum(sizes[weight] for weight in packed),
        packed_bytes=sum(sizes[weight] * (_CODE_BYTES + _SCALE_BYTES / blocks[weight]) for weight in packed),
        in_fp8=sum(sizes[layer.weight] for layer in fp8_layers(model, plan)) if low.fp8 else 0,
        head=0 if head_weight is None else sizes[head_weight],
        trained_head=sizes[head_weight] if head_weight is not None and head_weight.requires_grad else 0,
        is_tied=sum(each is head_weight for _, each in model.named_parameters(remove_duplicate=False)) > 1,
        is_encoder_decoder=core.config.is_encoder_decoder,
        positions=positions_of(core.config),
    )
    return replace(measured, tower=_tower_sizes(measured, model, plan, sizes))


def _tower_sizes(whole: ShardSizes, model: nn.Module, plan: Plan, sizes: dict[Tensor, float]) -> ShardSizes | None:
    if not plan.towers and plan.tp_size > 1 and hasattr(without_adapters(model).config, "vision_config"):
        plan = build_plan(model, 1)  # it stays whole on each rank
    if not plan.towers:
        return None
    weights = [weight for tower in plan.towers for weight in tower.model.parameters()]
    return replace(
        whole,
        tp_size=plan.tp_size,
        weights=sum(sizes[weight] for weight in weights),
        trained=sum(sizes[weight] for weight in weights if weight.requires_grad),
        layers=[layer for tower in plan.towers for layer in describe_layers(tower, sizes, plan)],
        vocabulary=0,
        packed=0,
        in_fp8=0,
    )


def _four_bit_weights(plan: Plan) -> Iterator[Tensor]:
    """Yields the frozen matrices of the layers. Fused experts are among them only under TP."""
    for layer in (layer for stack in plan.all_stacks for layer in stack.layers):
        for module in layer.modules():
            is_packed = isinstance(module, nn.Linear | Conv1D) or (plan.tp_size > 1 and is_fused_experts(module))
            matrices = (each for name, each in module.named_parameters(recurse=False) if "bias" not in name)
            yield from (weight for weight in matrices if is_packed and not weight.requires_grad)
