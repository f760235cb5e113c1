"""Orders the end of a step: checkpoint, on_save, evaluation, their results added to the checkpoint, push, rotation.

A checkpoint that is written in the background lets the evaluation and further steps go ahead. The rest waits for it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils import DeepSpeedSchedulerWrapper
from torch import nn
from transformers import TrainerControl
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from hf_autotp.callbacks import ThroughputCallback
from hf_autotp.checkpoint.store import checkpoints_in
from hf_autotp.durable import save_pickle
from hf_autotp.overrides import temporarily
from hf_autotp.run.checkpointer import Position
from hf_autotp.training.state import MeshTrainer, Unpublished, with_engine
from hf_autotp.weights import DEFAULT_SHARD_SIZE
from hf_autotp.weights.files import check_shard_size
from hf_autotp.weights.saving import ModelSaver


class Checkpointing(MeshTrainer):
    @with_engine
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes plain safetensors. All ranks must call it; when it returns on one, the files are complete."""
        self.accelerator.activate()
        target = Path(self.args.output_dir if output_dir is None else output_dir)
        saver = ModelSaver(
            self.model,
            self._autotp.mesh,
            is_writer=self.args.should_save,
            write_files=lambda folder, weights: self._save(str(folder), state_dict=weights),
            max_shard_size=check_shard_size(getattr(self.args, "max_shard_size", DEFAULT_SHARD_SIZE)),
            needs_all_weights=not (self._autotp.has_plain_save or type(self)._save is transformers.Trainer._save),
            put_later=self._autotp.checkpointer.put_later(target),
        )
        saver.save(target)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    @with_engine
    def _evaluate(
        self, trial: object, ignore_keys_for_eval: list[str] | None, skip_scheduler: bool = False
    ) -> dict[str, float]:
        if self.args.save_strategy != "best" and not skip_scheduler:  # which marks the evaluation before training
            _save_what_is_due(self, trial)
        return super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)

    @with_engine
    def _determine_best_metric(self, *args: object, **kwargs: object) -> bool:
        is_new_best = super()._determine_best_metric(*args, **kwargs)
        note_best_checkpoint(self.state, self._autotp.saved)
        return is_new_best

    @with_engine
    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        run, step, write_files = self._autotp, self.state.global_step, super()._save_checkpoint
        folder = Path(self._get_output_dir(trial))
        run.mesh.barrier_without_timeout("save a checkpoint")
        finish_checkpoint(self)
        note_best_checkpoint(self.state, {step: folder / f"checkpoint-{step}"})
        _renew_callback_states(self)  # transformers fails on a callback that the resumed state lacks

        def write(checkpoint: Path) -> None:
            own_folder = str(checkpoint.parent)
            with (
                temporarily(self, _get_output_dir=lambda trial: own_folder, _push_from_checkpoint=lambda path: None),
                temporarily(self.state, best_model_checkpoint=self.state.best_model_checkpoint),  # or it names that
            ):
                write_files(model, trial)

        write_state = partial(_write_state, self)
        run.saved[step] = run.checkpointer.save(self.model_wrapped, folder, _position(self), write, write_state)
        # A script that calls this expects the files, and so does a pre-emption, which stops the training.
        in_background = run.checkpointer.has_background and run.is_ending_step and not self.control.should_training_stop
        if not in_background:
            run.checkpointer.wait()
        run.unpublished = Unpublished(step, self.state.epoch, in_background)

    @with_engine
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with self._autotp.checkpointer.writing_shards(self.model_wrapped):
            super()._save_optimizer_and_scheduler(output_dir)


@contextmanager
def ending_step(trainer: MeshTrainer) -> Iterator[None]:
    """Surrounds the logging, saving and evaluating after a step, and then publishes a checkpoint that is whole."""
    run, handler = trainer._autotp, trainer.callback_handler
    with (
        temporarily(run, is_ending_step=True),
        temporarily(handler, on_save=partial(_call_or_owe_on_save, trainer, handler.on_save)),
    ):
        yield
    if (due := run.unpublished) is not None and due.amendment is None:
        run.mesh.barrier_without_timeout("complete a checkpoint")
        if due.step == trainer.state.global_step:  # not if a callback has saved before the step
            _renew_callback_states(trainer)
            write_state = partial(_write_state, trainer)
            due.amendment = run.checkpointer.amendment(trainer.model_wrapped, _position(trainer), write_state)
    if run.checkpointer.poll():
        _publish(trainer)


def finish_checkpoint(trainer: MeshTrainer) -> None:
    """Waits for a checkpoint that is in the background, and does all that has waited for it."""
    run = trainer._autotp
    if run.unpublished is not None and run.unpublished.is_in_background:
        run.checkpointer.wait()
        _publish(trainer)
    run.checkpointer.wait()  # for the rotation


@contextmanager
def finishing_saves(trainer: MeshTrainer) -> Iterator[None]:
    """Surrounds a run, whose end or error waits until a checkpoint that is in the background is whole."""
    checkpointer = trainer._autotp.checkpointer
    try:
        yield
    except BaseException as error:  # perhaps on this rank alone, so on_save and the rest cannot follow
        try:
            checkpointer.wait()
        except Exception as failure:
            error.add_note(f"hf_autotp: the save that was under way has failed too: {failure}")
        raise
    checkpointer.wait()


def rotate_after_resuming(trainer: MeshTrainer, resumed: Path) -> None:
    """Makes up the rotation that a kill may have prevented, without which the next save would find no room."""
    run, limit, folder = trainer._autotp, trainer.args.save_total_limit or 0, Path(trainer.args.output_dir)
    if limit > 0 and run.mesh.broadcast(lambda: resumed.resolve().parent == folder.resolve()):
        # Later checkpoints are left until this run has one of its own.
        later = [path for step, path in checkpoints_in(folder).items() if step > trainer.state.global_step]
        run.checkpointer.rotate(limit + len(later), trainer.state.global_step, [resumed, *later, *_best(trainer.state)])


def rotate_at_the_end(trainer: MeshTrainer) -> None:
    run, limit = trainer._autotp, trainer.args.save_total_limit or 0
    if limit > 0 and run.saved:
        best = _best(trainer.state)
        # With a limit of 1, transformers has left only the best checkpoint, but not on every disk.
        last = [] if best and limit == 1 else [run.saved[max(run.saved)]]
        run.checkpointer.rotate(limit, trainer.state.global_step, [*best, *last])


def wait_for_pushes(trainer: MeshTrainer) -> None:
    if trainer.args.push_to_hub:
        trainer._finish_current_push()
        trainer._autotp.mesh.barrier_without_timeout("wait for a push")


def note_best_checkpoint(state: transformers.TrainerState, checkpoints: dict[int, Path]) -> None:
    if state.best_global_step in checkpoints:
        state.best_model_checkpoint = str(checkpoints[state.best_global_step])


def _call_or_owe_on_save(
    trainer: MeshTrainer, on_save: Callable[..., TrainerControl], *event: Any, **extras: Any
) -> TrainerControl:
    if (due := trainer._autotp.unpublished) is None or not due.is_in_background:
        return on_save(*event, **extras)
    due.owes_on_save, trainer.control.should_save = True, False
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ThroughputCallback):  # which leaves the pause out of its figures
            callback.on_save(*event)
    return trainer.control


def _publish(trainer: MeshTrainer) -> None:
    """Calls the on_save that is owed, amends, pushes and rotates, if a checkpoint waits for that."""
    run, state = trainer._autotp, trainer.state
    due, run.unpublished = run.unpublished, None
    if due is None:
        return
    checkpoint = run.saved[due.step]
    with temporarily(state, global_step=due.step, epoch=due.epoch):  # from which callbacks make the checkpoint's name
        if due.owes_on_save:
            with temporarily(trainer.control, should_save=True):  # the next save may be the one that waits
                trainer.callback_handler.on_save(trainer.args, state, trainer.control)
            run.mesh.barrier_without_timeout("complete a checkpoint")
        if due.amendment is not None:
            run.checkpointer.amend(checkpoint, due.amendment)
        if trainer.args.push_to_hub:
            run.being_pushed = run.mesh.broadcast(partial(_push, trainer, checkpoint))
    if (limit := trainer.args.save_total_limit or 0) > 0:
        run.checkpointer.rotate(limit, state.global_step, [checkpoint, *_best(state), *run.being_pushed])


def _best(state: transformers.TrainerState) -> list[Path]:
    return [Path(state.best_model_checkpoint)] if state.best_model_checkpoint else []


def _save_what_is_due(trainer: MeshTrainer, trial: object) -> None:
    if trainer.control.should_save:
        trainer._save_checkpoint(trainer.model_wrapped, trial)
        trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
    elif trainer.args.save_strategy == "epoch" and _epoch_is_ending(trainer):
        # The epoch's own save follows, and replaces this one: on_epoch_end may yet change the weights.
        trainer._save_checkpoint(trainer.model_wrapped, trial)
        trainer._autotp.unpublished = None


def _epoch_is_ending(trainer: MeshTrainer) -> bool:
    run, control = trainer._autotp, trainer.control
    is_cut_short = control.should_epoch_stop or control.should_training_stop
    return trainer.state.global_step not in run.saved and (run.loader_state.batches == 0 or is_cut_short)


def _position(trainer: MeshTrainer) -> Position:
    loader_state = trainer._autotp.loader_state
    if loader_state.batches and trainer.control.should_epoch_stop:
        loader_state = replace(loader_state, epoch=loader_state.epoch + 1, batches=0)
    return Position(trainer.state.global_step, loader_state, trainer._autotp.batching)


def _renew_callback_states(trainer: MeshTrainer) -> None:
    callbacks = [*trainer.callback_handler.callbacks, trainer.control]
    stateful = [callback for callback in callbacks if isinstance(callback, ExportableState)]
    trainer.state.stateful_callbacks = transformers.TrainerState(stateful_callbacks=stateful).stateful_callbacks


def _write_state(trainer: MeshTrainer, folder: Path) -> None:
    """Writes what an evaluation can change. Each disk needs it, with or without save_on_each_node."""
    _renew_callback_states(trainer)  # transformers' own save appends to those of callbacks with one class
    trainer.state.save_to_json(folder / TRAINER_STATE_NAME)
    if not (trainer.args.save_only_model or isinstance(trainer.lr_scheduler, DeepSpeedSchedulerWrapper)):
        save_pickle(trainer.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)
    trainer._autotp.write_files(folder)


def _push(trainer: MeshTrainer, checkpoint: Path) -> tuple[Path, ...]:
    """Starts a push, and returns the checkpoints that uploads in the background may still read."""
    is_busy = trainer.push_in_progress is not None and not trainer.push_in_progress.is_done()
    trainer._push_from_checkpoint(str(checkpoint))
    if trainer.args.hub_strategy not in ("checkpoint", "all_checkpoints"):
        return ()
    if not is_busy:
        return (checkpoint,)
    earlier = trainer._autotp.being_pushed
    return (*earlier, checkpoint) if trainer.args.hub_always_push else earlier
