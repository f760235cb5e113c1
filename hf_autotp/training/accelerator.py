"""The trainer's Accelerator, taught that the ranks of a TP group are one replica and not several."""

from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import is_torch_tensor, recursively_apply
from torch import Tensor, nn
from torch.distributed import device_mesh
from torch.nn.functional import pad
from torch.utils.data import DataLoader

from hf_autotp import _upstream
from hf_autotp.data.loader import GroupLoader
from hf_autotp.engine.optimizers import check_optimizer
from hf_autotp.mesh import Mesh
from hf_autotp.overrides import temporarily
from hf_autotp.parallel.collectives import all_gather_uneven
from hf_autotp.run.steps import Stepper
from hf_autotp.weights.deferring import defer_under
from hf_autotp.weights.gathering import full_state_dict, holders_of


class MeshAccelerator(Accelerator):
    mesh: Mesh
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
        # At every call accelerate would make a process group that is never freed, for loaders that we dispatch.
        with temporarily(device_mesh, init_device_mesh=lambda *args, **kwargs: None):
            return super().prepare(*objects, **options)

    def prepare_data_loader(self, data_loader: DataLoader[Any] | GroupLoader, *args: Any, **kwargs: Any) -> GroupLoader:
        if isinstance(data_loader, GroupLoader):
            return data_loader
        return GroupLoader(data_loader, self.mesh, self.dataloader_config)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Accumulates a micro-batch's weighted gradient, and steps after the last."""
        engine, micro_batch = self.deepspeed_engine_wrapped.engine, self._stepper.micro_batch
        with self._stepper.backward_pass(engine, self.sync_gradients):
            # The engine would otherwise divide by the accumulation steps, which the weight has done.
            options = kwargs | {"scale_wrt_gas": False}
            engine.backward(loss if micro_batch is None else loss * micro_batch.weight, **options)
        if self.sync_gradients:
            engine.step()

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False, trim: bool = True) -> Any:
        """Gathers each replica's rows once, in the data's order, without padding batches. Short rows get -100.

        The Trainer repeats a batch's loss for a full batch of rows, so with `trim` a short last batch is cut back.
        """
        self.mesh.barrier("gather metrics")
        loader = self.gradient_state.active_dataloader
        is_last = isinstance(loader, GroupLoader) and loader.end_of_dataloader
        rows = loader.rows if is_last and (loader.rows == 0 or (trim and not loader.is_full)) else None
        if use_gather_object or not _holds_only_tensors(input_data):
            return [item for items in self.mesh.dp.all_gather(input_data[:rows]) for item in items]
        return recursively_apply(lambda tensor: self._gather_rows(torch.atleast_1d(tensor)[:rows]), input_data)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Tensor]:
        holders_of(model, self.mesh).barrier("gather the weights")
        return full_state_dict(self.unwrap_model(model), self.mesh, keep=True)

    def wait_for_everyone(self) -> None:
        self.mesh.barrier("wait for everyone")

    def _gather_rows(self, mine: Tensor) -> Tensor:
        if self.mesh.dp.size == 1:
            return mine
        shapes = self.mesh.dp.all_gather(mine.shape)
        if mine.ndim > 1:
            missing = max(shape[1] for shape in shapes) - mine.size(1)
            mine = pad(mine.movedim(1, -1), (0, missing), value=-100).movedim(-1, 1)
        return torch.cat(all_gather_uneven(mine, 0, [shape[0] for shape in shapes], self.mesh.dp))


def _holds_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, test_type=is_torch_tensor, error_on_other_type=True)
    except TypeError:
        return False
    return True
