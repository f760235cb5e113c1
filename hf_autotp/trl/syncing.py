"""`sync_ref_model`: moves the reference towards the policy, each rank its own shards."""

import warnings
from typing import Any

import torch
from deepspeed.runtime.zero import GatheredParameters
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_autotp.weights.gathering import own_shard


class SyncReferenceCallback(TrainerCallback):
    def __init__(self, reference: nn.Module) -> None:
        self.reference = reference

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if state.global_step >= args.ref_model_sync_steps and state.is_world_process_zero:
            warnings.warn(
                "sync_ref_model is set, but checkpoints do not hold the reference, so this run resumes with the "
                "reference that it began with. To use a later one, pass it as ref_model.",
                stacklevel=2,
            )

    @torch.no_grad()
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: nn.Module, **kwargs: Any
    ) -> None:
        if state.global_step % args.ref_model_sync_steps == 0:
            for old, new in zip(self.reference.parameters(), model.parameters(), strict=True):
                with GatheredParameters(old, modifier_rank=0):  # of the DP group
                    old.lerp_(own_shard(new), args.ref_model_mixup_alpha)
