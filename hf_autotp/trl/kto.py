"""Kahneman-Tversky optimization.

Its loss holds a KL term, which TRL estimates from mismatched completions within a batch. Here that batch is the global
one, in the pairing and in the mean, so the loss does not depend on the layout.
"""

from collections.abc import Mapping
from functools import wraps
from typing import Any

import torch
import trl
from datasets import Dataset
from torch import Tensor, nn

from hf_autotp.overrides import temporarily
from hf_autotp.planner.trainers import TRAINERS
from hf_autotp.run.arguments import job_of
from hf_autotp.training.state import with_engine
from hf_autotp.trl.building import building, refuse_pictures, refuse_unsupported
from hf_autotp.trl.metrics import Measured, Sizes, TrlRunState, TrueMetrics
from hf_autotp.trl.precomputing import WITHOUT_HASHING, with_reference_columns
from hf_autotp.trl.reference import reference_stand_ins, with_reference

_COLUMNS = "ref_logps", "ref_KL_logps"


class KtoRunState(TrlRunState):
    batches: list[Mapping[str, Any]]  # this replica's in the running step
    kl_logps: Tensor  # the policy's, for the mismatched rows of all replicas in that step
    references: list[dict[str, Tensor]]  # for each of `batches`: its own log-probabilities, and the step's mismatched

    def join(self, batch: list[Measured]) -> dict[str, float]:
        figures = super().join(batch)
        if {"rewards/chosen", "rewards/rejected"} <= figures.keys():  # which may come from different micro-batches
            figures["rewards/margins"] = figures["rewards/chosen"] - figures["rewards/rejected"]
        return figures


class KTOTrainer(TrueMetrics, trl.KTOTrainer):
    """A `trl.KTOTrainer` that shards the model and its reference over `args.autotp_size` ranks.

    All ranks must call its methods.
    """

    _autotp: KtoRunState

    @wraps(trl.KTOTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, model: Any, ref_model: Any = None, args: Any = None, *others: Any, **options: Any) -> None:
        refuse_unsupported(args)
        self._autotp = KtoRunState(self, _sizes_of)
        self._autotp.method = lambda: with_reference(
            TRAINERS["kto"], self, ref_model, is_needed=not self.args.precompute_ref_log_probs
        )
        with building("kto_trainer", args, reference_stand_ins(self) | WITHOUT_HASHING):
            super().__init__(model, ref_model, args, *others, **options)
        if self._autotp.uses_engine and self._is_vision_dataset:  # whose collator pairs within a micro-batch
            refuse_pictures(self)

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        rows = args.per_device_train_batch_size
        if (job := job_of(args)) is not None:
            rows *= args.gradient_accumulation_steps * job.mesh.dp.size
        with temporarily(args, per_device_train_batch_size=rows):
            return super()._prepare_dataset(dataset, processing_class, args, dataset_name)

    @with_engine
    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Dataset:
        columns = _COLUMNS if self.calculate_KL else _COLUMNS[:1]
        return with_reference_columns(self, dataset, name, batch_size, columns, setting=columns)

    @with_engine
    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._autotp.batches, num_items = super().get_batch_samples(*args, **kwargs)
        return self._autotp.batches, num_items

    @with_engine
    def _compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], return_outputs: bool) -> Any:
        run = self._autotp
        if run.stepper.micro_batch is None or not self.calculate_KL:  # an evaluation's batch stands alone
            return super()._compute_loss(model, inputs, return_outputs)
        index = run.stepper.micro_batch.number // run.mesh.dp.size
        if index == 0:
            _score_step(self, model)
        with temporarily(self, precompute_ref_logps=True, _compute_kl_logps=lambda *_: run.kl_logps):
            return super()._compute_loss(model, inputs | run.references[index], return_outputs)


def _score_step(trainer: KTOTrainer, model: nn.Module) -> None:
    """Runs all of a step's passes that need no gradient, which TRL would run with each micro-batch."""
    run, own, mismatched = trainer._autotp, [], []
    reference = trainer.model if trainer.ref_model is None else trainer.ref_model
    for batch, micro_batch in zip(run.batches, run.micro_batches, strict=True):
        if trainer.precompute_ref_logps:
            logps, kl_logps = (batch[name] for name in _COLUMNS)
        else:
            logps, kl_logps = trainer.compute_ref_log_probs(reference, batch)
        both = torch.stack([trainer._compute_kl_logps(model, batch), kl_logps], dim=1)  # [rows, policy and reference]
        own.append(logps)
        mismatched += [] if micro_batch.is_padding else both.tolist()
    run.mesh.dp.barrier("estimate KTO's KL term")
    of_step = [row for rows in run.mesh.dp.all_gather(mismatched) for row in rows]
    run.kl_logps, references_kl_logps = torch.tensor(of_step, device=run.mesh.device).T
    run.references = [{"ref_logps": logps, "ref_KL_logps": references_kl_logps} for logps in own]


def _sizes_of(inputs: Mapping[str, Tensor]) -> Sizes:
    """Returns what each of a micro-batch's metrics is a mean over."""
    by_row, is_chosen = inputs["completion_mask"][:, 1:].sum(1), inputs["label"].bool()
    sizes = {"entropy": int(by_row.sum())}
    for kind, tokens in (("chosen", by_row[is_chosen]), ("rejected", by_row[~is_chosen])):
        sizes |= {f"rewards/{kind}": len(tokens), f"logps/{kind}": len(tokens), f"logits/{kind}": int(tokens.sum())}
    return sizes
