"""Turns a whole model into this rank's part of it, ready for the engine."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.checkpoint.constants import UNIVERSAL_CHECKPOINT_INFO
from deepspeed.module_inject.layers import collect_autotp_universal_checkpoint_info
from torch import nn

from hf_autotp.mesh import Mesh
from hf_autotp.parallel.collectives import all_reduce
from hf_autotp.parallel.gradients import on_gradient
from hf_autotp.parallel.layer import PlannedLayer, split_layers
from hf_autotp.parallel.lean_ops import use_lean_ops
from hf_autotp.parallel.linear import ColumnLinear, RowLinear
from hf_autotp.parallel.methods import guard_methods
from hf_autotp.parallel.sequence import BlockBoundary, StackBoundary
from hf_autotp.parallel.vocabulary import SplitEmbedding, SplitHead
from hf_autotp.plan.build import Plan, build_plan


def distribute(model: nn.Module, mesh: Mesh, dtype: torch.dtype) -> None:
    """Give every rank the first rank's weights, in `dtype` and on its device, split if the mesh has TP.

    All ranks must call it. A model that cannot be split is refused before anything in it changes.
    """
    placer = _Placer(mesh, dtype)
    if mesh.tp.size > 1 and not split_layers(model):
        plan = build_plan(model, mesh.tp.size)
        mesh.meet(f"split a model of {sum(parameter.numel() for parameter in model.parameters()):,} parameters")
        _split(model, plan, placer)
    split = split_layers(model)
    for parameter in model.parameters():
        if parameter in split:
            parameter.data = parameter.data.to(dtype)
        else:
            placer.place(parameter)
    model.to(mesh.device)


class _Placer:
    """Moves one parameter at a time, so a device never holds more than its shards and one whole tensor."""

    def __init__(self, mesh: Mesh, dtype: torch.dtype) -> None:
        self.mesh, self.dtype = mesh, dtype

    def place(self, parameter: nn.Parameter) -> None:
        """Ranks that drew a new head or a whole model from different seeds all get the first rank's."""
        if parameter.is_meta:
            raise ValueError("The model has weights on the meta device. Load it without device_map or offloading.")
        dtype = self.dtype if parameter.is_floating_point() else parameter.dtype
        if dist.get_rank() == 0:
            whole = parameter.data.to(self.mesh.device, dtype).contiguous()
        else:
            whole = torch.empty(parameter.shape, dtype=dtype, device=self.mesh.device)
        dist.broadcast(whole, src=0)
        parameter.data = whole


def _split(model: Any, plan: Plan, placer: _Placer) -> None:
    group = placer.mesh.tp

    def replace(name: str, kind: type[PlannedLayer], tied_head: SplitHead | None = None) -> Any:
        module = model.get_submodule(name)
        if tied_head is None:
            for parameter in module.parameters():
                placer.place(parameter)
        layer = kind(module, plan.layouts[name], group, tied_vocab_parallel_linear=tied_head)
        model.set_submodule(name, layer)
        return layer

    head = None if plan.head is None else replace(plan.head, SplitHead)
    is_tied = head is not None and head.weight is model.get_submodule(plan.embedding).weight
    replace(plan.embedding, SplitEmbedding, head if is_tied else None)
    if head is not None:
        model.register_forward_hook(head.refuse_bypass)

    for name, blocks in plan.layers.items():
        for block in blocks:
            module = model.get_submodule(block.name)
            columns = [replace(column, ColumnLinear) for column in block.columns]
            BlockBoundary(model.get_submodule(name), module, columns, replace(block.row, RowLinear), group)
            if block.is_attention:
                module.num_key_value_groups = plan.heads.queries_per_key_value(group.rank)
    layers = [model.get_submodule(name) for name in plan.layers]
    StackBoundary(model.get_submodule(plan.backbone), layers, plan.heads, group)

    # Norms and row biases see only this rank's tokens, and q/k norms only its heads.
    split = split_layers(model)
    for module in [*layers, model.get_submodule(plan.final_norm)]:
        for parameter in module.parameters():
            if parameter not in split:
                on_gradient(parameter, partial(all_reduce, group=group))

    use_lean_ops(model)
    guard_methods(model, group)
    model.ds_autotp_parsed = True  # or the engine would split the shards again
    setattr(model, UNIVERSAL_CHECKPOINT_INFO, collect_autotp_universal_checkpoint_info(model))
