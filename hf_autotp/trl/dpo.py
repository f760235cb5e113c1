"""Adapts TRL's trainer for direct preference optimization."""

from collections.abc import Mapping
from functools import wraps
from typing import Any

import trl
from datasets import Dataset
from torch import Tensor

from hf_autotp.planner.trainers import TRAINERS
from hf_autotp.training.state import with_engine
from hf_autotp.trl.building import building
from hf_autotp.trl.metrics import Sizes, TrlRunState, TrueMetrics
from hf_autotp.trl.precomputing import WITHOUT_HASHING, with_reference_columns
from hf_autotp.trl.reference import reference_stand_ins, with_reference

_REWARDS = "rewards/chosen", "rewards/rejected", "rewards/accuracies", "rewards/margins"


class DPOTrainer(TrueMetrics, trl.DPOTrainer):
    """A `trl.DPOTrainer` that shards the model and its reference over `args.autotp_size` ranks.

    All ranks must call its methods.
    """

    @wraps(trl.DPOTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, model: Any, ref_model: Any = None, args: Any = None, *others: Any, **options: Any) -> None:
        self._autotp = TrlRunState(self, _sizes_of)
        self._autotp.method = lambda: with_reference(
            TRAINERS["dpo"], self, ref_model, is_needed=not self.args.precompute_ref_log_probs
        )
        with building("dpo_trainer", args, reference_stand_ins(self) | WITHOUT_HASHING):
            super().__init__(model, ref_model, args, *others, **options)

    @with_engine
    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Dataset:
        columns = "ref_chosen_logps", "ref_rejected_logps"
        return with_reference_columns(self, dataset, name, batch_size, columns, setting=self.ld_alpha)


def _sizes_of(inputs: Mapping[str, Tensor]) -> Sizes:
    """Returns what each of a micro-batch's metrics is a mean over."""
    masks = inputs["completion_mask"][:, 1:].unflatten(0, (2, -1))  # [chosen and rejected, pairs, positions]
    chosen, rejected = masks.sum((1, 2)).tolist()
    return {
        **dict.fromkeys([*_REWARDS, "logps/chosen", "logps/rejected"], masks.size(1)),
        **dict.fromkeys(["logits/chosen", "mean_token_accuracy"], chosen),
        "logits/rejected": rejected,
        "entropy": chosen + rejected,
    }
