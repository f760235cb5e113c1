"""Continues a run from a checkpoint as if it had never stopped, on this layout or another."""

from functools import partial
from pathlib import Path
from typing import Any

from transformers import DefaultFlowCallback, TrainerControl
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from hf_autotp.checkpoint.integrity import (
    Checkpoint,
    check_has_optimizer,
    check_same_steps,
    newest_intact,
    verify_named,
)
from hf_autotp.checkpoint.loading import load_everything, load_weights, on_all_ranks
from hf_autotp.checkpoint.rng_states import restore_rng_states
from hf_autotp.checkpoint.store import Store
from hf_autotp.data.loader import LoaderState
from hf_autotp.training.base import with_engine
from hf_autotp.training.checkpointing import Checkpointing


class Resuming(Checkpointing):
    _resumed: Checkpoint | None = None
    _owed: TrainerControl | None = None  # what an unbroken run would do between the checkpoint and the next step

    def _choose_checkpoint(self, wanted: str | Path | bool | None) -> str | None:
        """Check that the output folder can be written, and that the checkpoint, if one is wanted, is whole."""
        self._store, self._resumed = Store(Path(self.args.output_dir), self._mesh), None
        wanted = {"true": True, "false": False}.get(str(wanted).lower(), wanted)  # as a command line gives them
        if len(set(self._mesh.all_gather(Path(wanted).name if isinstance(wanted, str | Path) else bool(wanted)))) > 1:
            raise ValueError("resume_from_checkpoint differs between the ranks. Give all of them True, or one path.")
        if not wanted:
            return None
        self._store.tidy()
        if isinstance(wanted, str | Path):
            checkpoint = verify_named(Path(wanted), self._mesh, "Name another, or pass resume_from_checkpoint=True.")
        else:
            checkpoint = newest_intact(self._store.folder, self._mesh)
        on_all_ranks(partial(check_has_optimizer, checkpoint), checkpoint, self._mesh)
        on_all_ranks(partial(_check_has_trainer_state, checkpoint), checkpoint, self._mesh)
        self._resumed = checkpoint
        return str(checkpoint.folder)

    @with_engine
    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        _, steps_per_epoch, *_ = values
        self._steps_per_epoch = steps_per_epoch if has_length(dataloader) else None
        return values

    @with_engine
    def _init_training_state(self, max_steps: int, steps_per_epoch: int, epochs: int, *args: Any) -> tuple[int, int]:
        self._loader_state = LoaderState(*super()._init_training_state(max_steps, steps_per_epoch, epochs, *args))
        self._saved, self._unpublished_step, self._owed = {}, None, None
        if self._resumed is None:
            return 0, 0
        self._find_place(self._resumed)
        self._find_best(self._resumed.folder)
        self._owed = self._find_what_is_owed(is_finished=self._loader_state.epoch >= epochs)
        # Even a finished run enters an epoch, since it may owe an evaluation.
        return min(self._loader_state.epoch, epochs - 1), self._loader_state.batches

    def _find_place(self, checkpoint: Checkpoint) -> None:
        if self.args.ignore_data_skip:
            return
        global_batch = self.get_total_train_batch_size(self.args)
        check = partial(check_same_steps, checkpoint, global_batch, self._steps_per_epoch, self._mesh.dp.size)
        on_all_ranks(check, checkpoint, self._mesh)
        if checkpoint.manifest is not None:  # the step alone does not tell how often a stream has been read through
            progress = checkpoint.manifest.progress
            self._loader_state = LoaderState(
                progress.epoch, progress.steps_in_epoch * self.args.gradient_accumulation_steps
            )

    def _find_best(self, resumed: Path) -> None:
        """The folders may have been moved since the state was written."""
        beside = resumed.parent / f"checkpoint-{self.state.best_global_step}"
        if self._mesh.broadcast(beside.is_dir):
            self.state.best_model_checkpoint = str(beside)
        self._saved[self.state.global_step] = resumed
        self._note_best_checkpoint(self._saved)
        if None in self._mesh.all_gather(self.state.best_model_checkpoint):  # where a node has lost that folder
            self.state.best_model_checkpoint = None

    def _find_what_is_owed(self, is_finished: bool) -> TrainerControl:
        due, flow = TrainerControl(should_training_stop=is_finished), DefaultFlowCallback()
        flow.on_step_end(self.args, self.state, due)
        ended_epoch = (
            float(self.state.epoch).is_integer() if self.args.ignore_data_skip else not self._loader_state.batches
        )
        if ended_epoch or due.should_training_stop:
            flow.on_epoch_end(self.args, self.state, due)
        logged = (key for entry in self.state.log_history if entry["step"] == self.state.global_step for key in entry)
        was_evaluated = any(key.startswith("eval_") for key in logged)
        return TrainerControl(due.should_training_stop, should_evaluate=due.should_evaluate and not was_evaluated)

    def _restore_engine(self) -> None:
        """Load the chosen checkpoint, if there is one, into the engine that has just been built."""
        if (checkpoint := self._resumed) is None:
            return
        load_everything(self.model_wrapped, checkpoint, self._mesh)
        on_all_ranks(partial(self._load_optimizer_and_scheduler, str(checkpoint.folder)), checkpoint, self._mesh)
        if self.is_world_process_zero():
            print(f"  resuming from {checkpoint.folder}", flush=True)

    @with_engine
    def _run_epoch(self, *, train_dataloader: Any, **loop: Any) -> None:
        if self._resumed is not None and self._owed is not None:
            if self._resumed.manifest is not None:
                self._loader_state = restore_rng_states(self._resumed.folder, self._loader_state, self._mesh)
            self.control, self._owed = self._owed, None
            context = (loop[name] for name in ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time"))
            self._maybe_log_save_evaluate(self._tr_loss, None, *context)
            if self.control.should_training_stop:
                return
        super()._run_epoch(train_dataloader=train_dataloader.moving(self._loader_state), **loop)

    @with_engine
    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._resumed is None or self._resumed.manifest is None:  # otherwise `_run_epoch` and the loader see to it
            super()._load_rng_state(checkpoint)

    @with_engine
    def _load_best_model(self) -> None:
        self._mesh.barrier("load the best model")
        way_out = "The model still has the last step's weights."
        best = verify_named(Path(self.state.best_model_checkpoint), self._mesh, way_out)
        load_weights(self.model_wrapped, best, self._mesh)


def _check_has_trainer_state(checkpoint: Checkpoint) -> None:
    if not (checkpoint.folder / TRAINER_STATE_NAME).exists():
        raise ValueError(
            f"it has no {TRAINER_STATE_NAME}, since a hand-written loop wrote it. Resume it there, or start from its "
            "weights with load_model"
        )
