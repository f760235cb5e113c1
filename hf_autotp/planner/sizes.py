"""Measures what the fullest rank of a TP group would hold of a model, from its sharding plan."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_autotp._upstream import runs_sdpa, shape_of
from hf_autotp.errors import RefusalError
from hf_autotp.four_bit.slots import is_fused_experts
from hf_autotp.planner.layers import Layer, describe_layers
from hf_autotp.planner.terms import NO_LOW_PRECISION, LowPrecision
from hf_autotp.sharding.fp8 import fp8_layers
from hf_autotp.sharding.peft import without_adapters
from hf_autotp.sharding.plan import Plan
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
    frozen: tuple["ShardSizes", ...] = ()  # of the models that run beside this one

    @property
    def fp8_share(self) -> float:
        """Returns the share of the layers' matmuls that run in FP8."""
        return self.in_fp8 and min(1, self.in_fp8 / sum(layer.multiplied for layer in self.layers))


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
    return ShardSizes(
        plan.tp_size,
        weights=sum(sizes.values()),
        trained=sum(size for weight, size in sizes.items() if weight.requires_grad),
        full_weights=full_weights,
        largest=max(sizes.values()),
        layers=[layer for stack in plan.stacks for layer in describe_layers(stack, sizes, plan)],
        vocabulary=0 if head is None else max(shape_of(weight)[0] for weight in head.parameters()),
        chunked_loss=plan.capabilities.chunked_loss,
        can_checkpoint=core.supports_gradient_checkpointing,
        can_keep_attention=runs_sdpa(core),
        is_adapted=hasattr(model, "peft_config"),
        packed=sum(sizes[weight] for weight in packed),
        packed_bytes=sum(sizes[weight] * (_CODE_BYTES + _SCALE_BYTES / blocks[weight]) for weight in packed),
        in_fp8=sum(sizes[layer.weight] for layer in fp8_layers(model, plan)) if low.fp8 else 0,
    )


def _four_bit_weights(plan: Plan) -> Iterator[Tensor]:
    """Yields the frozen matrices of the layers. Fused experts are among them only under TP."""
    for layer in (layer for stack in plan.all_stacks for layer in stack.layers):
        for module in layer.modules():
            is_packed = isinstance(module, nn.Linear | Conv1D) or (plan.tp_size > 1 and is_fused_experts(module))
            matrices = (each for name, each in module.named_parameters(recurse=False) if "bias" not in name)
            yield from (weight for weight in matrices if is_packed and not weight.requires_grad)
