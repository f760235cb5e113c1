"""A trainer's job, hardware and layout, in the planner's terms."""

import os
from collections.abc import Mapping
from math import gcd
from typing import Any

import psutil
import pyarrow.compute
import torch
from datasets import Dataset

from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import lookup
from hf_autotp.hardware import device_bytes, has_nvlink, known_tflops
from hf_autotp.mesh import Mesh
from hf_autotp.planner.terms import GIB, INTERCONNECTS, Choice, Hardware, Job

_OTHER_GPU_TFLOPS, _CPU_TFLOPS = 200, 0.1


def hardware_at_hand(mesh: Mesh) -> Hardware:
    ranks, is_cpu = mesh.tp.size * mesh.dp.size, mesh.device.type == "cpu"
    on_node = gcd(ranks, int(os.environ["LOCAL_WORLD_SIZE"]))
    return Hardware(
        ranks,
        device_bytes(mesh.device, on_node) / GIB,
        nodes=ranks // on_node,
        interconnect=INTERCONNECTS["pcie" if is_cpu or not has_nvlink() else "nvlink"],
        tflops=_CPU_TFLOPS if is_cpu else known_tflops(mesh.device) or _OTHER_GPU_TFLOPS,
        host_memory=GIB**-1 if is_cpu else psutil.virtual_memory().total / GIB,  # a CPU rank has nowhere to offload to
    )


def job_of(args: Any, mesh: Mesh, dtype: torch.dtype, seq_len: int) -> Job:
    rows = args.per_device_train_batch_size * args.gradient_accumulation_steps * mesh.dp.size
    return Job(seq_len, rows, dtype.itemsize)


def choice_of(args: Any, mesh: Mesh) -> Choice:
    config = args.hf_deepspeed_config.config
    batch = args.per_device_train_batch_size, args.gradient_accumulation_steps
    stage = lookup(config, "zero_optimization.stage")
    return Choice(mesh.tp.size, mesh.dp.size, stage, *batch, bool(args.activation_checkpointing), offload_of(config))


def offload_of(config: Config) -> str:
    is_on = [lookup(config, f"zero_optimization.offload_{part}.device") == "cpu" for part in ("param", "optimizer")]
    return "all" if is_on[0] else "optimizer" if is_on[1] else "none"


def longest_row(args: Any, rows: Any) -> int | None:
    """In tokens. Only rows that are already there are looked at: fetching others would run the user's code."""
    if stated := getattr(args, "autotp_seq_len", None) or getattr(args, "max_length", None):  # the second is TRL's
        return stated
    if isinstance(rows, Dataset) and "input_ids" in rows.column_names and rows.format["type"] != "custom":
        return pyarrow.compute.max(pyarrow.compute.list_value_length(rows.data["input_ids"])).as_py()
    if isinstance(rows, list) and all(isinstance(row, Mapping) and "input_ids" in row for row in rows):
        return max((len(row["input_ids"]) for row in rows), default=None)
    return None
