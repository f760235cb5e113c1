"""The drop-in trainers, which order a run: job, plan, shards, engine, steps. Callbacks fire too late for these."""

from contextlib import suppress
from functools import partial, wraps
from inspect import signature
from pathlib import Path
from typing import Any

import torch
import transformers
from deepspeed import DeepSpeedEngine
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Sampler
from transformers import DefaultFlowCallback, TrainerCallback, TrainingArguments
from transformers.trainer_utils import TrainOutput, has_length

from hf_autotp import _upstream
from hf_autotp.callbacks import Preempted, PreemptionCallback, ReplicaCheckCallback, ThroughputCallback
from hf_autotp.checkpoint.store import unwritable
from hf_autotp.data.loader import GroupLoader
from hf_autotp.engine.optimizers import check_given_once
from hf_autotp.engine.sharded_model import updater_of
from hf_autotp.engine.zero3 import building_engine, loaded_dtype
from hf_autotp.errors import RefusalError
from hf_autotp.overrides import temporarily
from hf_autotp.parallel.collectives import all_reduce
from hf_autotp.run.arguments import accelerate_environment, job_of, put_in_force
from hf_autotp.run.checkpointer import Batching
from hf_autotp.run.job import Job
from hf_autotp.run.load_model import load_model
from hf_autotp.run.replica_check import check_losses
from hf_autotp.run.steps import require_progress
from hf_autotp.run.teachers import serve_teachers
from hf_autotp.training.accelerator import MeshAccelerator
from hf_autotp.training.async_saving import start_async_saving
from hf_autotp.training.auto_layout import choose_layout
from hf_autotp.training.checkpointing import (
    Checkpointing,
    ending_step,
    finish_checkpoint,
    finishing_saves,
    rotate_at_the_end,
    wait_for_pushes,
)
from hf_autotp.training.evaluation import Evaluation
from hf_autotp.training.limits import check_optimizer_sources, check_trainer, require_all_optimized
from hf_autotp.training.loss_mean import LossMean, overrides
from hf_autotp.training.resuming import Resuming, choose_checkpoint, restore_engine
from hf_autotp.training.state import MeshTrainer, with_engine
from hf_autotp.training.steps import Steps, weighted_step
from hf_autotp.weights.gathering import count_parameters

DEFAULT_CALLBACKS = ReplicaCheckCallback, ThroughputCallback, PreemptionCallback


class AutoTPMixin(Steps, Evaluation, Checkpointing, Resuming):
    """Gives tensor parallelism to a `Trainer` subclass: `class MyTrainer(AutoTPMixin, TheirTrainer)`.

    With neither `autotp_size` nor a DeepSpeed config, it changes nothing.
    """

    optimizer: torch.optim.Optimizer | None
    lr_scheduler: LRScheduler | None
    training_step: Any
    _tr_loss: Tensor  # the sum of the losses since the last log

    @wraps(transformers.Trainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        run = self._autotp
        for given in (*args, *kwargs.values()):
            if isinstance(given, TrainingArguments):
                _job_for(self, given)  # a subclass may load a model before transformers' constructor runs
        if super().__init__.__module__.startswith("transformers."):  # another's trainer may read names its own way
            args, kwargs = _with_loaded_model(args, kwargs)
        if any(isinstance(given, TrainingArguments) and job_of(given) for given in (*args, *kwargs.values())):
            args = tuple(map(_upstream.compiled_in_place, args))
            kwargs = {name: _upstream.compiled_in_place(value) for name, value in kwargs.items()}
        with suppress(TypeError):  # which the call itself reports
            run.given_rows = signature(super().__init__).bind_partial(*args, **kwargs).arguments.get("train_dataset")
        super().__init__(*args, **kwargs)
        run.given_rows = None
        if run.uses_engine:
            self.training_step = partial(weighted_step, self, self.training_step)
            run.filters_eval_losses = self.args.logging_nan_inf_filter
            _add_default_callbacks(self.callback_handler.callbacks)

    def create_accelerator_and_postprocess(self) -> None:
        """Makes the accelerator and shards the model, after a subclass could wrap it and before an optimizer exists."""
        run, job = self._autotp, _job_for(self, self.args)
        if job is not None and job.is_undecided:
            choose_layout(job, self.args, self.model, run.given_rows, run.method)
            job = _job_for(self, self.args)
        if job is None:
            super().create_accelerator_and_postprocess()
            return
        _switch_off_conflicts(self.args, job)
        run.start(put_in_force(job, self.args, loaded_dtype(self.model)))
        serve_teachers(run.job)
        _upstream.accelerate_states()[1].clear()  # accelerate would refuse a second trainer's DeepSpeed config
        with accelerate_environment():
            super().create_accelerator_and_postprocess()
        MeshAccelerator.adopt(self.accelerator, run.stepper)
        self.accelerator.use_config(self.args.deepspeed_plugin)
        folder = Path(self.args.output_dir)  # which transformers would fail to make on one rank only
        make_folder = partial(folder.mkdir, parents=True, exist_ok=True)
        run.mesh.run_on_all(make_folder if self.args.should_save else lambda: None, partial(unwritable, folder))
        if self.model is not None:
            _distribute(self, self.model)

    @with_engine
    def call_model_init(self, trial: object = None) -> nn.Module:
        self.accelerator.free_memory()
        self.deepspeed = self._autotp.given_optimizer = self._autotp.given_scheduler = None
        model = _upstream.compiled_in_place(super().call_model_init(trial))
        _renew_job(self, model)
        _distribute(self, model)
        return model

    @with_engine
    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        run = self._autotp
        self.accelerator.activate()
        run.mesh.barrier("start training")
        run.stepper.use_seed(self.args.seed)
        if run.has_trained and self.model_init is None:
            raise RuntimeError(
                "train() has already run on this trainer, and its engine cannot be restarted. Make a new Trainer for "
                "the same model, and pass resume_from_checkpoint to its train() if it should keep the optimizer state."
            )
        try:
            run.resumed = choose_checkpoint(self, resume_from_checkpoint)
            # The filter would log a non-finite loss as the mean so far, which is 0 at the first step after each log.
            with temporarily(self.args, logging_nan_inf_filter=False), run.forecast.explaining(), finishing_saves(self):
                return super().train(None if run.resumed is None else str(run.resumed.folder), *args, **kwargs)
        except Preempted:
            wait_for_pushes(self)
            raise
        finally:
            run.sharded.watch.postponed = None
            run.checkpointer.close()
            for callback in self.callback_handler.callbacks:
                if isinstance(callback, PreemptionCallback):
                    callback.release()  # callbacks do not hear of an error

    @with_engine
    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Sampler[int] | None:
        # group_by_length sorts within a multiple of the step's rows, and the order must not depend on the layout.
        accumulation = self.args.gradient_accumulation_steps * self._autotp.mesh.dp.size
        with temporarily(self.args, gradient_accumulation_steps=accumulation):
            return super()._get_train_sampler(*args, **kwargs)

    @with_engine
    def set_initial_training_values(self, args: TrainingArguments, dataloader: DataLoader[Any]) -> tuple[Any, ...]:
        # A subclass's get_train_dataloader may not have passed its loader through the accelerator.
        loader = self.accelerator.prepare_data_loader(dataloader)
        values = super().set_initial_training_values(args, loader)
        steps_per_epoch = values[1] if has_length(loader) else None
        global_batch = self.get_total_train_batch_size(args)
        self._autotp.batching = Batching(global_batch, args.gradient_accumulation_steps, steps_per_epoch)
        return values

    @with_engine
    def _prepare_for_training(
        self, max_steps: int, train_dataloader: DataLoader[Any], resume_from_checkpoint: str | None
    ) -> tuple[DeepSpeedEngine, GroupLoader]:
        run = self._autotp
        _renew_job(self, self.model)  # the script or a search may have changed the arguments since
        run.forecast.check(self.train_dataset)
        run.given_optimizer = self.optimizer
        run.given_scheduler = None if self._created_lr_scheduler else self.lr_scheduler
        check_given_once(run.job.config, "The trainer", optimizer=run.given_optimizer, scheduler=run.given_scheduler)
        check_optimizer_sources(self, run.job.config)
        sharded = run.sharded = run.job.prepare_for_engine(self.model)
        loader = self.accelerator.prepare_data_loader(train_dataloader)
        self.accelerator.given_scheduler = run.given_scheduler
        with building_engine(run.mesh), sharded.watch.paused():
            engine, loader = super()._prepare_for_training(max_steps, loader, resume_from_checkpoint=None)
        sharded.adopt_engine(engine)
        engine.zero_grad = sharded.watch.paused()(engine.zero_grad)  # which the Trainer calls at each step
        run.has_trained, run.loss_mean = True, LossMean(self, run.mesh, run.has_plain_loss)
        run.modules, run.has_own_training_step = list(engine.modules()), overrides(self, {"training_step"})
        require_all_optimized(updater_of(engine), engine.gradient_clipping())
        run.job.log_summary(sharded)
        if run.resumed is not None:
            restore_engine(self, run.resumed)
        start_async_saving(self)
        run.steps_before, run.skipped_before = engine.global_steps, engine.skipped_steps
        sharded.watch.postponed = []
        return engine, loader

    @with_engine
    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        # Under DeepSpeed, transformers drops an optimizer and a scheduler that were passed to the trainer.
        self.optimizer = self.optimizer or self._autotp.given_optimizer
        return super().create_optimizer(*args, **kwargs)

    @with_engine
    def create_scheduler(self, *args: Any, **kwargs: Any) -> LRScheduler:
        self.lr_scheduler = self.lr_scheduler or self._autotp.given_scheduler
        return super().create_scheduler(*args, **kwargs)

    @with_engine
    def _maybe_log_save_evaluate(self, tr_loss: Tensor, grad_norm: object, *args: Any, **kwargs: Any) -> None:
        self._autotp.mesh.barrier("end a training step")
        _raise_postponed(self)
        logs = self.control.should_log
        if logs and any(isinstance(each, ReplicaCheckCallback) for each in self.callback_handler.callbacks):
            check_losses(tr_loss, self._autotp.mesh, self.state.global_step)
        if logs and grad_norm is None and (norm := self.model_wrapped.get_global_grad_norm()) is not None:
            grad_norm = float(norm)
        with ending_step(self):
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)
        if logs:
            tr_loss.zero_()  # transformers subtracts it from itself, which keeps a NaN for ever

    @with_engine
    def _finalize_training(self, *args: Any, **kwargs: Any) -> TrainOutput:
        mesh = self._autotp.mesh
        mesh.barrier("add up the last steps' loss")  # transformers would take this replica's for the job's
        finish_checkpoint(self)
        steps = self.state.global_step - self._autotp.steps_before
        require_progress(self.model_wrapped, steps, self.model_wrapped.skipped_steps - self._autotp.skipped_before)
        self._tr_loss = all_reduce(self._tr_loss, mesh.dp) / mesh.dp.size
        wait_for_pushes(self)
        output = super()._finalize_training(*args, **kwargs)
        mesh.barrier_without_timeout("end training")
        _raise_postponed(self)
        rotate_at_the_end(self)
        return output


class Trainer(AutoTPMixin):
    """A `transformers.Trainer` that shards the model over `args.autotp_size` ranks. All ranks must call its methods."""


class Seq2SeqTrainer(AutoTPMixin, transformers.Seq2SeqTrainer):
    """A `transformers.Seq2SeqTrainer` with the same tensor parallelism, also while it generates."""


def _job_for(trainer: MeshTrainer, args: TrainingArguments) -> Job | None:
    if (job := job_of(args)) is not None and job.mesh.tp.size > 1:
        check_trainer(type(trainer))
    return job


def _switch_off_conflicts(args: TrainingArguments, job: Job) -> None:
    """Switches off what transformers or Liger would do in the core's place."""
    args.average_tokens_across_devices = False  # the stepper weighs each micro-batch
    args.enable_jit_checkpoint = False  # it would save on the signalled rank alone; see PreemptionCallback
    args.refuses_stock_trainers = False
    if args.use_liger_kernel and job.mesh.tp.size > 1:  # its losses read the head's weight as if it were full
        losses_off = {"cross_entropy": False, "fused_linear_cross_entropy": False}
        args.liger_kernel_config = (args.liger_kernel_config or {}) | losses_off


def _renew_job(trainer: MeshTrainer, model: nn.Module) -> None:
    """Completes the job anew, from the model and from the arguments as they are now."""
    run = trainer._autotp
    run.job = put_in_force(job_of(trainer.args) or run.job, trainer.args, loaded_dtype(model))
    trainer.accelerator.use_config(trainer.args.deepspeed_plugin)
    run.forecast.follow(run.job)


def _distribute(trainer: MeshTrainer, model: nn.Module) -> None:
    if isinstance(model, str):
        raise TypeError(f"model is the name {model!r}. Load it first, with hf_autotp.load_model(name, args).")
    run = trainer._autotp
    plan = run.job.plan(model)
    run.forecast.study(run.job, trainer.args, model, plan, run.given_rows, run.method)
    with run.forecast.explaining():
        run.sharded = run.job.distribute(model, plan)
    run.counts = count_parameters(model, run.mesh.tp.size)


def _raise_postponed(trainer: MeshTrainer) -> None:
    """Raises on all ranks if a callback has misused a shard on any."""
    run = trainer._autotp
    if reason := run.mesh.first_reason(next(iter(run.sharded.watch.postponed or ()), None)):
        raise RefusalError(reason)


def _add_default_callbacks(callbacks: list[TrainerCallback]) -> None:
    callbacks += [kind() for kind in DEFAULT_CALLBACKS if not any(isinstance(given, kind) for given in callbacks)]
    # After the flow callback, which marks the log steps, and before those that print or report the logs.
    callbacks.sort(key=lambda c: (not isinstance(c, DefaultFlowCallback), not isinstance(c, DEFAULT_CALLBACKS)))


def _with_loaded_model(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the trainer's arguments, with a model in place of a model's name."""
    given = dict(zip(("model", "args"), args, strict=False)) | kwargs
    if not isinstance(given.get("model"), str | Path):
        return args, kwargs
    if given.get("args") is not None:
        transformers.set_seed(given["args"].seed)  # for the weights that the files lack
    model = load_model(given["model"], given.get("args"))
    return ((model, *args[1:]), kwargs) if args else (args, kwargs | {"model": model})
