"""The record of all that has been done to a model: its plan, its shards, its hooks and the engine that it is under."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple
from weakref import WeakSet, ref

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_autotp import _upstream
from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import is_zero3
from hf_autotp.engine.lockstep import keep_in_lockstep
from hf_autotp.engine.updater import Updater
from hf_autotp.engine.watch import Watch
from hf_autotp.mesh import Mesh
from hf_autotp.overrides import LeftOutOfCopies
from hf_autotp.parallel.chunked_loss import chunked_loss
from hf_autotp.parallel.gradients import GradientSums
from hf_autotp.parallel.hooks import Hooks
from hf_autotp.parallel.layer import Sharding, shardings_of
from hf_autotp.sharding.peft import without_adapters
from hf_autotp.sharding.plan import Plan

_ATTRIBUTE, _UPDATER = "_autotp", "_autotp_updater"  # of a model, and of its engine


class Placement(NamedTuple):
    """The settings that decide how a rank holds its weights."""

    dtype: torch.dtype
    zero3_settings: str | None

    @classmethod
    def of(cls, dtype: torch.dtype, config: Config) -> "Placement":
        if not is_zero3(config):
            return cls(dtype, None)
        zero = sorted(config["zero_optimization"].items())
        return cls(dtype, repr([value for key, value in zero if key == "offload_param" or key.startswith("zero_")]))


@dataclass(eq=False, repr=False)
class ShardedModel(LeftOutOfCopies):
    """The record of a distributed model. `distribute` makes it, and it stays with the model from trainer to trainer."""

    module: nn.Module
    mesh: Mesh
    plan: Plan | None = None
    hooks: Hooks = field(default_factory=Hooks)  # that the plan has added
    gradient_sums: GradientSums = field(default_factory=dict)
    placement: Placement | None = None
    placement_hooks: Hooks = field(default_factory=Hooks)  # that last as long as the placement
    replay_hooks: Hooks = field(default_factory=Hooks)  # that last until another engine trains it
    watch: Watch = field(default_factory=Watch)
    _engine: ref[DeepSpeedEngine] | None = None  # weak, so that a model does not keep an old optimizer's state alive
    _engine_hooks: Hooks = field(default_factory=Hooks)

    @property
    def shardings(self) -> dict[Tensor, Sharding]:
        return shardings_of(self.module)

    @property
    def engine(self) -> DeepSpeedEngine | None:
        return None if self._engine is None else self._engine()

    def attach(self, module: nn.Module) -> None:
        """Makes this the record of `module`, and of the transformers models in it, which a script may unwrap."""
        self.module = module
        _records.add(self)
        for each in module.modules():
            if each is module or isinstance(each, PreTrainedModel):
                vars(each)[_ATTRIBUTE] = self

    @property
    def updater(self) -> Updater | None:
        """Returns the updater of the model's engine, if that trains it."""
        return None if (engine := self.engine) is None else vars(engine).get(_UPDATER)

    def adopt_engine(self, engine: DeepSpeedEngine, trains: bool = True) -> None:
        self._engine = ref(engine)
        if (check := getattr(engine, "first_dataloader_check", None)) is not None:
            check.remove()  # we hand a TP group its batches, and this fails on any that holds more than tensors
        if engine.zero_optimization_stage() == 3:  # where a call that only some ranks make would wait for ever
            keep_in_lockstep(engine.module, self.mesh.dp, self._engine_hooks)
            self._engine_hooks.before(engine.module, partial(_wait_for_all_ranks, self.mesh), prepend=True)
        if not self.mesh.dp.is_simulated and self.mesh.dp.size > 1:  # without TP, DeepSpeed makes a group of its own
            _upstream.set_timeout(engine.seq_data_parallel_group, self.mesh.timeout)
        if trains:
            with self.watch.paused():
                vars(engine)[_UPDATER] = Updater(engine, self.mesh, self.gradient_sums, self.watch)

    def release_engine(self) -> None:
        """Takes the model from under its engine, which has hooked into it and so has to go before it gets another."""
        engine, self._engine = self.engine, None
        self._engine_hooks.remove_all()
        self.watch.is_training = False
        if engine is not None:
            with self.watch.paused():
                _upstream.destroy_engine(engine)


_records = WeakSet[ShardedModel]()


def record_of(module: nn.Module) -> ShardedModel | None:
    return vars(module).get(_ATTRIBUTE)


def record_around(module: nn.Module) -> ShardedModel | None:
    """Returns the record of the model that `module` is, is a part of, or wraps."""
    weights = set(module.parameters())
    holding = (record for record in _records if not weights.isdisjoint(record.module.parameters()))
    return next(chain(records_in(module), holding), None)


def updater_of(engine: DeepSpeedEngine) -> Updater:
    return vars(engine)[_UPDATER]


def records_in(model: nn.Module) -> list[ShardedModel]:
    """Returns the records of `model` and of the models inside it, which PEFT may have wrapped since they were made."""
    return list(dict.fromkeys(filter(None, map(record_of, model.modules()))))


def loss_only(model: nn.Module, hits: list[Tensor] | None = None) -> AbstractContextManager[object]:
    """Lets a call with labels compute its loss without full logits, if the model has that capability."""
    record = record_of(without_adapters(model))
    return nullcontext() if record is None or record.plan is None else chunked_loss(model, record.plan, hits)


def _wait_for_all_ranks(mesh: Mesh, model: nn.Module, args: tuple[object, ...]) -> None:
    mesh.barrier("run the model")
