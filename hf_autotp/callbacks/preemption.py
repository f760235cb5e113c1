"""Turns a scheduler's notice to any one rank into a checkpoint and an exit on all of them."""

import signal
import threading
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback

from hf_autotp.mesh import engine_mesh


class Preempted(SystemExit):
    """Raised by `train()` on all ranks once the checkpoint is complete. Its `code` is 128 plus the signal's number."""


class PreemptionCallback(TrainerCallback):
    """While training runs, a signal makes all ranks save at the end of the step and raise `Preempted`.

    Args:
        signals: The signals to take as a notice. Their earlier handlers are put back when training ends.
    """

    def __init__(self, signals: Iterable[int] = (signal.SIGTERM, signal.SIGUSR1)) -> None:
        self.signals = tuple(signals)
        self._earlier_handlers: dict[int, Any] = {}
        self._received = self._agreed = 0  # a signal's number

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._received = self._agreed = 0
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in self.signals:
                self._earlier_handlers.setdefault(number, signal.signal(number, self._note))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._agreed = self._any_ranks_signal(args)
        if self._agreed:
            control.should_save = control.should_training_stop = True
            control.should_evaluate = False  # time is short, and a resumed run makes up for it

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The first event after the save and its callbacks."""
        if self._agreed:
            self._any_ranks_signal(args)  # a launcher ends all ranks once one has exited, so the writer is waited for
            if state.is_world_process_zero:
                name = signal.Signals(self._agreed).name
                print(f"hf_autotp: {name} ended training. Step {state.global_step} is saved.", flush=True)
            self.release()
            raise Preempted(128 + self._agreed)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.release()

    def release(self) -> None:
        """Give the signals back to their earlier handlers."""
        while self._earlier_handlers:
            number, handler = self._earlier_handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: Any) -> None:
        self._received = number

    def _any_ranks_signal(self, args: Any) -> int:
        if (mesh := engine_mesh(args.ddp_timeout)) is not None:
            mesh.barrier("look for a pre-emption notice")
            return mesh.max(self._received)
        number = torch.tensor(self._received, device=args.device)
        if dist.is_initialized():
            dist.all_reduce(number, dist.ReduceOp.MAX)
        return int(number)
