"""Warns of a run that is not expected to fit, and explains one that did not."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hf_autotp.config.partitions import users_partitions
from hf_autotp.mesh import Mesh
from hf_autotp.parallel.layer import splits_of
from hf_autotp.planner.search import Estimate, best_of, divisors, estimate, estimates_of, shares_of
from hf_autotp.planner.share import Share
from hf_autotp.planner.terms import GIB, Job
from hf_autotp.training.situation import choice_of, hardware_at_hand, job_of, longest_row

_SMALLER = 0.85  # than the estimate of a layout that has run out of memory, which was evidently too low


class Forecast:
    """It says nothing of a model that the planner cannot describe."""

    def __init__(self, args: Any, mesh: Mesh) -> None:
        self._args, self._mesh = args, mesh
        self._shares: dict[int, Share] = {}
        self._seq_len = 1  # until more is known, only the weights and their states count

    def study(self, model: Any, rows: Any) -> None:
        """Before the model is split: the other TP sizes cannot be planned afterwards."""
        with suppress(Exception):  # advice must not stop a run
            if not splits_of(model):
                sizes = {self._mesh.tp.size, *divisors(hardware_at_hand(self._mesh).gpus_per_node)}
                shares = shares_of(model, sizes, users_partitions(self._args.hf_deepspeed_config.config))
                self._shares = {share.tp_size: self._as_run(share) for share in shares}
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

    def _as_run(self, share: Share) -> Share:
        return replace(share, chunks_logits=True) if self._args.use_liger_kernel and share.tp_size == 1 else share

    def _job(self) -> Job:
        return job_of(self._args, self._mesh, self._args.hf_deepspeed_config.dtype(), self._seq_len)

    def _usable_bytes(self) -> float:
        return hardware_at_hand(self._mesh).usable_bytes

    def _present(self) -> Estimate | None:
        if (share := self._shares.get(self._mesh.tp.size)) is None:
            return None
        return estimate(share, self._job(), choice_of(self._args, self._mesh), hardware_at_hand(self._mesh))

    def _advice(self, present: Estimate) -> str:
        hardware = hardware_at_hand(self._mesh)
        layouts = estimates_of(self._shares.values(), self._job(), hardware)
        smaller = best_of(each for each in layouts if each.memory.total <= _SMALLER * present.memory.total)
        rows = f" and rows of {self._seq_len:,} tokens" * (self._seq_len > 1)
        way_out = "No smaller layout fits: `hf-autotp plan` says what would."
        if smaller is not None:
            way_out = f"Next, try {smaller.choice} ({smaller.memory.total / GIB:.3g} GiB)."
        return (
            f"With AdamW{rows}, {present.choice} needs about {present.memory}; a device of {hardware.gpu_memory:.3g} "
            f"GiB has room for {hardware.usable_bytes / GIB:.3g}. {way_out}"
        )
