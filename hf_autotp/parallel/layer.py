"""Makes a module a DeepSpeed AutoTP layer that follows `Layout`s, and not the split that DeepSpeed would guess."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from deepspeed.module_inject.layers import TensorParallel_Layer
from deepspeed.module_inject.tp_shard import AutoTPMeta
from torch import Tensor, nn

from hf_autotp import _upstream
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_reduce, gather_whole
from hf_autotp.parallel.gradients import on_gradient
from hf_autotp.plan.layout import Layout


@dataclass(frozen=True)
class Split:
    """How one parameter is divided."""

    layout: Layout
    group: Group

    def whole_shape(self, shard: Tensor) -> tuple[int, ...]:
        return self.layout.shape_with(_upstream.shape_of(shard), self.layout.total)

    def gather(self, shard: Tensor) -> Tensor:
        return gather_whole(shard, self.layout, self.group)

    def sum_over_copies(self, gradient: Tensor) -> Tensor:
        whole = gradient.new_zeros(self.whole_shape(gradient))
        self.layout.cut(whole, self.group.rank).copy_(gradient)
        return self.layout.cut(all_reduce(whole, self.group), self.group.rank).clone()


class PlannedLayer(TensorParallel_Layer):
    """A module is converted in place, so it keeps its hooks and attributes, and is still of its own class."""

    unsplit_class: Any

    def __init__(self, layouts: Mapping[str, Layout], group: Group) -> None:
        super().__init__(group.devices, tp_meta=AutoTPMeta(training=True))
        self.support_training, self.group = True, group
        self.splits = {name: Split(layout, group) for name, layout in layouts.items()}

    @classmethod
    def convert(cls, module: Any, layouts: Mapping[str, Layout], group: Group) -> Self:
        """`layouts` has the names of the parameters to cut. They have only their shapes until `Placer.fill`."""
        vars(module).update(vars(cls(layouts, group)) | vars(module))
        kinds: Any = cls, type(module)
        module.__class__ = _joined_class(*kinds)
        for parameter, split in module.split_parameters().items():
            if not hasattr(parameter, "tensor_model_parallel"):  # a tied weight is cut once
                module._cut(parameter, split)
        return module

    def split_parameters(self) -> dict[Tensor, Split]:
        return {getattr(self, name): split for name, split in self.splits.items()}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={tuple(_upstream.shape_of(getattr(self, name)))}" for name in self.splits)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.unsplit_class.forward(self, *args, **kwargs)

    @torch.no_grad()
    def _cut(self, parameter: Any, split: Split) -> None:
        layout, rank = split.layout, self.group.rank
        parameter.data = parameter.data.narrow(layout.dim, 0, layout.sizes[rank])
        self.config_tp_params(parameter)
        if layout.has_copies:
            on_gradient(parameter, split.sum_over_copies)
            # ZeRO adds a marked parameter to the gradient norm on every rank, so only one copy has the mark.
            parameter.tensor_model_parallel = layout.first_holder(rank) == rank

    def gather_params(self, parameters: Sequence[nn.Parameter | None]) -> None:
        # DeepSpeed gathers and cuts again by rebinding `.data`, which would detach a weight from ZeRO's flat buffer.
        raise RuntimeError("Split weights cannot be gathered in place. Call trainer.save_model() on all ranks.")

    _tp_partition = gather_params

    def _mark_uc_metadata(self) -> None:
        for parameter, split in self.split_parameters().items():
            whole_shape = split.whole_shape(parameter)
            self._set_param_uc_meta(
                parameter,
                partition_type="column" if split.layout.dim == 0 else "row",
                partition_dim=split.layout.dim,
                logical_shape=whole_shape,
                original_shape=whole_shape,
                partition_sizes=split.layout.sizes,
                target_partition_shape=_upstream.shape_of(parameter),
                is_bias=len(whole_shape) == 1,
                affine_map=split.layout.affine_map(whole_shape),
            )


@cache
def _joined_class(kind: type, unsplit: type) -> type:
    return type(kind)(kind.__name__, (kind, unsplit), {"unsplit_class": unsplit, "__module__": kind.__module__})


def splits_of(model: nn.Module) -> dict[Tensor, Split]:
    """Each split parameter of `model`."""
    layers = (module for module in model.modules() if isinstance(module, PlannedLayer))
    return {parameter: split for layer in layers for parameter, split in layer.split_parameters().items()}
