"""Answers `plan_layouts`: builds a model's skeleton, estimates its layouts, and names remedies if none fits."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from math import ceil, inf
from pathlib import Path
from typing import TypeAlias

import torch
import transformers
from torch import nn

from hf_autotp import _upstream
from hf_autotp.errors import RefusalError
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.planner.report import Report
from hf_autotp.planner.search import best_of, divisors, estimates_of, sizes_by_tp
from hf_autotp.planner.sizes import ShardSizes
from hf_autotp.planner.terms import GIB, INTERCONNECTS, USUAL_LORA_RANK, Hardware, LowPrecision, Method, Workload
from hf_autotp.sharding.model_configs import ModelSource, language_model_class
from hf_autotp.sharding.peft import adapter_configs, without_adapters
from hf_autotp.sharding.quantization import is_four_bit

Source: TypeAlias = str | Path | transformers.PreTrainedConfig | nn.Module

_DOUBLINGS = 10  # that a remedy may take


def plan_layouts(
    model: Source,
    *,
    gpus: int,
    gpu_memory: float,
    seq_len: int,
    global_batch: int | None = None,
    lora_rank: int | None = None,
    nodes: int = 1,
    interconnect: str | float = "nvlink",
    network: float = Hardware.network,
    tflops: float = Hardware.tflops,
    host_memory: float | None = None,
    trust_remote_code: bool = False,
    quantize: str | None = None,
    fp8: bool = False,
    pairs: bool = False,
    frozen: Sequence[Source] = (),
    generation_batch: int | None = None,
    async_save: bool = False,
) -> Report:
    """Estimates every layout of a bf16 job with AdamW, and recommends one. It needs no weights and no GPU.

    Args:
        model: A Hub name, a folder, a config file or a config; or a model, with its adapters and frozen weights.
        gpus: On all nodes together.
        gpu_memory: GiB of one GPU.
        seq_len: The tokens of the longest row.
        global_batch: The rows of a step; by default one for each GPU.
        lora_rank: For LoRA on all linear layers, in place of full training.
        interconnect: Inside a node: "nvlink", "pcie", or the GB/s that a GPU's collectives reach.
        network: The GB/s that a GPU reaches between nodes.
        tflops: A GPU's peak in 16 bits; by default an H100's.
        host_memory: GiB of one node, which limits offload.
        quantize: "4bit" for QLoRA, which implies LoRA. A model is planned in 4 bits if it has been loaded so.
        fp8: For `autotp_fp8=True`.
        pairs: For DPO and reward models, where each of the batch's rows is a chosen and a rejected one.
        frozen: The models that run beside it, each given as `model` is: a reference, teachers, reward models.
        generation_batch: The rows that the model itself generates at a time, over all replicas.
        async_save: For `autotp_async_save=True`, whose buffers then count as host memory.
    """
    hosts = inf if host_memory is None else host_memory
    hardware = Hardware(gpus, gpu_memory, nodes, _bandwidth(interconnect), network, tflops, hosts)
    frozen_sources = frozen if isinstance(frozen, list | tuple) else [frozen]
    method = Method(frozen_sources, pairs, generation_batch, holds_cache=generation_batch is not None)
    workload = Workload(seq_len, gpus if global_batch is None else global_batch, method=method, async_save=async_save)
    if isinstance(model, nn.Module) and lora_rank is not None:
        raise RefusalError("lora_rank needs a name or a config. A model is planned with the adapters that it has.")
    skeleton = model if isinstance(model, nn.Module) else _skeleton(model, trust_remote_code)
    measure = partial(
        sizes_by_tp, tp_sizes=divisors(hardware.gpus_per_node), frozen=frozen_models(method, trust_remote_code)
    )
    low = _low_precision(skeleton, quantize, fp8)
    if low.four_bit and lora_rank is None and skeleton is not model:
        lora_rank = USUAL_LORA_RANK
    planned = skeleton if lora_rank is None else _with_lora(skeleton, lora_rank)
    all_sizes = measure(planned, low=low)
    if not (layouts := estimates_of(all_sizes, workload, hardware)):
        replicas = gpus // all_sizes[-1].tp_size
        name, rows = "global_batch", workload.global_batch
        if rows % replicas == 0:
            name, rows = "generation_batch", workload.generated_rows
        raise RefusalError(
            f"{name} is {rows}, which the replicas of no layout can share evenly. Give a multiple of {replicas}."
        )
    if (recommended := best_of(layouts)) is not None:
        return Report(workload, hardware, layouts, recommended, [], low)
    remedies = list(_remedies(all_sizes, workload, hardware))
    with suppress(ImportError, RefusalError):  # PEFT is missing, or refuses the architecture
        if lora_rank is None and skeleton is not model:
            planned = _with_lora(skeleton, USUAL_LORA_RANK)
            if _fits(measure(planned, low=low), workload, hardware):
                return Report(workload, hardware, layouts, None, [*remedies, f"LoRA of rank {USUAL_LORA_RANK}"], low)
        in_four_bits = measure(planned, low=LowPrecision(four_bit=True))
        if adapter_configs(planned) and _fits(in_four_bits, workload, hardware):
            remedies.append("QLoRA (--quantize 4bit)")
    return Report(workload, hardware, layouts, None, remedies, low)


def frozen_models(method: Method, trust_remote_code: bool) -> list[nn.Module]:
    """Returns a method's frozen models, with a skeleton for each that is not loaded, or is sharded already."""
    models = (each if isinstance(each, nn.Module) else _skeleton(each, trust_remote_code) for each in method.frozen)
    return [skeleton_like(each) if shardings_of(each) else each for each in models]


def skeleton_like(model: nn.Module) -> nn.Module:
    """Returns a model on the meta device with this one's architecture, adapter and frozen weights, unsharded."""
    core = without_adapters(model)
    with torch.device("meta"), _upstream.without_zero_init():
        skeleton = _upstream.from_config(type(core), deepcopy(core.config))
        if adapters := adapter_configs(model):
            import peft

            return peft.get_peft_model(skeleton, deepcopy(adapters[0]))
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    for name, weight in skeleton.named_parameters():
        weight.requires_grad_(name not in frozen)
    return skeleton


def _low_precision(model: nn.Module, quantize: str | None, fp8: bool) -> LowPrecision:
    if quantize is not None and str(quantize).lower().replace("-", "") != "4bit":
        raise RefusalError(f'quantize is {quantize!r}. Give "4bit". An FP8 or MXFP4 checkpoint trains in 16 bits.')
    stored = getattr(getattr(model, "config", None), "quantization_config", None)
    is_stored_in_four_bits = isinstance(stored, dict) and stored.get("load_in_4bit", False)
    low = LowPrecision(quantize is not None or is_four_bit(model) or is_stored_in_four_bits, fp8)
    if all(low):
        raise RefusalError("fp8 does not work on a 4-bit base. Leave out one of fp8 and quantize.")
    return low


def _bandwidth(interconnect: str | float) -> float:
    try:
        return INTERCONNECTS.get(str(interconnect).lower()) or float(interconnect)
    except ValueError:
        raise RefusalError(f"interconnect is {interconnect!r}. Give {', '.join(INTERCONNECTS)}, or GB/s.") from None


def _skeleton(
    model: str | Path | transformers.PreTrainedConfig, trust_remote_code: bool
) -> transformers.PreTrainedModel:
    if isinstance(model, transformers.PreTrainedConfig):
        model_class, config = language_model_class(model), deepcopy(model)
    else:
        model_class, config = ModelSource(str(model), trust_remote_code).load()
    try:
        with torch.device("meta"), _upstream.without_zero_init():
            return _upstream.from_config(model_class, config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:  # its own code, on a config that lacks a part
        raise RefusalError(
            f"transformers cannot build this {config.model_type} config ({error}). Give a released model's."
        ) from error


def _with_lora(skeleton: transformers.PreTrainedModel, rank: int) -> nn.Module:
    if not transformers.utils.is_peft_available():
        raise ImportError("Planning LoRA needs PEFT. Run: pip install 'hf_autotp[peft]'")
    if not rank > 0:
        raise RefusalError(f"lora_rank is {rank!r}. Give a whole number above 0.")
    import peft

    has_fused_experts = any(weight.ndim == 3 and "experts" in name for name, weight in skeleton.named_parameters())
    dropout = 0 if has_fused_experts else 0.05  # PEFT has none for their adapters
    config = peft.LoraConfig(r=rank, target_modules="all-linear", lora_dropout=dropout)
    try:
        with torch.device("meta"):
            return peft.get_peft_model(skeleton, config)
    except ValueError as error:  # PEFT's word for an architecture that it cannot adapt
        raise RefusalError(error) from error


def _fits(all_sizes: list[ShardSizes], workload: Workload, hardware: Hardware) -> bool:
    return any(each.fits for each in estimates_of(all_sizes, workload, hardware))


def _remedies(all_sizes: list[ShardSizes], workload: Workload, hardware: Hardware) -> Iterator[str]:
    """Returns changes that would make the job fit. Each is enough on its own."""
    layouts = estimates_of(all_sizes, workload, hardware)
    least = min(each.memory.total for each in layouts if hardware.has_host_for(each.choice, each.required_host_bytes))
    yield f"GPUs of {ceil(Hardware.memory_for(least))} GiB"
    if offloading := [each.required_host_bytes for each in layouts if each.memory.total <= hardware.usable_bytes]:
        yield f"{ceil(min(offloading) / GIB)} GiB of host memory a node"
    factors = [2**power for power in range(1, _DOUBLINGS + 1)]
    for factor in factors:
        larger = replace(hardware, gpus=factor * hardware.gpus, nodes=factor * hardware.nodes)
        method = workload.method._replace(generation_batch=factor * workload.generated_rows)
        if _fits(all_sizes, replace(workload, global_batch=factor * workload.global_batch, method=method), larger):
            yield f"{larger.nodes} such nodes, at a global batch of {factor * workload.global_batch}"
            break
    lengths = (workload.seq_len // factor for factor in factors if factor <= workload.seq_len)
    if length := next((each for each in lengths if _fits(all_sizes, replace(workload, seq_len=each), hardware)), None):
        yield f"rows of {length:,} tokens"
