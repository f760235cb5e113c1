"""Makes a module a DeepSpeed AutoTP layer that follows `ShardSpec`s, and not the cut that DeepSpeed would guess."""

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
from hf_autotp.parallel.collectives import all_reduce, gather_full
from hf_autotp.parallel.gradients import on_gradient
from hf_autotp.sharding.spec import ShardSpec


@dataclass(frozen=True)
class Sharding:
    """The way in which one parameter is sharded."""

    spec: ShardSpec
    group: Group

    def full_shape(self, shard: Tensor) -> tuple[int, ...]:
        return self.spec.shape_with(_upstream.shape_of(shard), self.spec.total)

    def gather(self, shard: Tensor) -> Tensor:
        return gather_full(shard, self.spec, self.group)

    def full_gradient(self, term: Tensor) -> Tensor:
        """Returns the full weight's gradient, from the term that autograd gives each rank."""
        return self.gather(self.sum_over_duplicates(term) if self.spec.has_duplicates else term)

    def own_term(self, full_gradient: Tensor) -> Tensor:
        """Undoes `full_gradient`. Of a shard's copies, whose terms are summed, only the first has one."""
        term = self.spec.cut(full_gradient, self.group.rank).contiguous()
        return term if self.spec.first_holder(self.group.rank) == self.group.rank else torch.zeros_like(term)

    def sum_over_duplicates(self, gradient: Tensor) -> Tensor:
        full = gradient.new_zeros(self.full_shape(gradient))
        self.spec.cut(full, self.group.rank).copy_(gradient)
        return self.spec.cut(all_reduce(full, self.group), self.group.rank).clone()


class ShardedLayer(TensorParallel_Layer):
    """A module with sharded weights. It is converted in place, so it keeps its hooks, its attributes and its class."""

    original_class: type[nn.Module]

    def __init__(self, specs: Mapping[str, ShardSpec], group: Group) -> None:
        super().__init__(group.device_group, tp_meta=AutoTPMeta(training=True))
        self.support_training, self.group = True, group
        self.shardings = {name: Sharding(spec, group) for name, spec in specs.items()}

    @classmethod
    def convert(cls, module: Any, specs: Mapping[str, ShardSpec], group: Group) -> Self:
        """Converts a module, and shards the parameters named in `specs`.

        They have only their shapes until `Placer.fill`.
        """
        vars(module).update(vars(cls(specs, group)) | vars(module))
        kinds: Any = cls, type(module)
        module.__class__ = _joined_class(*kinds)
        for parameter, sharding in module.sharded_parameters().items():
            if not hasattr(parameter, "tensor_model_parallel"):  # a tied weight is cut once
                module._cut(parameter, sharding)
        return module

    def sharded_parameters(self) -> dict[Tensor, Sharding]:
        return {getattr(self, name): sharding for name, sharding in self.shardings.items()}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={tuple(_upstream.shape_of(getattr(self, name)))}" for name in self.shardings)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.original_class.forward(self, *args, **kwargs)

    @torch.no_grad()
    def _cut(self, parameter: Any, sharding: Sharding) -> None:
        spec, rank = sharding.spec, self.group.rank
        parameter.data = parameter.data.narrow(spec.dim, 0, spec.sizes[rank])
        self.config_tp_params(parameter)
        if spec.has_duplicates:
            on_gradient(parameter, sharding.sum_over_duplicates)
            # ZeRO adds a marked parameter to the gradient norm on every rank, so only one copy has the mark.
            parameter.tensor_model_parallel = spec.first_holder(rank) == rank

    def gather_params(self, parameters: Sequence[nn.Parameter | None]) -> None:
        # DeepSpeed gathers and cuts again by rebinding `.data`, which would detach a weight from ZeRO's flat buffer.
        raise RuntimeError("Split weights cannot be gathered in place. Call trainer.save_model() on all ranks.")

    _tp_partition = gather_params

    def _mark_uc_metadata(self) -> None:
        for parameter, sharding in self.sharded_parameters().items():
            full_shape = sharding.full_shape(parameter)
            self._set_param_uc_meta(
                parameter,
                partition_type="column" if sharding.spec.dim == 0 else "row",
                partition_dim=sharding.spec.dim,
                logical_shape=full_shape,
                original_shape=full_shape,
                partition_sizes=sharding.spec.sizes,
                target_partition_shape=_upstream.shape_of(parameter),
                is_bias=len(full_shape) == 1,
                affine_map=sharding.spec.affine_map(full_shape),
            )


@cache
def _joined_class(kind: type, original: type) -> type:
    return type(kind)(kind.__name__, (kind, original), {"original_class": original, "__module__": kind.__module__})


def shardings_of(model: nn.Module) -> dict[Tensor, Sharding]:
    """Returns each sharded parameter of `model`, with its sharding."""
    layers = (module for module in model.modules() if isinstance(module, ShardedLayer))
    return {parameter: sharding for layer in layers for parameter, sharding in layer.sharded_parameters().items()}
