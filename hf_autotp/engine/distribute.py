"""Turns a full model into this rank's part of it, ready for the engine."""

import torch
from torch import nn

from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import is_zero3
from hf_autotp.engine.guards import guard_methods
from hf_autotp.engine.placement import Placer, warn_of_full_load
from hf_autotp.engine.precision import InputCast, kept_in_fp32, require_keepable
from hf_autotp.engine.sharded_model import Placement, ShardedModel, records_in
from hf_autotp.engine.watch import start_watch
from hf_autotp.engine.zero3 import make_partitioner, start_standby_engine
from hf_autotp.errors import RefusalError
from hf_autotp.four_bit.slots import slots_to_pack
from hf_autotp.mesh import Mesh
from hf_autotp.parallel.apply import apply_plan
from hf_autotp.parallel.linear import lay_columns_side_by_side
from hf_autotp.parallel.vocabulary import guard_weights
from hf_autotp.sharding.peft import require_partitionable_adapters
from hf_autotp.sharding.plan import Plan
from hf_autotp.sharding.quantization import require_partitionable_quantization


def distribute(model: nn.Module, plan: Plan | None, mesh: Mesh, dtype: torch.dtype, config: Config) -> ShardedModel:
    """Gives every rank its part of the first rank's weights, in `dtype` and on its device. All ranks must call it.

    The model is sharded if a `plan` is given, and partitioned if the config has ZeRO-3. It can then run with no further
    engine.
    """
    records, partitions = records_in(model), is_zero3(config)
    if mesh.rank == 0 and not records:
        warn_of_full_load(model, ranks=mesh.size if partitions else mesh.tp.size)
    partition = make_partitioner(config, dtype, mesh) if partitions else None
    for record in records:
        record.release_engine()
        record.watch.end()
        record.placement_hooks.remove_all()
    sharded = records[0] if records else ShardedModel(model, mesh)
    sharded.attach(model)

    placer = Placer(model, mesh, slots_to_pack(model, plan, dtype))
    if plan is not None:
        sharded.plan = plan
        sharded.hooks, sharded.gradient_sums = apply_plan(model, plan, mesh.tp)
    placer.fill(dtype, kept_in_fp32(model, dtype, config), partition)
    guard_weights(model)
    guard_methods(model, mesh)
    if partitions:
        sharded.adopt_engine(start_standby_engine(model, mesh, config), trains=False)  # its hooks keep it alive
    else:
        lay_columns_side_by_side(model)
    if dtype != torch.float32:
        InputCast(model, dtype, sharded.placement_hooks)
    sharded.watch = start_watch(model, sharded.plan, sharded.gradient_sums, sharded.placement_hooks)
    sharded.placement = Placement.of(dtype, config)
    return sharded


def require_distributable(model: nn.Module, dtype: torch.dtype, config: Config) -> None:
    if any(parameter.is_meta for parameter in model.parameters()):
        raise RefusalError("The model has weights on the meta device. Get it from hf_autotp.load_model instead.")
    if is_zero3(config):
        require_partitionable_quantization(model)
        require_partitionable_adapters(model)
        require_keepable(kept_in_fp32(model, dtype, config), config)
