"""Tells how a model is quantized, and refuses what cannot be sharded. Nothing here imports bitsandbytes."""

from collections.abc import Sequence
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn

from hf_autotp._upstream import shape_of
from hf_autotp.errors import RefusalError
from hf_autotp.sharding.spec import ShardSpec

BLOCK = 64  # values to which bitsandbytes gives one scale
WHAT_WORKS = (
    "What works is LoRA on BitsAndBytesConfig(load_in_4bit=True), and an FP8 or MXFP4 checkpoint that is dequantized: "
    "by hf_autotp.load_model, or by FineGrainedFP8Config(dequantize=True) or Mxfp4Config(dequantize=True)."
)


class QuantizationError(RefusalError):
    """The error for a quantization that cannot be sharded."""


def four_bit_models(model: nn.Module) -> list[Any]:
    """Returns the models in this one, or this one itself, that transformers has loaded with bitsandbytes in 4 bits."""
    return [module for module in model.modules() if vars(module).get("is_loaded_in_4bit")]


def is_four_bit(model: nn.Module) -> bool:
    return bool(four_bit_models(model))


def is_four_bit_linear(layer: nn.Module) -> bool:
    return (type(layer).__module__, type(layer).__name__) == ("bitsandbytes.nn.modules", "Linear4bit")


def is_params4bit(weight: Tensor) -> bool:
    return type(weight).__name__ == "Params4bit"


def unpacked_shape(weight: Any) -> torch.Size:
    """Returns a weight's shape, also if bitsandbytes holds it as a column of bytes."""
    if not is_params4bit(weight):
        return shape_of(weight)
    return getattr(weight, "unpacked_shape", None) or weight.quant_state.shape


def block_of(shape: Sequence[int], spec: ShardSpec | None, block: int = BLOCK) -> int:
    """Returns the values that share a scale in a weight's shards: the most that no row's or shard's edge divides."""
    if spec is None or spec.dim < len(shape) - 1:
        return gcd(block, shape[-1])
    return gcd(block, *(segment.span.stop for segment in spec.segments))


def unsplittable_quantization(method: Any) -> QuantizationError:
    return QuantizationError(
        f"A quantised model ({getattr(method, 'value', method)}) cannot be split with autotp_size above 1. "
        f"{WHAT_WORKS} Any other trains with autotp_size=1 at ZeRO stage 1 or 2."
    )


def require_splittable_quantization(model: nn.Module) -> None:
    if (method := getattr(model, "quantization_method", None)) is not None and not is_four_bit(model):
        raise unsplittable_quantization(method)


def require_partitionable_quantization(model: nn.Module) -> None:
    if (method := getattr(model, "quantization_method", None)) is not None:
        raise RefusalError(
            f"A quantised model ({getattr(method, 'value', method)}) cannot be partitioned by ZeRO-3. Use stage 1 or "
            f"2, and divide it with autotp_size. {WHAT_WORKS}"
        )
