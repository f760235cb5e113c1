"""`autotp_size="auto"`: takes the planner's layout, and keeps the global batch."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from math import gcd
from typing import Any

import psutil
import pyarrow.compute
import torch
from datasets import Dataset
from torch import Tensor

from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import lookup
from hf_autotp.config.tp_specs import users_tp_specs
from hf_autotp.engine.zero3 import loaded_dtype
from hf_autotp.hardware import device_bytes, has_nvlink, known_tflops
from hf_autotp.mesh import Mesh, possible_tp_sizes
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.planner.search import (
    ZEROS,
    Estimate,
    best_of,
    divisors,
    estimate,
    estimates_of,
    sizes_by_tp,
    total_memory,
)
from hf_autotp.planner.sizes import ShardSizes
from hf_autotp.planner.terms import GIB, INTERCONNECTS, Choice, Hardware, Workload
from hf_autotp.training.engine_setup import install_config, start_engine_job

_SET_BY_THE_LAYOUT = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


def choose_layout(model: Any, args: Any, rows: Any) -> None:
    """Writes it into `args`. All ranks must call it."""
    if model is None or isinstance(model, str):
        raise ValueError('autotp_size="auto" needs a model to plan for, and not model_init. Give a number instead.')
    mesh: Any = start_engine_job(args)  # the provisional one
    install_config(args, mesh, loaded_dtype(model))
    # The first rank decides, since the others may see other memory or other data.
    choice = mesh.run_on_all(lambda: _best_choice(model, args, rows, mesh) if mesh.rank == 0 else None, ValueError)[0]
    config = {key: value for key, value in args.deepspeed.items() if key not in _SET_BY_THE_LAYOUT}
    args.deepspeed = config | {"zero_optimization": choice.zero_optimization() | config["zero_optimization"]}
    args.autotp_size, args.activation_checkpointing = choice.tp_size, choice.checkpointing
    args.per_device_train_batch_size, args.gradient_accumulation_steps = choice.micro_batch, choice.accumulation
    if mesh.rank == 0:
        print(f'hf_autotp: autotp_size="auto" takes {choice}', flush=True)


def _best_choice(model: Any, args: Any, rows: Any, mesh: Mesh) -> Choice:
    """If none fits it is the smallest, and the forecast warns of it."""
    if not (seq_len := longest_row(args, rows)):
        raise ValueError('autotp_size="auto" cannot tell the length of the rows from this data. Set autotp_seq_len.')
    config, hardware = args.hf_deepspeed_config, hardware_at_hand(mesh)
    tp_sizes = possible_tp_sizes(divisors(hardware.gpus_per_node))
    try:
        all_sizes = sizes_by_tp(model, tp_sizes, users_tp_specs(config.config))
    except ValueError as error:
        raise ValueError(f'autotp_size="auto" cannot plan for this model, so give a number. {error}') from None
    layouts = estimates_of(
        all_sizes, workload_of(args, mesh, config.dtype(), seq_len), hardware, _zeros(args.deepspeed)
    )
    layouts = [each for each in layouts if each.choice.checkpointing or not args.activation_checkpointing] or layouts
    return (best_of(layouts) or min(layouts, key=total_memory)).choice


def _zeros(config: Config) -> list[tuple[int, str]]:
    """The ZeRO stages and offloads that the user's config leaves open."""
    stage, offload = lookup(config, "zero_optimization.stage"), offload_of(config)
    stage = 1 if stage == 0 else stage
    if any(key.startswith("offload_") for key in config["zero_optimization"]):
        return [(stage or 3, offload)]
    return [zero for zero in ZEROS if stage in (None, zero[0])]


_SMALLER = 0.85  # than the estimate of a layout that has run out of memory, which was evidently too low


class Forecast:
    """It says nothing of a model that the planner cannot describe."""

    def __init__(self, args: Any, mesh: Mesh) -> None:
        self._args, self._mesh = args, mesh
        self._sizes: dict[int, ShardSizes] = {}
        self._seq_len = 1  # until more is known, only the weights and their states count

    def study(self, model: Any, rows: Any) -> None:
        """Before the model is split: the other TP sizes cannot be planned afterwards."""
        with suppress(Exception):  # advice must not stop a run
            if not shardings_of(model):
                sizes = {self._mesh.tp.size, *divisors(hardware_at_hand(self._mesh).gpus_per_node)}
                all_sizes = sizes_by_tp(model, sizes, users_tp_specs(self._args.hf_deepspeed_config.config))
                self._sizes = {shard_sizes.tp_size: self._as_run(shard_sizes) for shard_sizes in all_sizes}
                self._seq_len = longest_row(self._args, rows) or 1
        if self._mesh.rank == 0 and (present := self._present()) and present.memory.total > self._usable_bytes():
            warnings.warn(f"This run is not expected to fit. {self._advice(present)}", stacklevel=2)

    def note_batch(self, batch: Any) -> None:
        if hasattr(batch, "get") and isinstance(tokens := batch.get("input_ids"), Tensor):
            self._seq_len = max(self._seq_len, tokens.numel() // self._args.per_device_train_batch_size)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            if (present := self._present()) is not None:
                error.add_note(f"hf_autotp: {self._advice(present)}")
            raise

    def _as_run(self, shard_sizes: ShardSizes) -> ShardSizes:
        return (
            replace(shard_sizes, chunks_logits=True)
            if self._args.use_liger_kernel and shard_sizes.tp_size == 1
            else shard_sizes
        )

    def _workload(self) -> Workload:
        return workload_of(self._args, self._mesh, self._args.hf_deepspeed_config.dtype(), self._seq_len)

    def _usable_bytes(self) -> float:
        return hardware_at_hand(self._mesh).usable_bytes

    def _present(self) -> Estimate | None:
        if (shard_sizes := self._sizes.get(self._mesh.tp.size)) is None:
            return None
        return estimate(shard_sizes, self._workload(), choice_of(self._args, self._mesh), hardware_at_hand(self._mesh))

    def _advice(self, present: Estimate) -> str:
        hardware = hardware_at_hand(self._mesh)
        layouts = estimates_of(self._sizes.values(), self._workload(), hardware)
        smaller = best_of(each for each in layouts if each.memory.total <= _SMALLER * present.memory.total)
        rows = f" and rows of {self._seq_len:,} tokens" * (self._seq_len > 1)
        way_out = "No smaller layout fits: `hf-autotp plan` says what would."
        if smaller is not None:
            way_out = f"Next, try {smaller.choice} ({smaller.memory.total / GIB:.3g} GiB)."
        return (
            f"With AdamW{rows}, {present.choice} needs about {present.memory}; a device of {hardware.gpu_memory:.3g} "
            f"GiB has room for {hardware.usable_bytes / GIB:.3g}. {way_out}"
        )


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


def workload_of(args: Any, mesh: Mesh, dtype: torch.dtype, seq_len: int) -> Workload:
    rows = args.per_device_train_batch_size * args.gradient_accumulation_steps * mesh.dp.size
    return Workload(seq_len, rows, dtype.itemsize)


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
