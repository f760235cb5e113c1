"""The one object in which `AutoTPMixin` keeps its state, and the switch that turns its overrides on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import transformers
from torch.optim.lr_scheduler import LRScheduler

from hf_autotp.checkpoint.integrity import Checkpoint
from hf_autotp.checkpoint.store import Amendment
from hf_autotp.data.loader import LoaderState
from hf_autotp.engine.sharded_model import ShardedModel
from hf_autotp.mesh import Mesh
from hf_autotp.planner.terms import Method
from hf_autotp.run.checkpointer import Batching, Checkpointer
from hf_autotp.run.job import Job
from hf_autotp.run.resumer import Resumer
from hf_autotp.run.steps import MicroBatch, Stepper
from hf_autotp.training.forecast import Forecast
from hf_autotp.training.loss_mean import LossMean
from hf_autotp.weights.gathering import ParameterCounts

Override = TypeVar("Override", bound=Callable[..., Any])


@dataclass
class Unpublished:
    """A checkpoint that is yet to be amended, pushed and rotated. In the background, it may not even be whole."""

    step: int
    epoch: float | None
    is_in_background: bool
    owes_on_save: bool = False
    amendment: Amendment | None = None  # from the end of its step


class RunState:
    """The state in `trainer._autotp`. The mixin may stand before anyone's trainer, so it puts no other name on one."""

    # From the constructor:
    method: Callable[[], Method] = Method  # tells the planner, once the trainer has its model and its arguments
    given_rows: object = None  # the training data, which transformers stores only after the model is sharded
    uses_engine = False
    has_plain_loss = False  # whether a front vouches that its bases return the model's own loss, and read no logits
    has_plain_save = False  # and that their `_save` only hands the weights to `save_pretrained`
    weighs_its_own_loss = False  # whether the loss divides by the accumulation, and by all replicas' targets

    # From `start`, if DeepSpeed is asked for:
    job: Job
    stepper: Stepper
    checkpointer: Checkpointer
    resumer: Resumer
    forecast: Forecast
    sharded: ShardedModel
    counts: ParameterCounts
    filters_eval_losses: bool  # the user's logging_nan_inf_filter

    # From `train`:
    has_trained = False
    given_optimizer: torch.optim.Optimizer | None = None
    given_scheduler: LRScheduler | None = None
    batching: Batching
    loss_mean: LossMean
    modules: list[torch.nn.Module]  # of the engine
    has_own_training_step = False
    steps_before = skipped_before = 0  # by the run that this one resumes
    loader_state: LoaderState
    resumed: Checkpoint | None = None
    owed: transformers.TrainerControl | None = None  # what an unbroken run would do between that and the next step
    saved: dict[int, Path]  # by step: this run's checkpoints, and the one that it resumed from
    unpublished: Unpublished | None = None
    is_ending_step = False  # whether a save would be the training loop's own, and so may go on in the background
    being_pushed: tuple[Path, ...] = ()

    # Within a step or an evaluation:
    micro_batches: Sequence[MicroBatch] = ()
    upcoming: Iterator[MicroBatch] = iter(())  # those of them that have not begun
    is_padding = False  # whether the last micro-batch was
    drops_logits = False
    hits: list[torch.Tensor] | None = None  # for a front that logs an accuracy; see `chunked_loss`

    def start(self, job: Job) -> None:
        if not self.uses_engine:  # a hyperparameter search comes here again, inside `train`
            self.stepper, self.forecast = Stepper(job.mesh), Forecast()
            self.checkpointer, self.resumer = Checkpointer(job.mesh), Resumer(job.mesh)
        self.uses_engine, self.job = True, job

    @property
    def mesh(self) -> Mesh:
        return self.job.mesh

    def write_files(self, checkpoint: Path) -> None:
        """Adds files to a checkpoint, for a front that keeps more than transformers does."""

    def read_files(self, checkpoint: Path) -> None:
        """Reads them back. All ranks call it."""


class MeshTrainer(transformers.Trainer):
    """The base of the mixin's parts, each of which overrides one side of `Trainer`."""

    @cached_property
    def _autotp(self) -> RunState:
        return RunState()


def is_running_padding(trainer: MeshTrainer) -> bool:
    """Tells whether the batch that is being trained on or evaluated is a padding batch."""
    if trainer.model.training:
        return trainer._autotp.is_padding
    return getattr(trainer.accelerator.gradient_state.active_dataloader, "rows", None) == 0


class _EngineOverride:
    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __set_name__(self, owner: type[MeshTrainer], name: str) -> None:
        @wraps(self.method)
        def dispatch(trainer: MeshTrainer, *args: Any, **kwargs: Any) -> Any:
            if trainer._autotp.uses_engine:
                return self.method(trainer, *args, **kwargs)
            return getattr(super(owner, trainer), name)(*args, **kwargs)

        setattr(owner, name, dispatch)


def with_engine(method: Override) -> Override:
    """Marks an override that applies only when DeepSpeed was asked for. Otherwise the inherited method runs."""
    return cast(Override, _EngineOverride(method))
