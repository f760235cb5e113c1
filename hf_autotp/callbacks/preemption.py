"""Saves and ends a trainer's run on a scheduler's notice."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_autotp.mesh import engine_mesh
from hf_autotp.run.preemption import NOTICES, SignalWatch


class PreemptionCallback(TrainerCallback):
    """Has a signal during training make all ranks save at the end of the step and raise `Preempted`.

    Args:
        signals: The signals to take as a notice. Their earlier handlers are put back when training ends.
    """

    def __init__(self, signals: Iterable[int] = NOTICES) -> None:
        self.signals = tuple(signals)
        self._watch = SignalWatch()
        self._agreed = 0  # a signal's number

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._agreed = 0
        self._watch.start(self.signals)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._agreed = self._any_ranks_signal(args)
        if self._agreed:
            control.should_save = control.should_training_stop = True
            control.should_evaluate = False  # time is short, and a resumed run makes up for it

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Ends the run. This is the first event after the save and its callbacks."""
        if self._agreed:
            self._any_ranks_signal(args)  # a launcher ends all ranks once one has exited, so the writer is waited for
            self._watch.end_run(self._agreed, state.global_step, state.is_world_process_zero)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.release()

    def release(self) -> None:
        """Gives the signals back to their earlier handlers."""
        self._watch.stop()

    def _any_ranks_signal(self, args: TrainingArguments) -> int:
        if (mesh := engine_mesh(args.ddp_timeout)) is not None:
            return self._watch.received_by_any(mesh)
        number = torch.tensor(self._watch.received, device=args.device)  # a stock Trainer without TP has no mesh
        if dist.is_initialized():
            dist.all_reduce(number, dist.ReduceOp.MAX)
        return int(number)
