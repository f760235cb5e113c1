"""Continues a run from a checkpoint as if it had never stopped, on this layout or another."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from transformers import DefaultFlowCallback, TrainerControl
from transformers.trainer_utils import has_length

from hf_autotp.checkpoint.integrity import Checkpoint, newest_whole, verify
from hf_autotp.checkpoint.manifest import DamageError
from hf_autotp.checkpoint.random_state import restore_random_states
from hf_autotp.checkpoint.restoring import Restorer, other_optimizer
from hf_autotp.checkpoint.shards import Shards, shard_folder
from hf_autotp.checkpoint.store import Store
from hf_autotp.data.bookmark import Bookmark
from hf_autotp.training.base import with_engine
from hf_autotp.training.checkpointing import Checkpointing

T = TypeVar("T")

_ADAMS = {"Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"}  # which keep the same states


class Resuming(Checkpointing):
    _resumed: Checkpoint | None = None
    _is_catching_up = False

    def _choose_checkpoint(self, wanted: str | Path | bool | None) -> str | None:
        """Check that the output folder can be written, and that the checkpoint, if one is wanted, is whole."""
        store = self._store = Store(Path(self.args.output_dir), self._mesh)
        self._resumed = None
        if not any(self._mesh.collect(bool(wanted))):
            return None
        if len(set(self._mesh.collect(wanted and (wanted is True or Path(wanted).name)))) > 1:
            raise ValueError("resume_from_checkpoint differs between the ranks. Give all of them True, or one path.")
        store.tidy()
        if isinstance(wanted, str | Path):
            self._resumed = self._verify(Path(wanted), "Name another, or pass resume_from_checkpoint=True.")
        else:
            self._resumed = newest_whole(store.folder, self._mesh)
        self._on_all_ranks(self._check_resumable, self._resumed.folder)
        return str(self._resumed.folder)

    def _verify(self, folder: Path, way_out: str) -> Checkpoint:
        if not any(self._mesh.collect(folder.is_dir())):
            raise ValueError(f"There is no checkpoint at {folder}. {way_out}")
        try:
            return verify(folder, self._mesh)
        except DamageError as damage:
            raise ValueError(f"{folder} is damaged: {damage}. {way_out}") from None

    def _check_resumable(self, folder: Path) -> None:
        if shard_folder(folder) is None or not Shards(folder).has_optimizer:
            raise ValueError(
                "it holds no ZeRO optimizer state, as after save_only_model or a run without ZeRO. To start from its "
                "weights, run `hf-autotp export` on it and load the result with from_pretrained"
            )

    def _on_all_ranks(self, load: Callable[[Path], T], folder: Path) -> list[T]:
        return self._mesh.each(lambda: load(folder), lambda why: ValueError(f"{folder} cannot be loaded: {why}."))

    @with_engine
    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        self._steps_per_epoch = values[1] if has_length(dataloader) else None
        return values

    @with_engine
    def _init_training_state(self, max_steps: int, steps_per_epoch: int, epochs: int, *args: Any) -> tuple[int, int]:
        epoch, batches = super()._init_training_state(max_steps, steps_per_epoch, epochs, *args)
        self._saved, self._awaiting_evaluation = {}, None
        self._is_catching_up = self._resumed is not None
        if self._resumed is not None:
            folder, manifest = self._resumed
            if not self.args.ignore_data_skip:
                self._on_all_ranks(self._check_steps_hold_the_same_rows, folder)
                if manifest is not None:  # the step alone does not tell how often a stream has been read through
                    epoch = manifest.progress.epoch
                    batches = manifest.progress.steps_in_epoch * self.args.gradient_accumulation_steps
            self._saved[self.state.global_step] = folder
            if self._mesh.share((best := folder.with_name(f"checkpoint-{self.state.best_global_step}")).is_dir):
                self.state.best_model_checkpoint = str(best)  # the folders may have been moved
        self._bookmark = Bookmark(epoch, batches)
        return min(epoch, epochs - 1) if self._is_catching_up else epoch, batches  # even a finished run catches up

    def _check_steps_hold_the_same_rows(self, folder: Path) -> None:
        assert self._resumed is not None
        if (manifest := self._resumed.manifest) is not None:
            old_batch, old_steps = manifest.progress.global_batch, manifest.progress.steps_per_epoch
        else:
            old_batch, old_steps = Shards(folder).global_batch, self._steps_per_epoch
        anyway = "To go on all the same, from the start of an epoch, set ignore_data_skip=True"
        if old_batch != (batch := self.get_total_train_batch_size(self.args)):
            raise ValueError(
                f"its global batch was {old_batch} and this run's is {batch}, so its steps would stand for other rows. "
                f"Choose per_device_train_batch_size x gradient_accumulation_steps x {self._mesh.dp.size} replicas = "
                f"{old_batch}. {anyway}"
            )
        if old_steps != self._steps_per_epoch:
            raise ValueError(
                f"an epoch had {old_steps or 'no set number of'} steps and now has {self._steps_per_epoch or 'none'}, "
                "so its place in the data is lost. Use the same train_dataset, and with dataloader_drop_last the same "
                f"micro-batch. {anyway}"
            )

    def _restore_engine(self) -> None:
        """Load the chosen checkpoint, if there is one, into the engine that has just been built."""
        if self._resumed is not None:
            if not all(self._on_all_ranks(self._load_this_ranks_state, self._resumed.folder)):
                self.model_wrapped.optimizer.update_lp_params()
            if self.is_world_process_zero():
                print(f"  resuming from {self._resumed.folder}", flush=True)

    def _load_this_ranks_state(self, folder: Path) -> bool:
        """Says whether the weights are as the run left them. If not, the master weights have more digits."""
        assert self._resumed is not None
        manifest, present = self._resumed.manifest, self._job_layout()
        kinds = {present.optimizer, (manifest.layout if manifest else present).optimizer}
        if manifest is not None and len(kinds) > 1 and not kinds <= _ADAMS:
            raise other_optimizer(manifest.layout.optimizer, present.optimizer)
        restorer = Restorer(self.model_wrapped, Shards(folder), self._mesh)
        restorer.load_weights()
        restorer.load_optimizer(manifest.progress.learning_rates if manifest else None)
        self._load_optimizer_and_scheduler(str(folder))
        return manifest is not None and manifest.layout.dtype == present.dtype

    @with_engine
    def _run_epoch(self, *, train_dataloader: Any, **loop: Any) -> None:
        if self._is_catching_up:
            self._catch_up(**loop)
            if self.control.should_training_stop:
                return
        super()._run_epoch(train_dataloader=train_dataloader.moving(self._bookmark), **loop)

    def _catch_up(
        self, model: Any, epoch: int, trial: Any, ignore_keys_for_eval: Any, start_time: float, **_: Any
    ) -> None:
        """Do what an unbroken run would have done between the checkpoint and the next step."""
        assert self._resumed is not None
        self._is_catching_up = False
        if self._resumed.manifest is not None:
            self._bookmark = restore_random_states(self._resumed.folder, self._bookmark, self._mesh)
        due, flow = TrainerControl(), DefaultFlowCallback()
        flow.on_step_end(self.args, self.state, due)
        if self._bookmark.batches == 0 or due.should_training_stop:
            flow.on_epoch_end(self.args, self.state, due)
        logged = (key for entry in self.state.log_history if entry["step"] == self.state.global_step for key in entry)
        self.control = TrainerControl(
            should_evaluate=due.should_evaluate and not any(key.startswith("eval_") for key in logged),
            should_training_stop=due.should_training_stop or self._bookmark.epoch > epoch,
        )
        self._maybe_log_save_evaluate(self._tr_loss, None, model, trial, epoch, ignore_keys_for_eval, start_time)

    @with_engine
    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._resumed is None or self._resumed.manifest is None:  # otherwise `_catch_up` and the loader see to it
            super()._load_rng_state(checkpoint)

    @with_engine
    def _load_best_model(self) -> None:
        self._mesh.meet("load the best model")
        best = self._verify(Path(self.state.best_model_checkpoint), "The model still has the last step's weights.")
        self._on_all_ranks(self._load_weights, best.folder)

    def _load_weights(self, folder: Path) -> None:
        Restorer(self.model_wrapped, Shards(folder), self._mesh).load_weights()
        self.model_wrapped.optimizer.refresh_fp32_params()
