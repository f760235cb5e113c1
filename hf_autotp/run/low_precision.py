"""Switches FP8 on or off for a model that is about to be trained, and tells what a run has below 16 bits."""

import warnings
from collections.abc import Iterator

import torch
from torch import nn

from hf_autotp.compressed import UNCHANGEABLE, Compressed
from hf_autotp.engine.sharded_model import ShardedModel
from hf_autotp.errors import RefusalError
from hf_autotp.hardware import lacks_fp8
from hf_autotp.mesh import Mesh
from hf_autotp.parallel.fp8 import trains_in_fp8, use_fp8
from hf_autotp.sharding import fp8
from hf_autotp.sharding.peft import adapter_configs
from hf_autotp.sharding.quantization import is_four_bit


def require_fp8(model: nn.Module, mesh: Mesh, dtype: torch.dtype) -> None:
    """Refuses FP8, on all ranks, for a quantized model or if any rank's GPU lacks it for a run in `dtype`."""
    if any(getattr(module, "quantization_method", None) is not None for module in model.modules()):
        raise RefusalError(
            "autotp_fp8 does not work on a quantized model, for it keeps two bytes for each weight. Leave out one of "
            "autotp_fp8 and quantization_config."
        )
    if gpu := mesh.first_reason(torch.cuda.get_device_name(mesh.device) if lacks_fp8(mesh.device) else None):
        raise RefusalError(
            f"autotp_fp8 needs an NVIDIA GPU of compute capability 8.9 or more, such as an H100 or an L40S, and this "
            f"job has another ({gpu}). Leave autotp_fp8 out."
        )
    if mesh.device.type == "cuda" and dtype != torch.bfloat16:  # the one result type that all of its kernels have
        raise RefusalError(f"autotp_fp8 needs a run in bf16, and this one is in {dtype}. Set bf16=True.")


def settle_precisions(sharded: ShardedModel, dtype: torch.dtype, is_fp8: bool) -> None:
    """Puts the job's choice of FP8 in force, and refuses a 4-bit model that the script would train itself."""
    model, layers = sharded.module, list[nn.Linear]()
    if any(isinstance(weight, Compressed) and weight.requires_grad for weight in model.parameters()):
        raise RefusalError(UNCHANGEABLE)
    if sharded.mesh.tp.size > 1 and is_four_bit(model) and not adapter_configs(model):
        raise RefusalError(
            f"A split 4-bit model trains only under LoRA, and this {type(model).__name__} has no adapter of its own. "
            "Pass what peft.get_peft_model gives, or load the model without quantization_config."
        )
    if is_fp8:
        require_fp8(model, sharded.mesh, dtype)
        if not (layers := fp8.fp8_layers(model, sharded.plan)) and sharded.mesh.rank == 0:
            warnings.warn(
                f"autotp_fp8 changes nothing for this model. It is for attention and MLPs that are at least "
                f"{fp8.FEWEST_FEATURES:,} features wide.",
                stacklevel=2,
            )
    use_fp8(model, layers)


def describe_precisions(model: nn.Module) -> Iterator[str]:
    """Yields the lines of the start-up summary."""
    if count := sum(map(trains_in_fp8, model.modules())):
        yield f"{count} linear layers multiply in FP8"
    packed = [name for name, weight in model.named_parameters() if isinstance(weight, Compressed)]
    if kinds := {name.replace(".base_layer", "").removesuffix(".weight").rpartition(".")[2] for name in packed}:
        yield f"in 4 bits: {', '.join(sorted(kinds))}"
