"""Direct preference optimization."""

from collections.abc import Mapping
from functools import partial, wraps
from typing import Any

import trl
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader

from hf_autotp.config.launcher import launcher_sources
from hf_autotp.errors import RefusalError
from hf_autotp.run.arguments import job_of
from hf_autotp.training.state import with_engine
from hf_autotp.trl import _upstream
from hf_autotp.trl.building import loading_shard_by_shard
from hf_autotp.trl.head import add_scoring_head
from hf_autotp.trl.metrics import TrlRunState, TrueMetrics
from hf_autotp.trl.precomputing import score_pairs, weights_digest, with_cached_columns
from hf_autotp.trl.syncing import SyncReferenceCallback

_REWARDS = "rewards/chosen", "rewards/rejected", "rewards/accuracies", "rewards/margins"


class DPOTrainer(TrueMetrics, trl.DPOTrainer):
    """A `trl.DPOTrainer` that shards the model and its reference over `args.autotp_size` ranks.

    All ranks must call its methods.
    """

    @wraps(trl.DPOTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, model: Any, ref_model: Any = None, args: Any = None, *others: Any, **options: Any) -> None:
        self._autotp = TrlRunState(self, _sizes_of)
        self._autotp.is_plannable = False  # the planner knows neither pairs nor a reference model
        ours = {
            "add_fused_lm_head": partial(_place_and_add_head, self),
            "prepare_deepspeed": lambda reference, accelerator: reference,
            "hash_module": lambda module: None,
            "SyncRefModelCallback": lambda ref_model, accelerator: SyncReferenceCallback(ref_model),
        }
        # Without arguments, a launcher's config may yet ask for the engine.
        uses_engine = bool(launcher_sources()) if args is None else job_of(args) is not None
        with loading_shard_by_shard(args), _upstream.replacing_in("dpo_trainer", **(ours if uses_engine else {})):
            super().__init__(model, ref_model, args, *others, **options)

    @with_engine
    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Dataset:
        if not isinstance(dataset, Dataset):
            raise RefusalError(
                f"precompute_ref_log_probs needs a Dataset, and the {name} set is a stream. Leave it out."
            )
        self.accelerator.activate()
        run, reference = self._autotp, self.model if self.ref_model is None else self.ref_model
        # Taken once, before training changes a policy that is its own reference.
        run.reference_digest = run.reference_digest or weights_digest(reference, run.mesh)
        rows = DataLoader(
            dataset, batch_size, collate_fn=self.data_collator, num_workers=self.args.dataloader_num_workers
        )
        score = partial(self.compute_ref_log_probs, reference.eval())
        return with_cached_columns(
            dataset,
            lambda: score_pairs(self.accelerator.prepare_data_loader(rows), score, name, run.mesh),
            sources=(run.reference_digest, self.data_collator, self.ld_alpha),
            mesh=run.mesh,
        )


def _place_and_add_head(trainer: DPOTrainer, model: nn.Module, **options: Any) -> None:
    """Stands in for `add_fused_lm_head`, which TRL calls for the policy, sharded by then, and for the reference."""
    if model is trainer.ref_model:
        job = trainer._autotp.job
        job.distribute(model.eval(), job.plan(model))
    add_scoring_head(model, **options)


def _sizes_of(inputs: Mapping[str, Tensor]) -> dict[str, int]:
    """Returns what each of a micro-batch's metrics is a mean over."""
    masks = inputs["completion_mask"][:, 1:].unflatten(0, (2, -1))  # [chosen and rejected, pairs, positions]
    chosen, rejected = masks.sum((1, 2)).tolist()
    return {
        **dict.fromkeys([*_REWARDS, "logps/chosen", "logps/rejected"], masks.size(1)),
        **dict.fromkeys(["logits/chosen", "mean_token_accuracy"], chosen),
        "logits/rejected": rejected,
        "entropy": chosen + rejected,
    }
