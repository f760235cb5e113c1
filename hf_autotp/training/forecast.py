"""Warns of a run that is not expected to fit, and explains one that did not."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from hf_autotp.config.tp_specs import users_tp_specs
from hf_autotp.hardware import total_host_bytes
from hf_autotp.log import logger
from hf_autotp.planner.machines import Hardware
from hf_autotp.planner.memory import offloaded_bytes
from hf_autotp.planner.search import Estimate, best_of, divisors, estimate, estimates_of, sizes_by_tp, with_frozen
from hf_autotp.planner.sizes import ShardSizes, measure_shards
from hf_autotp.planner.skeletons import skeleton_like
from hf_autotp.planner.terms import GIB, Method, Workload
from hf_autotp.run.job import Job
from hf_autotp.sharding.plan import Plan, build_plan
from hf_autotp.training.planner_inputs import (
    choice_of,
    frozen_models_of,
    hardware_at_hand,
    longest_row,
    low_precision_of,
    workload_of,
)

_SMALLER = 0.85  # than the estimate of a layout that has run out of memory, which was evidently too low


class Forecast:
    """Says nothing of a model that the planner cannot describe, or that it has not studied."""

    _job: Job
    _args: TrainingArguments
    _model: nn.Module
    _method: Method
    _sizes: ShardSizes | None = None
    _seq_len = 1  # until more is known, only the weights and their states count
    _has_checked = False

    def study(
        self,
        job: Job,
        args: TrainingArguments,
        model: nn.Module,
        plan: Plan | None,
        rows: object,
        method: Callable[[], Method],
    ) -> None:
        """Measures a model that is about to be distributed by `plan`. If there are `rows` to train on, it checks."""
        if plan is None:  # an earlier trainer has sharded it
            return
        self._job, self._args, self._model, self._has_checked = job, args, model, False
        with _as_advice():
            with_stacks = plan if plan.tp_size > 1 else build_plan(model, 1)
            self._method = method()
            sizes = self._with_liger(measure_shards(model, with_stacks, low_precision_of(job, model)))
            self._sizes = with_frozen(sizes, frozen_models_of(self._method, args), users_tp_specs(job.config))
        if rows is not None:
            self.check(rows)

    def check(self, rows: object) -> None:
        """Warns, once, if training on `rows` is not expected to fit."""
        if self._sizes is None or self._has_checked:
            return
        self._has_checked = True
        reasons: list[str] = []
        with _as_advice():
            self._seq_len = longest_row(self._args, rows) or 1
            if self._job.mesh.rank == 0:
                reasons += self._shortages(self._sizes)
        for reason in reasons:
            warnings.warn(reason, stacklevel=2)

    def offloaded_bytes(self) -> int:
        """Returns the activations that this rank is expected to hold on the host."""
        if self._sizes is None:
            return 0
        workload = self._workload
        return int(offloaded_bytes(self._sizes, workload, workload.in_rows(choice_of(self._job, self._args))))

    def note_batch(self, batch: Mapping[str, Any]) -> None:
        if self._sizes is not None and hasattr(batch, "get") and isinstance(tokens := batch.get("input_ids"), Tensor):
            rows = self._job.micro_batch * (2 if self._method.pairs else 1)
            self._seq_len = max(self._seq_len, tokens.numel() // rows)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Adds the estimate, and the next layout to try, to an out-of-memory error."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            if self._sizes is not None:
                with _as_advice():
                    error.add_note(f"hf_autotp: {self._advice(self._sizes)}")
            raise

    def follow(self, job: Job) -> None:
        """Takes on the settings that a script has changed since `study`."""
        self._job = job

    @property
    def _hardware(self) -> Hardware:
        return hardware_at_hand(self._job.mesh)

    @property
    def _workload(self) -> Workload:
        return workload_of(self._job, self._args, self._seq_len, self._method)

    def _with_liger(self, sizes: ShardSizes) -> ShardSizes:
        return replace(sizes, chunked_loss=True) if self._args.use_liger_kernel and sizes.tp_size == 1 else sizes

    def _estimate(self, sizes: ShardSizes) -> Estimate:
        return estimate(sizes, self._workload, choice_of(self._job, self._args), self._hardware)

    def _shortages(self, sizes: ShardSizes) -> Iterator[str]:
        present = self._estimate(sizes)
        if present.memory.total > self._hardware.usable_bytes:
            yield f"Training is not expected to fit. {self._advice(sizes)}"
        # On the host, the system would end the process with no error that could be explained.
        if self._job.replay.offload_activations and present.host_bytes > (memory := total_host_bytes()):
            yield (
                f"autotp_offload_activations is not expected to fit: a node needs about {present.host_bytes / GIB:.3g} "
                f"GiB of host memory, and has {memory / GIB:.3g}. Leave out autotp_keep_attention, or use fewer tokens "
                "a micro-batch."
            )

    def _advice(self, sizes: ShardSizes) -> str:
        present, hardware = self._estimate(sizes), self._hardware
        layouts = estimates_of([sizes, *self._at_other_tp_sizes()], self._workload, hardware)
        smaller = best_of(each for each in layouts if each.memory.total <= _SMALLER * present.memory.total)
        rows = f" and rows of {self._seq_len:,} tokens" if self._seq_len > 1 else ""
        way_out = "No smaller layout fits: `hf-autotp plan` says what would."
        if smaller is not None:
            way_out = f"Next, try {smaller.choice} ({smaller.memory.total / GIB:.3g} GiB)."
        return (
            f"With {self._workload.optimizer.name}{rows}, {present.choice} needs about {present.memory}; a device of "
            f"{hardware.gpu_memory:.3g} GiB has room for {hardware.usable_bytes / GIB:.3g}. {way_out}"
        )

    def _at_other_tp_sizes(self) -> list[ShardSizes]:
        """Plans a skeleton of the model, which may be sharded by now. A run that fits never comes here."""
        others = [size for size in divisors(self._hardware.gpus_per_node) if size != self._job.mesh.tp.size]
        all_sizes = []
        if others:
            with _as_advice():
                tp_specs, low = users_tp_specs(self._job.config), low_precision_of(self._job, self._model)
                frozen = frozen_models_of(self._method, self._args)
                all_sizes = sizes_by_tp(skeleton_like(self._model), others, tp_specs, low, frozen, self._job.extras)
        return list(map(self._with_liger, all_sizes))


@contextmanager
def _as_advice() -> Iterator[None]:
    """Keeps any failure of the planner from stopping a run."""
    try:
        yield
    except Exception:
        logger.debug("hf_autotp: the planner cannot describe this model.", exc_info=True)
