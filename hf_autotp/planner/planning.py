"""Answers `plan_layouts`: puts a user's question in the planner's terms, and estimates its layouts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import gcd, inf
from pathlib import Path

from torch import nn
from transformers.training_args import OptimizerNames

from hf_autotp.engine.optimizers import check_optimizer_name
from hf_autotp.errors import RefusalError
from hf_autotp.planner.limits import require_count
from hf_autotp.planner.machines import NVLINK, PCIE, Hardware, Rates
from hf_autotp.planner.optimizers import ADAMW, optimizer_named
from hf_autotp.planner.remedies import any_fits, remedies_for
from hf_autotp.planner.report import Report
from hf_autotp.planner.search import best_of, divisors, estimates_of, sizes_by_tp
from hf_autotp.planner.sizes import ShardSizes
from hf_autotp.planner.skeletons import Source, frozen_models, skeleton_of, with_lora
from hf_autotp.planner.terms import USUAL_LORA_RANK, LowPrecision, Workload
from hf_autotp.planner.trainers import method_of, trainer_named
from hf_autotp.sharding.capabilities import ALL_EXTRAS, Extra
from hf_autotp.sharding.peft import adapter_configs
from hf_autotp.sharding.quantization import is_four_bit

_USUAL_NODE, _LARGE_NODE = 8, 16  # GPUs
_LINKS = {"nvlink": (NVLINK, ()), "pcie": (PCIE, ()), "nvlink-pairs": (PCIE, ((2, NVLINK),))}  # with their bridges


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
    trainer: str = "trainer",
    optimizer: str | None = None,
    vllm: bool = False,
    completion_len: int | None = None,
    patches: int = 0,
    deal_experts: bool = True,
    gpus_per_node: int | None = None,
    rates: str | Path | None = None,
) -> Report:
    """Estimates every layout of a bf16 job, and recommends one. It needs no weights and no GPU.

    Args:
        model: A Hub name, a folder, a config file or a config; or a model, with its adapters and frozen weights.
        gpus: On all nodes together.
        gpu_memory: GiB of one GPU.
        seq_len: The tokens of the longest row.
        global_batch: The rows of a step; by default one for each GPU.
        lora_rank: For LoRA on all linear layers, in place of full training.
        nodes: More than 16 GPUs are taken to be in nodes of 8, unless this or `gpus_per_node` says otherwise.
        interconnect: Inside a node: "nvlink", "nvlink-pairs", "pcie", or the GB/s that a GPU's collectives reach.
        network: The GB/s that a GPU reaches between nodes.
        tflops: A GPU's peak in 16 bits; by default an H100's.
        host_memory: GiB of one node, which limits offload.
        quantize: "4bit" for QLoRA, which implies LoRA. A model is planned in 4 bits if it has been loaded so.
        fp8: For `autotp_fp8=True`.
        pairs: For DPO and reward models, where each of the batch's rows is a chosen and a rejected one.
        frozen: The models that run beside it, each given as `model` is: a reference, teachers, reward models.
        generation_batch: The rows that the model itself generates at a time, over all replicas.
        async_save: For `autotp_async_save=True`, whose buffers then count as host memory.
        trainer: One of TRL's, such as "sft", "dpo" or "grpo", which implies its pairs, reference and generation.
        optimizer: A value of the argument `optim`; by default AdamW.
        vllm: Whether a server generates, and not the model itself.
        completion_len: The tokens that it generates for a row; by default half of `seq_len`.
        patches: Those of a row's pictures, for a vision tower's activations.
        deal_experts: As `autotp_deal_experts`.
        gpus_per_node: In place of `nodes`.
        rates: The file from `hf-autotp doctor --write`, in place of `interconnect`, `network` and `tflops`.
    """
    hardware = Hardware(gpus, gpu_memory, nodes, network=network, tflops=tflops)
    hardware = replace(hardware, host_memory=inf if host_memory is None else host_memory)
    hardware = _with_links(replace(hardware, nodes=_node_count(hardware, gpus_per_node)), interconnect, rates)
    trainer, optim = trainer_named(trainer), _optim_named(optimizer)
    rows = gpus if global_batch is None else global_batch
    stepped_by = ADAMW if optim is None else optimizer_named(optim)
    workload = Workload(seq_len, rows, async_save=async_save, optimizer=stepped_by, patches=patches)
    if isinstance(model, nn.Module) and lora_rank is not None:
        raise RefusalError("lora_rank needs a name or a config. A model is planned with the adapters that it has.")
    skeleton = model if isinstance(model, nn.Module) else skeleton_of(model, trust_remote_code, trainer == "reward")
    low = _low_precision(skeleton, quantize, fp8)
    if low.four_bit and lora_rank is None and skeleton is not model:
        lora_rank = USUAL_LORA_RANK
    planned = skeleton if lora_rank is None else with_lora(skeleton, lora_rank)
    extras = ALL_EXTRAS if deal_experts else ALL_EXTRAS - {Extra.EXPERT_PARALLEL}

    def describe(trained: nn.Module, low: LowPrecision) -> tuple[list[ShardSizes], Workload]:
        method = method_of(trainer, trained, frozen if isinstance(frozen, list | tuple) else [frozen])
        generates = (method.holds_cache or generation_batch is not None) and not vllm
        method = method._replace(pairs=method.pairs or pairs, holds_cache=generates)
        method = method._replace(generation_batch=generation_batch, completion_len=completion_len)
        beside, tp_sizes = frozen_models(method, trust_remote_code), divisors(hardware.gpus_per_node)
        return sizes_by_tp(trained, tp_sizes, None, low, beside, extras), replace(workload, method=method)

    all_sizes, job = describe(planned, low)
    if not (layouts := estimates_of(all_sizes, job, hardware)):
        raise _unshared_batch(job, replicas=gpus // all_sizes[-1].tp_size)
    remedies: list[str] = []
    if (recommended := best_of(layouts)) is None:
        remedies += remedies_for(all_sizes, job, hardware)
        may_adapt = lora_rank is None and skeleton is not model
        remedies += _smaller_training(planned, low, may_adapt, lambda *case: any_fits(*describe(*case), hardware))
    warnings = *_doubts_about_nodes(hardware, nodes, gpus_per_node), *_doubts_about_rows(all_sizes[0], job)
    return Report(job, hardware, layouts, recommended, remedies, low, warnings, optim, deal_experts)


def _node_count(hardware: Hardware, gpus_per_node: int | None) -> int:
    gpus, nodes = hardware.gpus, hardware.nodes
    if gpus_per_node is None:
        return gpus // gcd(gpus, _USUAL_NODE) if nodes == 1 and gpus > _LARGE_NODE else nodes
    require_count("gpus_per_node", gpus_per_node)
    if gpus % gpus_per_node or nodes not in (1, gpus // gpus_per_node):
        raise RefusalError(f"gpus_per_node is {gpus_per_node}, but gpus must be that times the number of nodes.")
    return gpus // gpus_per_node


def _with_links(hardware: Hardware, interconnect: str | float, rates: str | Path | None) -> Hardware:
    try:
        rate, bridges = _LINKS.get(str(interconnect).strip().lower()) or (float(interconnect), ())
    except ValueError:
        raise RefusalError(f"interconnect is {interconnect!r}. Give {', '.join(_LINKS)}, or GB/s.") from None
    hardware = replace(hardware, interconnect=rate, bridges=bridges)
    if rates is None:
        return hardware
    measured = hardware.with_rates(Rates.read(rates))
    for name in ("interconnect", "network", "tflops"):
        if getattr(hardware, name) not in (getattr(Hardware, name), getattr(measured, name)):
            raise RefusalError(f"{name} is given, and {rates} has a measured rate for it. Keep one.")
    return measured


def _optim_named(optimizer: str | None) -> str | None:
    """Returns the value of the argument `optim`, which for plain AdamW is left out."""
    if optimizer is None or (word := str(optimizer).strip().lower().replace("-", "_")) == "adamw":
        return None
    check_optimizer_name(word, f"The optimizer {optimizer!r}")
    if word not in [each.value for each in OptimizerNames]:
        raise RefusalError(
            f"optimizer is {optimizer!r}. Give a value of `optim`, such as adamw_8bit, lion_32bit or sgd."
        )
    return word


def _unshared_batch(workload: Workload, replicas: int) -> RefusalError:
    name, rows = "global_batch", workload.global_batch
    if rows % replicas == 0:
        name, rows = "generation_batch", workload.generated_rows
    return RefusalError(
        f"{name} is {rows}, which the replicas of no layout can share evenly. Give a multiple of {replicas}."
    )


def _smaller_training(
    model: nn.Module, low: LowPrecision, may_adapt: bool, fits: Callable[[nn.Module, LowPrecision], bool]
) -> list[str]:
    """Returns LoRA as a remedy if that would fit, or else QLoRA."""
    with suppress(ImportError, RefusalError):  # PEFT is missing, or refuses the architecture
        if may_adapt:
            model = with_lora(model, USUAL_LORA_RANK)
            if fits(model, low):
                return [f"LoRA of rank {USUAL_LORA_RANK}"]
        if adapter_configs(model) and fits(model, LowPrecision(four_bit=True)):
            return ["QLoRA (--quantize 4bit)"]
    return []


def _doubts_about_nodes(hardware: Hardware, nodes: int, gpus_per_node: int | None) -> Iterator[str]:
    if nodes == 1 and gpus_per_node is None and hardware.gpus > _USUAL_NODE:
        where = "one node" if hardware.nodes == 1 else f"{hardware.nodes:,} nodes of {hardware.gpus_per_node}"
        yield f"The {hardware.gpus:,} GPUs are taken to be in {where}. If they are not, give --gpus-per-node."


def _doubts_about_rows(sizes: ShardSizes, workload: Workload) -> Iterator[str]:
    if sizes.positions is not None and workload.seq_len > sizes.positions:
        yield (
            f"A row of {workload.seq_len:,} tokens is longer than the model's {sizes.positions:,} positions. A learnt "
            "table of positions would fail, and RoPE needs scaling in the config."
        )
    if sizes.tower is not None and not workload.patches:
        yield "The rows are taken to have no pictures. To count the vision tower's activations, give --patches."
    if sizes.tower is None and workload.patches:
        yield "The planner finds no vision tower that it can describe, so --patches counts for nothing."


def _low_precision(model: nn.Module, quantize: str | None, fp8: bool) -> LowPrecision:
    if quantize is not None and str(quantize).lower().replace("-", "") != "4bit":
        raise RefusalError(f'quantize is {quantize!r}. Give "4bit". An FP8 or MXFP4 checkpoint trains in 16 bits.')
    stored = getattr(getattr(model, "config", None), "quantization_config", None)
    is_stored_in_four_bits = isinstance(stored, dict) and stored.get("load_in_4bit", False)
    low = LowPrecision(quantize is not None or is_four_bit(model) or is_stored_in_four_bits, fp8)
    if all(low):
        raise RefusalError("fp8 does not work on a 4-bit base. Leave out one of fp8 and quantize.")
    return low
