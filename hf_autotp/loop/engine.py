"""DeepSpeed's engine as a front on the core: its steps equal one process's, and its checkpoints are the trainers'."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from accelerate.utils import DataLoaderConfiguration
from deepspeed import DeepSpeedEngine
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase

from hf_autotp.checkpoint.integrity import Checkpoint
from hf_autotp.checkpoint.shards import open_shards, shard_folder
from hf_autotp.checkpoint.store import checkpoints_in
from hf_autotp.data.loader import GroupLoader, LoaderState
from hf_autotp.engine.guards import fingerprint
from hf_autotp.engine.sharded_model import loss_only, updater_of
from hf_autotp.engine.watch import Watch
from hf_autotp.errors import RefusalError
from hf_autotp.loop.loader import StepLoader
from hf_autotp.mesh import Mesh
from hf_autotp.overrides import temporarily
from hf_autotp.parallel.collectives import all_reduce
from hf_autotp.rng import first_ranks_rng
from hf_autotp.run.checkpointer import Batching, Checkpointer, Position
from hf_autotp.run.job import Job
from hf_autotp.run.preemption import NOTICES, SignalWatch
from hf_autotp.run.replica_check import check_losses, check_replicas
from hf_autotp.run.resumer import Resumer
from hf_autotp.run.steps import Stepper, require_progress, weighted_term
from hf_autotp.sharding.survey import inner_models
from hf_autotp.weights import DEFAULT_SHARD_SIZE
from hf_autotp.weights.files import check_shard_size
from hf_autotp.weights.saving import ModelSaver

ClientState = dict[str, Any]

_OWN_STATE = "loop_state"  # a key in the shards


class Engine(DeepSpeedEngine):
    """A DeepSpeed engine that trains a sharded model as one process would. All ranks must call its methods together."""

    mesh: Mesh
    step_loss: Tensor | None = None  # the mean over the last step's global batch
    _stepper: Stepper
    _watch: Watch
    _checkpointer: Checkpointer
    _resumer: Resumer
    _loader: StepLoader | None
    _batching: Batching
    _replica_check_steps: int
    _loss_so_far: Tensor | None = None  # None between two steps
    _own_loss: Tensor | None = None  # this rank's term of `step_loss`
    _calls = 0  # of forward, for this micro-batch
    _save_if_preempted: Callable[[], None] | None = None

    @classmethod
    def adopt(
        cls,
        engine: DeepSpeedEngine,
        job: Job,
        stepper: Stepper,
        loader: StepLoader | None,
        replica_check_steps: int,
        async_save: bool,
    ) -> Self:
        """Converts the engine that DeepSpeed has made, since it offers no way to choose the class."""
        engine.__class__ = cls
        engine.mesh, engine._stepper = job.mesh, stepper
        engine._checkpointer, engine._resumer = Checkpointer(job.mesh), Resumer(job.mesh)
        engine._loader, engine._replica_check_steps = loader, replica_check_steps
        engine._watch = updater_of(engine).watch
        engine._batching = Batching(
            job.global_batch, job.accumulation, None if loader is None else loader.steps_per_epoch
        )
        if loader is not None:
            loader.between_steps = engine._between_steps
        if async_save:
            engine._checkpointer.use_background(engine, saves_model=engine.is_main_process)
        return engine

    @property
    def is_main_process(self) -> bool:
        return self.mesh.rank == 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_training = self.module.training and torch.is_grad_enabled()
        if self._stepper.micro_batch is None:  # the batch is the script's own
            if is_training and self._calls == 0:
                self._between_steps()
            if self.mesh.tp.size > 1:
                self.mesh.tp.barrier(f"run the model on inputs {fingerprint(args, kwargs)}")
        self._watch.is_in_loss |= is_training  # until backward, since the script may add to the loss
        with (
            self._training_rng() if is_training else first_ranks_rng(self.mesh.device, self.mesh.tp),
            temporarily(self._watch, is_in_loss=True),
        ):
            return super().forward(*args, **kwargs)

    def compute_loss(self, batch: dict[str, Any]) -> Tensor:
        """Returns the model's own loss. Under TP, unlike `engine(**batch).loss`, it never holds full logits."""
        with loss_only(self.module):
            return self(**batch)["loss"]

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Takes the mean loss of a micro-batch, and weighs it so that the step's is the mean over the global batch."""
        weight: Tensor | float = 1 / self.gradient_accumulation_steps() if scale_wrt_gas else 1.0
        if (micro_batch := self._stepper.micro_batch) is not None:
            weight = micro_batch.weight
        self._watch.is_in_loss = False
        term = weighted_term(loss.detach(), weight).float()
        self._loss_so_far = term if self._loss_so_far is None else self._loss_so_far + term
        with updater_of(self).backward_pass(loss, self._ends_step()):
            return super().backward(loss * weight, retain_graph, scale_wrt_gas=False)

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        ends_step, self._watch.is_in_loss = self._ends_step(), False
        if ends_step and self._loss_so_far is None:
            self._refuse_bare_backward()
        if ends_step and self._loss_so_far is not None:
            self._own_loss = self._loss_so_far
            self.mesh.barrier("train a step")
            self.step_loss, self._loss_so_far = all_reduce(self._loss_so_far, self.mesh.dp) / self.mesh.dp.size, None
        self._calls = 0
        with updater_of(self).stepping() if ends_step else nullcontext():
            super().step(lr_kwargs)
        if ends_step and (self.global_steps == 1 or self.global_steps % max(1, self._replica_check_steps) == 0):
            self._check_replicas()
        if ends_step:
            self._checkpointer.poll()

    @contextmanager
    def coalesce_grad_reduction(self) -> Iterator[None]:
        """Changes nothing: the updater chooses when to reduce, and takes any number of backward passes."""
        yield

    def prepare_loader(self, loader: DataLoader[Any]) -> GroupLoader:
        """Dispatches one process's evaluation batches to the replicas. The result's `gather` joins their results."""
        return GroupLoader(loader, self.mesh, DataLoaderConfiguration())

    def save_model(
        self,
        folder: str | Path,
        tokenizer: PreTrainedTokenizerBase | None = None,
        max_shard_size: str = DEFAULT_SHARD_SIZE,
    ) -> None:
        """Writes plain safetensors, or a PEFT model's adapter."""
        self._write_model(Path(folder), tokenizer, max_shard_size)
        self.wait_for_checkpoint()
        self._check_replicas()  # afterwards, so that a finished run is never lost
        require_progress(self, self.global_steps, self.skipped_steps)

    def save_16bit_model(self, save_dir: str | Path, *args: Any, **kwargs: Any) -> bool:
        """Does what `save_model` does, under DeepSpeed's name."""
        self.save_model(save_dir)
        return True

    def save_checkpoint(
        self, save_dir: str | Path, tag: None = None, client_state: ClientState | None = None, keep: int | None = None
    ) -> Path:
        """Writes `save_dir/checkpoint-<step>` atomically, and then removes all but the newest `keep`.

        With `autotp_async_save`, the path that it returns exists only after `wait_for_checkpoint`.
        """
        _refuse_tag(tag)
        if self._loss_so_far is not None:
            raise RuntimeError(
                "A checkpoint within a step would lose the gradients so far. Save after engine.step(), and only if "
                "engine.is_gradient_accumulation_boundary() was true before it."
            )
        _check_keep(keep)
        self.mesh.barrier_without_timeout("save a checkpoint")
        self._check_replicas()  # before, so that drifted weights never push a sound checkpoint out

        def write(checkpoint: Path) -> None:
            self._write_model(checkpoint, None, DEFAULT_SHARD_SIZE)
            own_state = {"seed": self._stepper.seed, "client_state": client_state or {}}
            with self._checkpointer.writing_shards(self):
                self.save_checkpoint(checkpoint, client_state={_OWN_STATE: own_state})  # which is DeepSpeed's here

        loader_state = LoaderState() if self._loader is None else self._loader.state
        position = Position(self.global_steps, loader_state, self._batching)
        saved = self._checkpointer.save(self, Path(save_dir), position, write)
        if keep is not None:
            self._checkpointer.rotate(keep, self.global_steps, [saved])
        return saved

    def wait_for_checkpoint(self) -> None:
        """Waits until a save in the background is whole, and raises if it has failed. A rank may call it alone."""
        self._checkpointer.wait()

    def load_checkpoint(
        self, load_dir: str | Path, tag: None = None, ignore_data_skip: bool = False
    ) -> tuple[str | None, ClientState | None]:
        """Resumes from a checkpoint of any layout, or from the newest intact one in a folder.

        Returns its path and its client state, or two Nones for a folder that has no checkpoint.
        """
        _refuse_tag(tag)
        self.mesh.barrier("load a checkpoint")
        self.wait_for_checkpoint()
        if (checkpoint := self._find(Path(load_dir))) is None:
            return None, None
        place = None
        if self._loader is not None and not ignore_data_skip:
            place = self._resumer.find_place(checkpoint, self._batching)
        self._resumer.restore(self, checkpoint, self._checkpointer.settings)
        if checkpoint.manifest is not None:
            place = self._resumer.restore_rng(checkpoint, place or LoaderState(checkpoint.manifest.progress.epoch))
            if self._loader is not None:
                self._loader.resume_at(place)
        own_state = open_shards(checkpoint.folder).engine_state.get(_OWN_STATE, {})
        self._stepper.seed = own_state.get("seed", self._stepper.seed)
        return str(checkpoint.folder), own_state.get("client_state", {})

    @contextmanager
    def saving_on_preemption(
        self,
        save_dir: str | Path,
        client_state: Callable[[], ClientState] | None = None,
        keep: int | None = None,
        signals: Iterable[int] = NOTICES,
    ) -> Iterator[None]:
        """Has a signal to any rank make all ranks save before their next step, and raise `Preempted`.

        Args:
            save_dir: The folder for `save_checkpoint`, which also gets `keep`.
            client_state: A function that gives the script's own state at the time of the save.
            signals: The signals to take as a notice. Their earlier handlers are put back when the block ends.
        """
        _check_keep(keep)
        if client_state is not None and not callable(client_state):
            raise RefusalError("client_state would be out of date by the save. Give a function that returns it.")
        self._checkpointer.open(Path(save_dir))
        watch = SignalWatch()

        def save_if_preempted() -> None:
            if number := watch.received_by_any(self.mesh):
                self.save_checkpoint(save_dir, client_state=client_state() if client_state else None, keep=keep)
                self.wait_for_checkpoint()
                watch.end_run(number, self.global_steps, self.is_main_process)

        watch.start(signals)
        try:
            with temporarily(self, _save_if_preempted=save_if_preempted):
                yield
                self._between_steps()
                self.wait_for_checkpoint()  # while a signal still cannot end the process
        finally:
            watch.stop()

    def _ends_step(self) -> bool:
        """Tells whether the running micro-batch is its step's last. The engine counts a script's own batches."""
        if (micro_batch := self._stepper.micro_batch) is not None:
            self.set_gradient_accumulation_boundary(micro_batch.is_last)
        return self.is_gradient_accumulation_boundary()

    def _refuse_bare_backward(self) -> None:
        """Refuses a step from `loss.backward()` where that misweighs the micro-batches.

        It knows no weights, and DeepSpeed divides by the accumulation at each output: at both the loss and the logits.
        """
        accumulates = self.gradient_accumulation_steps() > 1
        is_weighted = self._stepper.micro_batch is not None and (accumulates or self.mesh.dp.size > 1)
        if (is_weighted or (accumulates and inner_models(self.module))) and updater_of(self).has_gradients():
            raise RefusalError(
                "loss.backward() would give the micro-batches wrong weights. Call engine.backward(loss)."
            )

    def _between_steps(self) -> None:
        """Acts on a signal. By now the script has done all that it does after a step, so its state is consistent."""
        if self._save_if_preempted is not None and self._loss_so_far is None:
            self._save_if_preempted()

    def _check_replicas(self) -> None:
        if self._replica_check_steps:
            check_replicas(self.module, self.mesh, self.global_steps)
            if self._own_loss is not None:
                check_losses(self._own_loss, self.mesh, self.global_steps)

    def _training_rng(self) -> AbstractContextManager[None]:
        if (micro_batch := self._stepper.micro_batch) is None:
            number = self._stepper.number_of(self.micro_steps % self.gradient_accumulation_steps())
        else:
            number = micro_batch.number
        self._calls += 1
        return self._stepper.own_rng(self.global_steps, number, self._calls)

    def _find(self, path: Path) -> Checkpoint | None:
        if path.name.startswith("checkpoint-") or any(self.mesh.all_gather(shard_folder(path) is not None)):
            return self._resumer.find_named(path, "Name another, or the folder that holds the checkpoints.")
        self._checkpointer.tidy(path)
        return self._resumer.find_newest(path) if any(self.mesh.all_gather(checkpoints_in(path))) else None

    def _write_model(self, folder: Path, tokenizer: PreTrainedTokenizerBase | None, max_shard_size: str) -> None:
        def write_files(scratch: Path, weights: dict[str, Tensor]) -> None:
            if hasattr(self.module, "save_pretrained"):
                self.module.save_pretrained(scratch, state_dict=weights)
            else:  # copies, since safetensors refuses tied weights
                safetensors.torch.save_file({n: w.clone() for n, w in weights.items()}, scratch / "model.safetensors")
            if tokenizer is not None:
                tokenizer.save_pretrained(scratch)

        limit = check_shard_size(max_shard_size)
        put_later = self._checkpointer.put_later(folder)
        ModelSaver(self.module, self.mesh, self.is_main_process, write_files, limit, put_later=put_later).save(folder)


def _refuse_tag(tag: object) -> None:
    if tag is not None:
        raise RefusalError(
            f"tag is {tag!r}, but checkpoints are named by their step. Leave it out, or use another folder."
        )


def _check_keep(keep: int | None) -> None:
    if keep is not None and keep < 1:
        raise RefusalError(f"keep is {keep}. Give the number of checkpoints to keep, or leave it out to keep all.")
