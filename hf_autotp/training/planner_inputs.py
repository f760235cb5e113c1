"""Puts a trainer's job, data and machine in the planner's terms, for `autotp_size="auto"` and for the forecast."""

import os
from collections.abc import Mapping
from dataclasses import replace
from math import gcd

import pyarrow.compute
import torch
from datasets import Dataset
from torch import nn
from transformers import TrainingArguments

from hf_autotp._upstream import CHECKPOINTING, selected_rows
from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import lookup
from hf_autotp.hardware import device_bytes, known_tflops, nvlink_reach, total_host_bytes
from hf_autotp.mesh import Mesh
from hf_autotp.planner.machines import NVLINK, PCIE, Hardware
from hf_autotp.planner.optimizers import Optimizer, optimizer_named
from hf_autotp.planner.skeletons import frozen_models
from hf_autotp.planner.terms import GIB, Choice, LowPrecision, Method, Workload
from hf_autotp.run.job import Job
from hf_autotp.sharding.quantization import is_four_bit

UNKNOWN_GPU_TFLOPS, _CPU_TFLOPS = 200, 0.1
_LINKS_OF_AN_H100 = 18  # which reach the planner's rate for NVLink


def hardware_at_hand(mesh: Mesh) -> Hardware:
    """Describes the job's machines, with assumed rates. They are the same at each start, and so is the layout."""
    on_node = gcd(mesh.size, int(os.environ["LOCAL_WORLD_SIZE"]))
    hardware = Hardware(mesh.size, device_bytes(mesh.device, on_node) / GIB, mesh.size // on_node, PCIE)
    if mesh.device.type == "cpu":  # a CPU rank has nowhere to offload to
        return replace(hardware, tflops=_CPU_TFLOPS, host_memory=1 / GIB)
    tflops = known_tflops(mesh.device)
    hardware = replace(hardware, tflops=tflops or UNKNOWN_GPU_TFLOPS, host_memory=total_host_bytes() / GIB)
    if torch.version.hip is not None:  # the known ones are joined by Infinity Fabric, at about NVLink's rate
        return replace(hardware, interconnect=NVLINK if tflops else PCIE)
    joined, links = nvlink_reach(on_node)
    rate = max(PCIE, NVLINK * links / _LINKS_OF_AN_H100)
    return replace(hardware, interconnect=rate) if joined == on_node else replace(hardware, bridges=((joined, rate),))


def workload_of(job: Job, args: TrainingArguments, seq_len: int, method: Method) -> Workload:
    return Workload(seq_len, job.global_batch, job.dtype.itemsize, method, optimizer=_optimizer_of(job, args))


def frozen_models_of(method: Method, args: TrainingArguments) -> list[nn.Module]:
    return frozen_models(method, getattr(args, "trust_remote_code", False))  # which is TRL's


def low_precision_of(job: Job, model: nn.Module) -> LowPrecision:
    return LowPrecision(is_four_bit(model), job.is_fp8)


def choice_of(job: Job, args: TrainingArguments) -> Choice:
    sizes = job.mesh.tp.size, job.mesh.dp.size, job.zero_stage, job.micro_batch, job.accumulation
    return Choice(*sizes, bool(getattr(args, CHECKPOINTING)) or any(job.replay), offload_of(job.config), *job.replay)


def longest_row(args: TrainingArguments, rows: object) -> int | None:
    """Returns the tokens of the longest row, if they can be seen. Fetching a row would run the user's code."""
    if stated := getattr(args, "autotp_seq_len", None) or getattr(args, "max_length", None):  # the second is TRL's
        return stated
    if isinstance(rows, Dataset) and "input_ids" in rows.column_names and rows.format["type"] != "custom":
        lengths, selected = pyarrow.compute.list_value_length(rows.data["input_ids"]), selected_rows(rows)
        return pyarrow.compute.max(lengths if selected is None else lengths.take(selected)).as_py()
    if isinstance(rows, list) and all(isinstance(row, Mapping) and "input_ids" in row for row in rows):
        return max((len(row["input_ids"]) for row in rows), default=None)
    return None


def offload_of(config: Config) -> str:
    if lookup(config, "zero_optimization.offload_param.device") == "cpu":
        return "all"
    return "optimizer" if lookup(config, "zero_optimization.offload_optimizer.device") == "cpu" else "none"


def _optimizer_of(job: Job, args: TrainingArguments) -> Optimizer:
    if configured := lookup(job.config, "optimizer.type"):
        return optimizer_named(configured)._replace(is_sliced=False)
    return optimizer_named(args.optim.value)
