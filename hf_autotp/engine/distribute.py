"""Turns a whole model into this rank's part of it, ready for the engine."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from hf_autotp._upstream import shape_of
from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import is_zero3
from hf_autotp.config.tp_specs import users_tp_specs
from hf_autotp.engine.guards import guard_methods
from hf_autotp.engine.lifetime import release_engines, start_standby_engine
from hf_autotp.engine.placement import Placer, warn_of_full_load
from hf_autotp.engine.zero3 import make_partitioner
from hf_autotp.mesh import Mesh
from hf_autotp.parallel.adjacent import lay_columns_side_by_side
from hf_autotp.parallel.apply import apply_plan
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.parallel.vocabulary import guard_weights
from hf_autotp.sharding.obstacles import require_unquantised
from hf_autotp.sharding.peft import require_partitionable_adapters
from hf_autotp.sharding.plan import build_plan
from hf_autotp.verify.dry_run import dry_run

_placements: WeakKeyDictionary[nn.Module, tuple[torch.dtype, Any]] = WeakKeyDictionary()


def distribute(model: nn.Module, mesh: Mesh, dtype: torch.dtype, config: Config, checks: bool = True) -> None:
    """Give every rank its part of the first rank's weights, in `dtype` and on its device.

    The model is split if the mesh has TP, and partitioned if the config has ZeRO-3. It can then run with no further
    engine. All ranks must call this. A model that is refused is left as it was. With `checks`, the split of an
    unproven architecture is tried on a miniature first.
    """
    partitions = is_zero3(config)
    specs = users_tp_specs(config)
    plan = build_plan(model, mesh.tp.size, specs) if mesh.tp.size > 1 and not shardings_of(model) else None
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("The model has weights on the meta device. Get it from hf_autotp.load_model instead.")
    if partitions:
        require_unquantised(model, "be partitioned by ZeRO-3")
        require_partitionable_adapters(model)
    if not shardings_of(model):
        mesh.barrier(f"place a model of {sum(shape_of(p).numel() for p in model.parameters()):,} parameters")
    if checks and plan is not None and not plan.is_proven and not mesh.tp.is_simulated:
        dry_run(model, plan, mesh, specs)
    if mesh.rank == 0 and not any(module in _placements for module in model.modules()):
        warn_of_full_load(model, shares=mesh.tp.size * (mesh.dp.size if partitions else 1))
    partition = make_partitioner(config, dtype, mesh) if partitions else None

    release_engines(model)
    placer = Placer(model, mesh)
    if plan is not None:
        apply_plan(model, plan, mesh.tp)
    placer.fill(dtype, partition)
    guard_weights(model)
    guard_methods(model, mesh)
    if partitions:
        start_standby_engine(model, mesh, config)
    else:
        lay_columns_side_by_side(model)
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
    return dtype, repr(of_partitions) if is_zero3(config) else None
