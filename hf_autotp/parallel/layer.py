"""Makes a DeepSpeed AutoTP layer follow a `Layout`, in place of the split that DeepSpeed guesses from its name."""

from collections.abc import Sequence

import torch
from deepspeed.module_inject.layers import TensorParallel_Layer
from deepspeed.module_inject.tp_shard import AutoTPMeta
from torch import Tensor, nn

from hf_autotp import _upstream
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_reduce, gather_whole
from hf_autotp.parallel.gradients import on_gradient
from hf_autotp.plan.layout import Layout


class PlannedLayer(TensorParallel_Layer):
    """Comes before a DeepSpeed layer class among the bases. It takes over `module`'s parameters, and cuts them."""

    def __init__(self, module: nn.Module, layout: Layout, group: Group, **options: object) -> None:
        self.layout, self.group = layout, group
        super().__init__(module, group.devices, tp_meta=AutoTPMeta(training=True), **options)
        self.train(module.training)
        _upstream.move_hooks(module, self)
        if layout.has_copies:
            for parameter in self.split_parameters():
                on_gradient(parameter, self._sum_over_copies)
                # ZeRO adds a marked parameter to the gradient norm on every rank, so only one copy has the mark.
                parameter.tensor_model_parallel = layout.is_first_copy(group.rank)  # type: ignore[attr-defined]

    def split_parameters(self) -> list[nn.Parameter]:
        """The weight, and the bias where it has the split dimension."""
        return [parameter for parameter in self.parameters() if len(_upstream.shape_of(parameter)) > self.layout.dim]

    def whole_shape(self, shard: Tensor) -> tuple[int, ...]:
        return self.layout.shape_with(_upstream.shape_of(shard), self.layout.total)

    def _sum_over_copies(self, gradient: Tensor) -> Tensor:
        whole = gradient.new_zeros(self.whole_shape(gradient))
        self.layout.cut(whole, self.group.rank).copy_(gradient)
        return self.layout.cut(all_reduce(whole, self.group), self.group.rank).clone()

    def _freeze_partition_sizes(self, total_size: int) -> tuple[int, ...]:
        self._partition_sizes = self.layout.sizes
        return self._partition_sizes

    @torch.no_grad()
    def _tp_partition(self, parameters: Sequence[nn.Parameter | None]) -> None:
        """Leaves views, which are there for their shapes until `Placer.fill`."""
        for parameter in parameters:
            if parameter is not None and parameter.ndim > self.layout.dim:
                parameter.data = self.layout.cut(parameter.data, self.group.rank)

    def gather_params(self, parameters: Sequence[nn.Parameter | None]) -> None:
        # DeepSpeed gathers by rebinding `.data`, which would detach a weight from ZeRO's flat buffer.
        raise RuntimeError("Split weights cannot be gathered in place. Call trainer.save_model() on all ranks.")

    def gather(self, shard: Tensor) -> Tensor:
        return gather_whole(shard, self.layout, self.group)

    def _mark_uc_metadata(self) -> None:
        for parameter in self.split_parameters():
            whole_shape = self.whole_shape(parameter)
            self._set_param_uc_meta(
                parameter,
                partition_type="column" if self.layout.dim == 0 else "row",
                partition_dim=self.layout.dim,
                logical_shape=whole_shape,
                original_shape=whole_shape,
                partition_sizes=self.layout.sizes,
                target_partition_shape=_upstream.shape_of(parameter),
                is_bias=len(whole_shape) == 1,
                affine_map=self.layout.affine_map(whole_shape),
            )


def split_layers(model: nn.Module) -> dict[Tensor, PlannedLayer]:
    """Each split parameter of `model`, with the layer that knows its layout."""
    layers = (module for module in model.modules() if isinstance(module, PlannedLayer))
    return {parameter: layer for layer in layers for parameter in layer.split_parameters()}
