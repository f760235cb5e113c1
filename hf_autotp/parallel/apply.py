"""Turns a whole model into this rank's part of it, ready for the engine."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from deepspeed.checkpoint.constants import UNIVERSAL_CHECKPOINT_INFO
from deepspeed.module_inject.layers import collect_autotp_universal_checkpoint_info
from torch import nn

from hf_autotp._upstream import shape_of
from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import partitions_weights
from hf_autotp.mesh import Group, Mesh
from hf_autotp.parallel.adapters import ShardedAdapters
from hf_autotp.parallel.collectives import all_reduce
from hf_autotp.parallel.engines import release_engines, start_standby_engine
from hf_autotp.parallel.gradients import on_gradient
from hf_autotp.parallel.layer import PlannedLayer, split_layers
from hf_autotp.parallel.lean_ops import use_lean_ops
from hf_autotp.parallel.linear import ColumnLinear, RowLinear
from hf_autotp.parallel.methods import guard_methods
from hf_autotp.parallel.partitions import make_partitioner
from hf_autotp.parallel.placement import Placer
from hf_autotp.parallel.sequence import BlockBoundary, StackBoundary
from hf_autotp.parallel.vocabulary import SplitEmbedding, SplitHead, refuse_bypass
from hf_autotp.parallel.waste import warn_of_whole_load
from hf_autotp.plan.adapters import require_partitionable_adapters
from hf_autotp.plan.build import Plan, build_plan
from hf_autotp.plan.obstacles import require_unquantised

_placements: WeakKeyDictionary[nn.Module, tuple[torch.dtype, Any]] = WeakKeyDictionary()


def distribute(model: nn.Module, mesh: Mesh, dtype: torch.dtype, config: Config) -> None:
    """Give every rank its part of the first rank's weights, in `dtype` and on its device.

    The model is split if the mesh has TP, and partitioned if the config has ZeRO-3. It can then run with no further
    engine. All ranks must call this. A model that is refused is left as it was.
    """
    partitions = partitions_weights(config)
    plan = build_plan(model, mesh.tp.size) if mesh.tp.size > 1 and not split_layers(model) else None
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("The model has weights on the meta device. Get it from hf_autotp.load_model instead.")
    if partitions:
        require_unquantised(model, "be partitioned by ZeRO-3")
        require_partitionable_adapters(model)
    if not split_layers(model):
        mesh.meet(f"place a model of {sum(shape_of(p).numel() for p in model.parameters()):,} parameters")
    if mesh.rank == 0 and not any(module in _placements for module in model.modules()):
        warn_of_whole_load(model, shares=mesh.tp.size * (mesh.dp.size if partitions else 1))
    partition = make_partitioner(config, dtype, mesh) if partitions else None

    release_engines(model)
    placer = Placer(model, mesh)
    if plan is not None:
        _split(model, plan, mesh.tp)
    placer.fill(dtype, partition)
    guard_methods(model, mesh)
    if partitions:
        start_standby_engine(model, mesh, config)
    _placements[model] = _placement(dtype, config)


def prepare_for_engine(model: nn.Module, mesh: Mesh, dtype: torch.dtype, config: Config) -> None:
    """Since `distribute`, the script may have changed its settings, or given the model to another trainer."""
    if _placements.get(model) != _placement(dtype, config):
        distribute(model, mesh, dtype, config)
    release_engines(model)


def _placement(dtype: torch.dtype, config: Config) -> tuple[torch.dtype, Any]:
    """All that decides how the weights are held."""
    zero = config["zero_optimization"]
    of_partitions = [value for key, value in sorted(zero.items()) if key == "offload_param" or key.startswith("zero_")]
    return dtype, repr(of_partitions) if partitions_weights(config) else None


def _split(model: Any, plan: Plan, group: Group) -> None:
    def replace(name: str, kind: type[PlannedLayer], tied_head: SplitHead | None = None) -> Any:
        layer = kind(model.get_submodule(name), plan.layouts[name], group, tied_vocab_parallel_linear=tied_head)
        model.set_submodule(name, layer)
        return layer

    lm_heads = [replace(name, SplitHead) for name in plan.lm_heads]
    for name in plan.embeddings:
        tied_heads = (head for head in lm_heads if head.weight is model.get_submodule(name).weight)
        replace(name, SplitEmbedding, next(tied_heads, None))
    if lm_heads:
        model.register_forward_hook(partial(refuse_bypass, lm_heads))

    for name, blocks in plan.layers.items():
        for block in blocks:
            module = model.get_submodule(block.name)
            columns = {column: replace(column, ColumnLinear) for column in block.columns}
            for row in block.rows:
                replace(row, RowLinear)
            BlockBoundary(model.get_submodule(name), module, [columns[each] for each in block.always_run], group)
            if block.adapters:
                ShardedAdapters(module, [model.get_submodule(adapter) for adapter in block.adapters], group)
            if block.is_attention:
                module.num_key_value_groups = plan.heads.queries_per_key_value(group.rank)
    layers = [model.get_submodule(name) for name in plan.layers]
    StackBoundary(model.get_submodule(plan.backbone), layers, plan.heads, group)

    # Norms see only this rank's tokens, q/k norms only its heads, and LoRA's uncut matrices one or the other.
    split = split_layers(model)
    for module in [*layers, model.get_submodule(plan.final_norm)]:
        for parameter in module.parameters():
            if parameter not in split:
                on_gradient(parameter, partial(all_reduce, group=group))

    use_lean_ops(model)
    model.ds_autotp_parsed = True  # or the engine would split the shards again
    setattr(model, UNIVERSAL_CHECKPOINT_INFO, collect_autotp_universal_checkpoint_info(model))
