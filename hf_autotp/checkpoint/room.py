"""Works out the host memory that a snapshot takes, and whether each host has room for its ranks' snapshots."""

import socket
from math import prod

from deepspeed import DeepSpeedEngine
from torch import Tensor

from hf_autotp import hardware
from hf_autotp.engine.sharded_model import updater_of
from hf_autotp.engine.zero3 import held_values
from hf_autotp.mesh import Mesh
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.sharding.peft import adapter_configs
from hf_autotp.weights.gathering import can_stream, full_shape_of

_GIB = 2**30
_USABLE_PART = 0.9  # of a host's free memory. Loaders and the page cache need the rest.
_MOMENTS = 2  # AdamW's. An optimizer makes its states in its first step, so they cannot be measured before.


def shard_bytes(engine: DeepSpeedEngine, mesh: Mesh) -> int:
    """Returns the size of this rank's shard files, if each host has its own disk. All ranks must call it."""
    hosts = mesh.all_gather(socket.gethostname())
    holders = [rank for rank in range(mesh.tp.rank, mesh.size, mesh.tp.size) if hosts[rank] == hosts[mesh.rank]]
    stage, tensors = engine.zero_optimization_stage(), _tensors_of(engine)
    trained = sum(held_values(each).nbytes for each in tensors if each.requires_grad)
    frozen = sum(held_values(each).nbytes for each in tensors if not each.requires_grad)
    if adapter_configs(engine.module):
        frozen = 0
    if stage == 3:  # a trained weight is stored as its master copy alone
        weights = frozen
    elif mesh.rank == holders[0]:
        is_copied = stage == 2 and mesh.device.type != "cpu"  # ZeRO-2 adds a copy of the frozen weights on the host
        weights = trained + (2 if is_copied else 1) * frozen
    else:
        weights = 0
    return weights + (1 + _MOMENTS) * _master_bytes(engine)


def model_bytes(engine: DeepSpeedEngine) -> int:
    """Returns the size of the whole weights, or 0 for a model that writes its own files."""
    if not can_stream(engine.module):
        return 0
    shardings = shardings_of(engine.module)
    return sum(prod(full_shape_of(each, shardings)) * each.itemsize for each in _tensors_of(engine))


def offloaded_moment_bytes(engine: DeepSpeedEngine) -> int:
    """Returns the host memory that an optimizer there has yet to take."""
    is_on_host = updater_of(engine).buffers.masters[0].device.type == "cpu"
    return _MOMENTS * _master_bytes(engine) if is_on_host and not engine.optimizer.optimizer.state else 0


def lack_of_room(mesh: Mesh, buffer_bytes: int, other_bytes: int) -> str | None:
    """Describes the first host that cannot hold its ranks' buffers, beside what they have yet to take for training."""
    ranks = mesh.all_gather((socket.gethostname(), buffer_bytes, other_bytes))
    host = ranks[mesh.rank][0]
    buffers = sum(size for name, size, _ in ranks if name == host)
    room = _USABLE_PART * hardware.free_host_bytes() - sum(size for name, _, size in ranks if name == host)
    reason = (
        f"its buffers need {buffers / _GIB:.3g} GiB of host memory on {host}, which has room for "
        f"{max(0, room) / _GIB:.3g}. Give the job more host memory, or more nodes"
    )
    return mesh.first_reason(reason if buffers > room else None)


def _tensors_of(engine: DeepSpeedEngine) -> set[Tensor]:
    return {each for each in engine.module.state_dict(keep_vars=True).values() if isinstance(each, Tensor)}


def _master_bytes(engine: DeepSpeedEngine) -> int:
    return sum(masters.nbytes for masters in updater_of(engine).buffers.masters)
