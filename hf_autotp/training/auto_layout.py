"""Carries out `autotp_size="auto"`: puts a trainer's job in the planner's terms, and takes the recommended layout."""

import os
from collections.abc import Callable, Mapping
from math import gcd

import psutil
import pyarrow.compute
from datasets import Dataset
from torch import nn
from transformers import TrainingArguments

from hf_autotp._upstream import CHECKPOINTING
from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import lookup
from hf_autotp.config.tp_specs import users_tp_specs
from hf_autotp.engine.zero3 import loaded_dtype
from hf_autotp.errors import RefusalError
from hf_autotp.hardware import device_bytes, has_nvlink, known_tflops
from hf_autotp.log import logger
from hf_autotp.mesh import Mesh, possible_tp_sizes
from hf_autotp.planner.planning import frozen_models
from hf_autotp.planner.search import ZEROS, best_of, divisors, estimates_of, sizes_by_tp, total_memory
from hf_autotp.planner.terms import GIB, INTERCONNECTS, Choice, Hardware, LowPrecision, Method, Workload
from hf_autotp.run.arguments import put_in_force
from hf_autotp.run.job import ACCUMULATION, MICRO_BATCH, Job
from hf_autotp.sharding.quantization import is_four_bit, require_partitionable_quantization

_OTHER_GPU_TFLOPS, _CPU_TFLOPS = 200, 0.1


def choose_layout(
    undecided: Job, args: TrainingArguments, model: nn.Module | str | None, rows: object, method: Callable[[], Method]
) -> None:
    """Writes the planner's layout into `args`, at the global batch that they have. All ranks must call it."""
    if model is None or isinstance(model, str):
        raise RefusalError('autotp_size="auto" needs a model to plan for, and not model_init. Give a number instead.')
    job = put_in_force(undecided, args, loaded_dtype(model))

    def choose() -> Choice | RefusalError:
        try:
            return _best_choice(job, args, model, rows, method())
        except RefusalError as refusal:
            return refusal

    # The first rank decides, since the others may see other memory or other data.
    if isinstance(choice := job.mesh.broadcast(choose), RefusalError):
        raise choice
    config = {key: value for key, value in args.deepspeed.items() if key not in (MICRO_BATCH, ACCUMULATION)}
    args.deepspeed = config | {"zero_optimization": choice.zero_optimization() | config["zero_optimization"]}
    args.autotp_size = choice.tp_size
    setattr(args, CHECKPOINTING, choice.checkpointing)
    args.autotp_offload_activations, args.autotp_keep_attention = choice.offload_activations, choice.keep_attention
    args.per_device_train_batch_size, args.gradient_accumulation_steps = choice.micro_batch, choice.accumulation
    if job.mesh.rank == 0:
        logger.info('hf_autotp: autotp_size="auto" takes %s', choice)


def hardware_at_hand(mesh: Mesh) -> Hardware:
    is_cpu, on_node = mesh.device.type == "cpu", gcd(mesh.size, int(os.environ["LOCAL_WORLD_SIZE"]))
    return Hardware(
        mesh.size,
        device_bytes(mesh.device, on_node) / GIB,
        nodes=mesh.size // on_node,
        interconnect=INTERCONNECTS["pcie" if is_cpu or not has_nvlink() else "nvlink"],
        tflops=_CPU_TFLOPS if is_cpu else known_tflops(mesh.device) or _OTHER_GPU_TFLOPS,
        host_memory=GIB**-1 if is_cpu else host_gibibytes(),  # a CPU rank has nowhere to offload to
    )


def host_gibibytes() -> float:
    return psutil.virtual_memory().total / GIB


def workload_of(job: Job, seq_len: int, method: Method) -> Workload:
    return Workload(seq_len, job.global_batch, job.dtype.itemsize, method)


def frozen_models_of(method: Method, args: TrainingArguments) -> list[nn.Module]:
    return frozen_models(method, getattr(args, "trust_remote_code", False))  # which is TRL's


def low_precision_of(job: Job, model: nn.Module) -> LowPrecision:
    return LowPrecision(is_four_bit(model), job.is_fp8)


def choice_of(job: Job, args: TrainingArguments) -> Choice:
    sizes = job.mesh.tp.size, job.mesh.dp.size, job.zero_stage, job.micro_batch, job.accumulation
    return Choice(*sizes, bool(getattr(args, CHECKPOINTING)) or any(job.replay), _offload_of(job.config), *job.replay)


def longest_row(args: TrainingArguments, rows: object) -> int | None:
    """Returns the tokens of the longest row, if they can be seen. Fetching a row would run the user's code."""
    if stated := getattr(args, "autotp_seq_len", None) or getattr(args, "max_length", None):  # the second is TRL's
        return stated
    if isinstance(rows, Dataset) and "input_ids" in rows.column_names and rows.format["type"] != "custom":
        return pyarrow.compute.max(pyarrow.compute.list_value_length(rows.data["input_ids"])).as_py()
    if isinstance(rows, list) and all(isinstance(row, Mapping) and "input_ids" in row for row in rows):
        return max((len(row["input_ids"]) for row in rows), default=None)
    return None


def _best_choice(job: Job, args: TrainingArguments, model: nn.Module, rows: object, method: Method) -> Choice:
    """Returns the best layout that fits, or else the smallest, which the forecast then warns of."""
    if not (seq_len := longest_row(args, rows)):
        raise RefusalError('autotp_size="auto" cannot tell the length of the rows from this data. Set autotp_seq_len.')
    hardware = hardware_at_hand(job.mesh)
    tp_sizes = possible_tp_sizes(divisors(hardware.gpus_per_node))
    try:
        tp_specs, low = users_tp_specs(job.config), low_precision_of(job, model)
        all_sizes = sizes_by_tp(model, tp_sizes, tp_specs, low, frozen_models_of(method, args), job.extras)
    except RefusalError as error:
        raise RefusalError(f'autotp_size="auto" cannot plan for this model, so give a number. {error}') from None
    layouts = estimates_of(
        all_sizes, workload_of(job, seq_len, method), hardware, _open_zeros(args.deepspeed), job.replay
    )
    if not layouts:
        require_partitionable_quantization(model)  # the config asks for ZeRO-3
    if getattr(args, CHECKPOINTING):
        layouts = [each for each in layouts if each.choice.checkpointing] or layouts
    options = getattr(args, f"{CHECKPOINTING}_kwargs") or {}
    if any(map(options.get, ("use_reentrant", "selective", "context_fn"))):  # with which it would be refused
        layouts = [each for each in layouts if each.choice.keep_attention == job.replay.keep_attention]
    return (best_of(layouts) or min(layouts, key=total_memory)).choice


def _open_zeros(config: Config) -> list[tuple[int, str]]:
    """Returns the ZeRO stages and offloads that the user's config leaves open."""
    stage = lookup(config, "zero_optimization.stage")
    stage = 1 if stage == 0 else stage
    if any(key.startswith("offload_") for key in config["zero_optimization"]):
        return [(stage or 3, _offload_of(config))]
    return [zero for zero in ZEROS if stage in (None, zero[0])]


def _offload_of(config: Config) -> str:
    if lookup(config, "zero_optimization.offload_param.device") == "cpu":
        return "all"
    return "optimizer" if lookup(config, "zero_optimization.offload_optimizer.device") == "cpu" else "none"
