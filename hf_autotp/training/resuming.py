"""Continues a trainer's run from a checkpoint as if it had never stopped, on this layout or another."""

from functools import partial
from pathlib import Path
from typing import Any

from transformers import DefaultFlowCallback, TrainerControl
from transformers.trainer import TRAINER_STATE_NAME

from hf_autotp import _upstream
from hf_autotp.checkpoint.integrity import Checkpoint
from hf_autotp.checkpoint.manifest import files_of
from hf_autotp.data.loader import GroupLoader, LoaderState
from hf_autotp.errors import RefusalError
from hf_autotp.log import logger
from hf_autotp.overrides import temporarily
from hf_autotp.training.checkpointing import note_best_checkpoint, rotate_after_resuming
from hf_autotp.training.state import MeshTrainer, with_engine


class Resuming(MeshTrainer):
    @with_engine
    def _init_training_state(self, max_steps: int, steps_per_epoch: int, epochs: int, *args: Any) -> tuple[int, int]:
        run = self._autotp
        run.loader_state = LoaderState(*super()._init_training_state(max_steps, steps_per_epoch, epochs, *args))
        run.saved, run.unpublished, run.owed = {}, None, None
        if run.resumed is None:
            return 0, 0
        if not self.args.ignore_data_skip:  # the step alone does not tell how often a stream has been read through
            run.loader_state = run.resumer.find_place(run.resumed, run.batching) or run.loader_state
        _find_best(self, run.resumed.folder)
        run.owed = _find_what_is_owed(self, is_finished=run.loader_state.epoch >= epochs)
        # Even a finished run enters an epoch, since it may owe an evaluation.
        return min(run.loader_state.epoch, epochs - 1), run.loader_state.batches

    @with_engine
    def get_resumed_dataloader(self, dataloader: GroupLoader, num_batches: int) -> GroupLoader:
        return dataloader.without_first(num_batches)

    @with_engine
    def _run_epoch(self, *, train_dataloader: GroupLoader, **loop: Any) -> None:
        run = self._autotp
        if run.resumed is not None and run.owed is not None:
            run.loader_state = run.resumer.restore_rng(run.resumed, run.loader_state)
            self.control, run.owed = run.owed, None
            context = (loop[name] for name in ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time"))
            self._maybe_log_save_evaluate(self._tr_loss, None, *context)
            rotate_after_resuming(self, run.resumed.folder)
            if self.control.should_training_stop:
                return
        with _upstream.resuming_loaders_by(self.get_resumed_dataloader):
            super()._run_epoch(train_dataloader=train_dataloader.tracking(run.loader_state), **loop)

    @with_engine
    def _load_rng_state(self, checkpoint: str | None) -> None:
        resumed = self._autotp.resumed
        if resumed is None or resumed.manifest is None:  # otherwise `_run_epoch` and the loader see to it
            super()._load_rng_state(checkpoint)

    @with_engine
    def _load_best_model(self) -> None:
        self._autotp.mesh.barrier("load the best model")
        best, way_out = Path(self.state.best_model_checkpoint), "The model still has the last step's weights."
        self._autotp.resumer.restore_weights(self.model_wrapped, best, way_out)


def choose_checkpoint(trainer: MeshTrainer, wanted: str | Path | bool | None) -> Checkpoint | None:
    """Checks that the output folder can be written, and returns the checkpoint that `resume_from_checkpoint` means."""
    checkpointer, resumer, folder = trainer._autotp.checkpointer, trainer._autotp.resumer, Path(trainer.args.output_dir)
    checkpointer.open(folder)
    checkpointer.holds_claims = True
    checkpointer.settings = {"seed": trainer._autotp.stepper.seed, "data_seed": trainer.args.data_seed}
    if trainer.args.save_strategy != "no":
        checkpointer.claim()
    wanted = {"true": True, "false": False}.get(str(wanted).lower(), wanted)  # as a command line gives them
    request = Path(wanted).name if isinstance(wanted, str | Path) else bool(wanted)
    if len(set(trainer._autotp.mesh.all_gather(request))) > 1:
        raise RefusalError("resume_from_checkpoint differs between the ranks. Give all of them True, or one path.")
    if not wanted:
        return None
    checkpointer.tidy(folder)
    if isinstance(wanted, str | Path):
        checkpoint = resumer.find_named(Path(wanted), "Name another, or pass resume_from_checkpoint=True.")
    else:
        checkpoint = resumer.find_newest(folder)
    resumer.load(checkpoint, partial(_check_has_trainer_state, checkpoint))
    return checkpoint


def restore_engine(trainer: MeshTrainer, checkpoint: Checkpoint) -> None:
    """Loads a checkpoint into the engine that has just been built."""
    run = trainer._autotp
    regrouping = run.resumer.restore(trainer.model_wrapped, checkpoint, run.checkpointer.settings)
    load_state = trainer.lr_scheduler.load_state_dict
    with temporarily(trainer.lr_scheduler, load_state_dict=lambda state: load_state(regrouping.rearranged(state))):
        run.resumer.load(checkpoint, partial(trainer._load_optimizer_and_scheduler, str(checkpoint.folder)))
    run.read_files(checkpoint.folder)
    if run.mesh.rank == 0:
        logger.info("  resuming from %s", checkpoint.folder)


def _find_best(trainer: MeshTrainer, resumed: Path) -> None:
    """Points the state at the best checkpoint, whose folder may have been moved since the state was written."""
    run, state = trainer._autotp, trainer.state
    beside = resumed.parent / f"checkpoint-{state.best_global_step}"
    if run.mesh.broadcast(beside.is_dir):
        state.best_model_checkpoint = str(beside)
    run.saved[state.global_step] = resumed
    note_best_checkpoint(state, run.saved)
    if None in run.mesh.all_gather(state.best_model_checkpoint):  # where a node has lost that folder
        state.best_model_checkpoint = None


def _find_what_is_owed(trainer: MeshTrainer, is_finished: bool) -> TrainerControl:
    """Returns what an unbroken run would have done after the checkpoint: an evaluation, or the end of training."""
    args, state = trainer.args, trainer.state
    due, flow = TrainerControl(should_training_stop=is_finished), DefaultFlowCallback()
    flow.on_step_end(args, state, due)
    ended_epoch = float(state.epoch).is_integer() if args.ignore_data_skip else not trainer._autotp.loader_state.batches
    if ended_epoch or due.should_training_stop:
        flow.on_epoch_end(args, state, due)
    logged = (key for entry in state.log_history if entry["step"] == state.global_step for key in entry)
    was_evaluated = any(key.startswith("eval_") for key in logged)
    return TrainerControl(due.should_training_stop, should_evaluate=due.should_evaluate and not was_evaluated)


def _check_has_trainer_state(checkpoint: Checkpoint) -> None:
    if TRAINER_STATE_NAME not in files_of(checkpoint.folder):
        raise RefusalError(
            f"it has no {TRAINER_STATE_NAME}, since a hand-written loop wrote it. Resume it there, or start from its "
            "weights with load_model"
        )
