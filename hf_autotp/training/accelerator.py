"""The trainer's Accelerator, taught that the ranks of a TP group are one replica and not several."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import DeepSpeedOptimizerWrapper, honor_type, send_to_device
from deepspeed import DeepSpeedEngine
from torch import Tensor, nn
from torch.distributed import device_mesh
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from hf_autotp import _upstream
from hf_autotp.data.loader import GroupLoader
from hf_autotp.engine.groups import fit_groups
from hf_autotp.engine.optimizers import check_optimizer
from hf_autotp.engine.sharded_model import updater_of
from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Mesh
from hf_autotp.overrides import temporarily
from hf_autotp.parallel.collectives import all_gather_uneven
from hf_autotp.run.steps import Stepper
from hf_autotp.weights.deferring import defer_under
from hf_autotp.weights.gathering import full_state_dict, holders_of


class MeshAccelerator(Accelerator):
    mesh: Mesh
    given_scheduler: object = None  # which has to follow its optimizer's groups
    _stepper: Stepper

    @classmethod
    def adopt(cls, accelerator: Accelerator, stepper: Stepper) -> None:
        """Converts the accelerator that a trainer has made, since it offers no way to choose the class."""
        accelerator.__class__ = cls
        accelerator.mesh, accelerator._stepper = stepper.mesh, stepper
        accelerator._own_states = [dict(state) for state in _upstream.accelerate_states()]

    def activate(self) -> None:
        """Restores accelerate's process-wide state, which making other arguments or another trainer overwrites."""
        for state, own in zip(_upstream.accelerate_states(), self._own_states, strict=True):
            state.clear()
            state.update(own)

    def use_config(self, plugin: DeepSpeedPlugin) -> None:
        self._own_states[1]["deepspeed_plugins"] = plugin
        self.activate()
        plugin.select(_from_accelerator_state=True)
        if plugin.zero_stage == 3:
            defer_under(plugin.dschf)  # the copy of the config that accelerate has just put in force
        self.gradient_accumulation_steps = plugin.gradient_accumulation_steps  # or accelerate warns, and then sets it

    def prepare(self, *objects: Any, **options: Any) -> Any:
        if len(objects) == 1 and isinstance(objects[0], DataLoader | GroupLoader):
            return self.prepare_data_loader(objects[0])
        for optimizer in objects:
            if isinstance(optimizer, torch.optim.Optimizer):
                check_optimizer(optimizer)
                fit_groups(optimizer, self.given_scheduler)
        # At every call accelerate would make a process group that is never freed, for loaders that we dispatch.
        with temporarily(device_mesh, init_device_mesh=lambda *args, **kwargs: None):
            prepared = super().prepare(*objects, **options)
        for each in prepared if isinstance(prepared, tuple) else ():
            if isinstance(each, DeepSpeedOptimizerWrapper):
                SteppingOptimizer.adopt(each, self.deepspeed_engine_wrapped.engine, self._stepper)
        return prepared

    def prepare_data_loader(self, data_loader: DataLoader[Any] | GroupLoader, *args: Any, **kwargs: Any) -> GroupLoader:
        if isinstance(data_loader, GroupLoader):
            return data_loader
        return GroupLoader(data_loader, self.mesh, self.dataloader_config)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Accumulates a micro-batch's weighted gradient. The optimizer's `step` then takes the engine's."""
        engine, micro_batch = self.deepspeed_engine_wrapped.engine, self._stepper.micro_batch
        engine.set_gradient_accumulation_boundary(self.sync_gradients)
        with updater_of(engine).backward_pass(loss, self.sync_gradients):
            # The engine would otherwise divide by the accumulation steps, which the weight has done.
            options = kwargs | {"scale_wrt_gas": False}
            engine.backward(loss if micro_batch is None else loss * micro_batch.weight, **options)
        if micro_batch is None:  # a call from outside the training loop, which no `step` need follow
            take_step(engine)

    def clip_grad_norm_(self, *args: Any, **kwargs: Any) -> float | None:
        warnings.warn(
            "accelerator.clip_grad_norm_ clips nothing under ZeRO, and gives the last step's norm. Set max_grad_norm.",
            stacklevel=2,
        )
        return super().clip_grad_norm_(*args, **kwargs)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False, trim: bool = True) -> Any:
        """Gathers each replica's rows once, in the data's order, without padding batches. Short rows get -100.

        The Trainer repeats a batch's loss for a full batch of rows, so with `trim` a short last batch is cut back.
        """
        self.mesh.barrier("gather metrics")
        loader = self.gradient_state.active_dataloader
        is_last = isinstance(loader, GroupLoader) and loader.end_of_dataloader
        rows = loader.rows if is_last and (loader.rows == 0 or (trim and not loader.is_full)) else None
        if use_gather_object and isinstance(input_data, list):
            return self._gather_objects(input_data[:rows])
        return self._gather(input_data, rows)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Tensor]:
        holders_of(model, self.mesh).barrier("gather the weights")
        return full_state_dict(self.unwrap_model(model), self.mesh, keep=True)

    def wait_for_everyone(self) -> None:
        self.mesh.barrier("wait for everyone")

    def _gather(self, data: Any, rows: int | None) -> Any:
        if isinstance(data, Tensor):
            return self._gather_rows(torch.atleast_1d(data)[:rows])
        if isinstance(data, Mapping):
            return {key: self._gather(value, rows) for key, value in data.items()}
        if isinstance(data, tuple | list) and any(isinstance(leaf, Tensor) for leaf in tree_leaves(data)):
            return honor_type(data, (self._gather(each, rows) for each in data))
        return None if data is None else self._gather_objects(data[:rows])

    def _gather_objects(self, mine: Iterable[Any]) -> list[Any]:
        return [item for items in self.mesh.dp.all_gather(send_to_device(mine, "cpu")) for item in items]

    def _gather_rows(self, mine: Tensor) -> Tensor:
        if self.mesh.dp.size == 1:
            return mine
        shapes = self.mesh.dp.all_gather(mine.shape)
        missing = [max(sizes) - own for own, *sizes in zip(mine.shape, *shapes, strict=True)][1:]
        if any(missing):
            mine = pad(mine, [side for count in reversed(missing) for side in (0, count)], value=-100)
        return torch.cat(all_gather_uneven(mine, 0, [shape[0] for shape in shapes], self.mesh.dp))


class SteppingOptimizer(DeepSpeedOptimizerWrapper):
    """The trainer's optimizer. accelerate's has the engine step in backward, before a callback or a second pass."""

    _engine: DeepSpeedEngine
    _stepper: Stepper

    @classmethod
    def adopt(cls, optimizer: DeepSpeedOptimizerWrapper, engine: DeepSpeedEngine, stepper: Stepper) -> None:
        optimizer.__class__, optimizer._engine, optimizer._stepper = cls, engine, stepper

    def step(self) -> None:
        if self._stepper.micro_batch is not None:
            raise RefusalError(
                "training_step calls optimizer.step(), but under ZeRO a step comes only after its last micro-batch, "
                "and the Trainer takes it. Leave the call out; on_pre_optimizer_step can change the gradients."
            )
        take_step(self._engine)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if (updater := updater_of(self._engine)).clips_first:  # from on_pre_optimizer_step, to skip the step
            updater.drop_gradients()


def take_step(engine: DeepSpeedEngine) -> None:
    """Has the engine step, if a step's last micro-batch has run since it last did."""
    if (updater := updater_of(engine)).is_due:
        engine.set_gradient_accumulation_boundary(True)
        with updater.stepping():
            engine.step()
