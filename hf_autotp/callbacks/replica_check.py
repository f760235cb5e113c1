"""Runs the replica check under a trainer."""

from typing import Any

from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_autotp.mesh import engine_mesh
from hf_autotp.run.replica_check import check_replicas


class ReplicaCheckCallback(TrainerCallback):
    """Compares, at each log step, the weights that several ranks of a TP group hold.

    Args:
        tolerance: The largest difference allowed, relative to a weight's largest value. The default allows only for
            rounding, which a stock Trainer's copies differ by. Our trainers keep theirs bit-equal.
    """

    def __init__(self, tolerance: float | None = None) -> None:
        self.tolerance = tolerance

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: nn.Module, **kwargs: Any
    ) -> None:
        if control.should_log and (mesh := engine_mesh(args.ddp_timeout)) is not None:
            check_replicas(model, mesh, state.global_step, self.tolerance)

    on_epoch_end = on_step_end
