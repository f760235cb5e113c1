"""Orders a run: config, ranks, split, engine. Callbacks fire too late for any of these."""

from contextlib import suppress
from functools import partial, wraps
from inspect import signature
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import DefaultFlowCallback

from hf_autotp import _upstream
from hf_autotp.callbacks import Preempted, PreemptionCallback, ReplicaCheckCallback, ThroughputCallback
from hf_autotp.checkpoint.store import unwritable
from hf_autotp.engine.distribute import distribute, prepare_for_engine
from hf_autotp.engine.lifetime import building_engine, note_engine
from hf_autotp.engine.optimizers import check_given_once
from hf_autotp.engine.zero3 import loaded_dtype
from hf_autotp.mesh import Mesh
from hf_autotp.overrides import temporarily
from hf_autotp.training.accelerator import MeshAccelerator
from hf_autotp.training.auto_layout import Forecast, choose_layout
from hf_autotp.training.base import with_engine
from hf_autotp.training.engine_setup import accelerate_environment, install_config, is_undecided, start_engine_job
from hf_autotp.training.evaluation import Evaluation
from hf_autotp.training.limits import check_trainer
from hf_autotp.training.loading import load_model
from hf_autotp.training.reporting import TrueCounts
from hf_autotp.training.resuming import Resuming
from hf_autotp.weights.gathering import count_parameters

DEFAULT_CALLBACKS = ReplicaCheckCallback, ThroughputCallback, PreemptionCallback


class AutoTPMixin(TrueCounts, Evaluation, Resuming):
    """Tensor parallelism for a `Trainer` subclass: `class MyTrainer(AutoTPMixin, TheirTrainer)`.

    With neither `autotp_size` nor a DeepSpeed config, it changes nothing.
    """

    model: Any
    model_wrapped: Any
    optimizer: Any
    lr_scheduler: Any
    training_step: Any
    _has_trained = False
    _given_optimizer = _given_scheduler = _given_rows = None
    _is_plannable = True

    @wraps(transformers.Trainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for given in (*args, *kwargs.values()):
            if isinstance(given, transformers.TrainingArguments):
                self._start_job(given)  # a subclass may load a model before transformers' constructor runs
        if super().__init__.__module__.startswith("transformers."):  # another's trainer may read names its own way
            args, kwargs = _with_loaded_model(args, kwargs)
        with suppress(TypeError):  # which the call itself reports
            self._given_rows = signature(super().__init__).bind_partial(*args, **kwargs).arguments.get("train_dataset")
        super().__init__(*args, **kwargs)
        self._given_rows = None
        if self._uses_engine:
            self.training_step = partial(self._weighted_step, self.training_step)
            self._filters_eval_losses = self.args.logging_nan_inf_filter
            self._add_default_callbacks()

    def _start_job(self, args: Any) -> Mesh | None:
        if (mesh := start_engine_job(args)) is not None and mesh.tp.size > 1:
            check_trainer(type(self))
        return mesh

    def create_accelerator_and_postprocess(self) -> None:
        """The model is split here: after a subclass has had its chance to wrap it, and before any optimizer."""
        if is_undecided(self.args):
            self._choose_layout()
        if (mesh := self._start_job(self.args)) is None:
            super().create_accelerator_and_postprocess()
            return
        self._uses_engine, self._mesh, self._forecast = True, mesh, Forecast(self.args, mesh)
        self.args.average_tokens_across_devices = False  # the steps weigh each micro-batch themselves
        self.args.refuses_stock_trainers = False
        if self.args.use_liger_kernel and mesh.tp.size > 1:
            # Liger's losses read the head's weight as if it were whole.
            losses_off = {"cross_entropy": False, "fused_linear_cross_entropy": False}
            self.args.liger_kernel_config = (self.args.liger_kernel_config or {}) | losses_off
        install_config(self.args, mesh)
        _upstream.accelerate_states()[1].clear()  # accelerate would refuse a second trainer's DeepSpeed config
        with accelerate_environment():
            super().create_accelerator_and_postprocess()
        MeshAccelerator.adopt(self.accelerator, mesh)
        self.accelerator.use_config(self.args.deepspeed_plugin)
        self.args.enable_jit_checkpoint = False  # it would save on the signalled rank alone; see PreemptionCallback
        folder = Path(self.args.output_dir)  # which transformers would fail to make on one rank only
        make_folder = partial(folder.mkdir, parents=True, exist_ok=True)
        mesh.run_on_all(make_folder if self.args.should_save else lambda: None, partial(unwritable, folder))
        if self.model is not None:
            self._distribute(self.model)

    def _choose_layout(self) -> None:
        if not self._is_plannable:
            raise ValueError(f'autotp_size="auto" cannot plan for {type(self).__name__}\'s models. Give a number.')
        choose_layout(self.model, self.args, self._given_rows)

    @with_engine
    def call_model_init(self, trial: Any = None) -> nn.Module:
        self.accelerator.free_memory()
        self.deepspeed = self._given_optimizer = self._given_scheduler = None
        model = super().call_model_init(trial)
        self._distribute(model)
        return model

    def _distribute(self, model: nn.Module) -> None:
        if isinstance(model, str):
            raise TypeError(f"model is the name {model!r}. Load it first, with hf_autotp.load_model(name, args).")
        self._configure_for(model)
        if self._is_plannable:
            self._forecast.study(model, self._given_rows)
        with self._forecast.explaining():
            self._place_shards(model)
        self._census = count_parameters(model, self._mesh.tp.size)

    def _place_shards(self, model: nn.Module) -> None:
        """Give each rank its part of `model`, by the config in force."""
        config, checks = self.args.hf_deepspeed_config, getattr(self.args, "autotp_check", True)
        distribute(model, self._mesh, config.dtype(), config.config, checks)

    def _configure_for(self, model: nn.Module) -> torch.dtype:
        """Put the config in force, filled in from the arguments as they are now, and give the dtype to train in."""
        install_config(self.args, self._mesh, loaded_dtype(model))
        self.accelerator.use_config(self.args.deepspeed_plugin)
        return self.args.hf_deepspeed_config.dtype()

    @with_engine
    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        self.accelerator.activate()
        self._mesh.barrier("start training")
        self._seed = self._mesh.broadcast(lambda: self.args.seed)
        if self._has_trained and self.model_init is None:
            raise RuntimeError(
                "train() has already run on this trainer, and its engine cannot be restarted. Make a new Trainer for "
                "the same model, and pass resume_from_checkpoint to its train() if it should keep the optimizer state."
            )
        checkpoint = self._choose_checkpoint(resume_from_checkpoint)
        try:
            # The filter would log a non-finite loss as the mean so far, which is 0 at the first step after each log.
            with temporarily(self.args, logging_nan_inf_filter=False), self._forecast.explaining():
                return super().train(checkpoint, *args, **kwargs)
        except Preempted:
            self._wait_for_pushes()
            raise
        finally:
            for callback in self.callback_handler.callbacks:
                if isinstance(callback, PreemptionCallback):
                    callback.release()  # callbacks do not hear of an error

    @with_engine
    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        # group_by_length sorts within a multiple of the step's rows, and the order must not depend on the layout.
        accumulation = self.args.gradient_accumulation_steps * self._mesh.dp.size
        with temporarily(self.args, gradient_accumulation_steps=accumulation):
            return super()._get_train_sampler(*args, **kwargs)

    @with_engine
    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        # A subclass's get_train_dataloader may not have passed its loader through the accelerator.
        return super().set_initial_training_values(args, self.accelerator.prepare_data_loader(dataloader))

    @with_engine
    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader.without_first(num_batches)

    @with_engine
    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        dtype = self._configure_for(self.model)  # the script or a search may have changed the arguments since
        self._given_optimizer = self.optimizer
        self._given_scheduler = None if self._created_lr_scheduler else self.lr_scheduler
        given = {"optimizer": self._given_optimizer, "scheduler": self._given_scheduler}
        check_given_once(self.args.deepspeed, "The trainer", **given)
        prepare_for_engine(self.model, self._mesh, dtype, self.args.hf_deepspeed_config.config)
        loader = self.accelerator.prepare_data_loader(train_dataloader)
        with building_engine(self._mesh):
            engine, loader = super()._prepare_for_training(max_steps, loader, resume_from_checkpoint=None)
        note_engine(engine, self._mesh)
        self._has_trained = True
        if self.is_world_process_zero():
            print(self._summary(dtype), flush=True)
        self._restore_engine()
        return engine, loader

    @with_engine
    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        # Under DeepSpeed, transformers drops an optimizer and a scheduler that were passed to the trainer.
        self.optimizer = self.optimizer or self._given_optimizer
        return super().create_optimizer(*args, **kwargs)

    @with_engine
    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        self.lr_scheduler = self.lr_scheduler or self._given_scheduler
        return super().create_scheduler(*args, **kwargs)

    def _add_default_callbacks(self) -> None:
        callbacks = self.callback_handler.callbacks
        missing = [kind() for kind in DEFAULT_CALLBACKS if not any(isinstance(given, kind) for given in callbacks)]
        callbacks += missing
        # After the flow callback, which marks the log steps, and before those that print or report the logs.
        callbacks.sort(key=lambda c: (not isinstance(c, DefaultFlowCallback), not isinstance(c, DEFAULT_CALLBACKS)))


def _with_loaded_model(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The trainer's arguments, with a model in place of a model's name."""
    given = dict(zip(("model", "args"), args, strict=False)) | kwargs
    if not isinstance(given.get("model"), str | Path):
        return args, kwargs
    if given.get("args") is not None:
        transformers.set_seed(given["args"].seed)  # for the weights that the files lack
    model = load_model(given["model"], given.get("args"))
    return ((model, *args[1:]), kwargs) if args else (args, kwargs | {"model": model})
