"""Orders the end of a step: checkpoint, on_save, evaluation, their results added to the checkpoint, push, rotation."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import DeepSpeedSchedulerWrapper
from torch import nn
from transformers import TrainerState
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from hf_autotp.checkpoint.manifest import Progress
from hf_autotp.checkpoint.rng_states import gather_rng_states, write_rng_states
from hf_autotp.checkpoint.store import Store
from hf_autotp.checkpoint.writing import job_layout, writing_afterwards
from hf_autotp.data.loader import LoaderState
from hf_autotp.durable import save_pickle
from hf_autotp.overrides import temporarily
from hf_autotp.training.base import with_engine
from hf_autotp.training.saving import Saving


class Checkpointing(Saving):
    control: Any
    _loader_state: LoaderState
    _steps_per_epoch: int | None  # None for a stream
    _saved: dict[int, Path]  # by step: this run's checkpoints, and the one that it resumed from
    _store: Store
    _unpublished_step: int | None = None
    _being_pushed: tuple[Path, ...] = ()

    @with_engine
    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> dict[str, float]:
        if self.args.save_strategy != "best" and not skip_scheduler:  # which marks the evaluation before training
            self._save_what_is_due(trial)
        return super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)

    def _save_what_is_due(self, trial: Any) -> None:
        if self.control.should_save:
            self._save_checkpoint(self.model_wrapped, trial)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        elif self.args.save_strategy == "epoch" and self._epoch_is_ending():
            # The epoch's own save follows, and replaces this one: on_epoch_end may yet change the weights.
            self._save_checkpoint(self.model_wrapped, trial)
            self._unpublished_step = None

    def _epoch_is_ending(self) -> bool:
        is_cut_short = self.control.should_epoch_stop or self.control.should_training_stop
        return self.state.global_step not in self._saved and (self._loader_state.batches == 0 or is_cut_short)

    @with_engine
    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(*args, **kwargs)
        step, self._unpublished_step = self._unpublished_step, None
        if step is None:
            return
        self._mesh.barrier_without_timeout("complete a checkpoint")
        if step == self.state.global_step:  # not if a callback has saved before the step
            self._store.amend(self._saved[step], self._run_state_writer(), self._progress())
        self._publish(self._saved[step])

    @with_engine
    def _determine_best_metric(self, *args: Any, **kwargs: Any) -> bool:
        is_new_best = super()._determine_best_metric(*args, **kwargs)
        self._note_best_checkpoint(self._saved)
        return is_new_best

    def _note_best_checkpoint(self, checkpoints: dict[int, Path]) -> None:
        if self.state.best_global_step in checkpoints:
            self.state.best_model_checkpoint = str(checkpoints[self.state.best_global_step])

    @with_engine
    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self._mesh.barrier_without_timeout("save a checkpoint")
        step, write_files = self.state.global_step, super()._save_checkpoint
        self._store = Store(Path(self._get_output_dir(trial)), self._mesh)
        self._note_best_checkpoint({step: self._store.folder / f"checkpoint-{step}"})
        write_run_state = self._run_state_writer()

        def write(folder: Path) -> None:
            with (
                temporarily(self, _get_output_dir=lambda trial: str(folder), _push_from_checkpoint=lambda path: None),
                temporarily(self.state, best_model_checkpoint=self.state.best_model_checkpoint),  # or it names `folder`
            ):
                write_files(model, trial)
            if self._store.is_leader:
                write_run_state(folder / f"checkpoint-{step}")

        self._saved[step] = self._store.save(write, job_layout(self.model_wrapped, self._mesh), self._progress())
        self._unpublished_step = step

    @with_engine
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with writing_afterwards(self.model_wrapped, self._store, self._mesh):
            super()._save_optimizer_and_scheduler(output_dir)

    def _run_state_writer(self) -> Callable[[Path], None]:
        """Writes what an evaluation can change. Each disk needs it, with or without save_on_each_node."""
        stateful = [c for c in (*self.callback_handler.callbacks, self.control) if isinstance(c, ExportableState)]
        callback_states = partial(TrainerState, stateful_callbacks=stateful)
        random_states = gather_rng_states(self._loader_state, self._mesh)
        # transformers fails on a callback that the resumed state lacks.
        self.state.stateful_callbacks = callback_states().stateful_callbacks

        def write(folder: Path) -> None:
            write_rng_states(random_states, folder)
            self.state.stateful_callbacks = callback_states().stateful_callbacks  # it appends to those with one class
            self.state.save_to_json(folder / TRAINER_STATE_NAME)
            if not (self.args.save_only_model or isinstance(self.lr_scheduler, DeepSpeedSchedulerWrapper)):
                save_pickle(self.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)

        return write

    def _progress(self) -> Progress:
        epoch, batches = self._loader_state.epoch, self._loader_state.batches
        if batches and self.control.should_epoch_stop:
            epoch, batches = epoch + 1, 0
        return Progress(
            step=self.state.global_step,
            epoch=epoch,
            steps_in_epoch=batches // self.args.gradient_accumulation_steps,
            steps_per_epoch=self._steps_per_epoch,
            global_batch=self.get_total_train_batch_size(self.args),
            learning_rates=[float(group["lr"]) for group in self.model_wrapped.optimizer.param_groups],
        )

    def _publish(self, checkpoint: Path) -> None:
        if self.args.push_to_hub:
            self._being_pushed = self._mesh.broadcast(lambda: self._push(checkpoint))
        if (limit := self.args.save_total_limit or 0) > 0:
            self._store.rotate(limit, self.state.global_step, [checkpoint, *self._best, *self._being_pushed])

    @property
    def _best(self) -> list[Path]:
        return [Path(self.state.best_model_checkpoint)] if self.state.best_model_checkpoint else []

    def _push(self, checkpoint: Path) -> tuple[Path, ...]:
        """Gives the checkpoints that uploads in the background may still read."""
        is_busy = self.push_in_progress is not None and not self.push_in_progress.is_done()
        self._push_from_checkpoint(str(checkpoint))
        if self.args.hub_strategy not in ("checkpoint", "all_checkpoints"):
            return ()
        if not is_busy:
            return (checkpoint,)
        return (*self._being_pushed, checkpoint) if self.args.hub_always_push else self._being_pushed

    @with_engine
    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        self._wait_for_pushes()
        output = super()._finalize_training(trial, *args, **kwargs)
        if (limit := self.args.save_total_limit or 0) > 0 and self._saved:
            # With a limit of 1, transformers has left only the best checkpoint, but not on every disk.
            last = [] if self._best and limit == 1 else [self._saved[max(self._saved)]]
            self._mesh.barrier("end training")
            self._store.rotate(limit, self.state.global_step, [*self._best, *last])
        return output

    def _wait_for_pushes(self) -> None:
        if self.args.push_to_hub:
            self._finish_current_push()
            self._mesh.barrier_without_timeout("wait for a push")
