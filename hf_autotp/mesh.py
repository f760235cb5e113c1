"""The TP and DP groups of a rank, and what their members tell each other outside the model."""

import io
import pickle
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from hf_autotp import _upstream
from hf_autotp.errors import RefusalError
from hf_autotp.launch import join_ranks, naming_the_network

T = TypeVar("T")

_OPERATION_BYTES = 96
PATIENCE = timedelta(days=7)
_CALL_EVERYWHERE = (
    "All ranks must call train, evaluate, predict, save_model, generate and the model itself together, with the same "
    "inputs. Move the call out of any `if rank == 0`, and guard only what you do with its result."
)


@dataclass(frozen=True)
class _Failure:
    """A stand-in for a value that could not be made, which is sent so that its receivers stop too."""

    reason: str


@dataclass(frozen=True)
class Group:
    """Ranks that work together. Messages between their hosts go over `cpu_group`, so they never wait for the GPU."""

    ranks: range  # in the whole job
    rank: int  # in this group
    device_group: dist.ProcessGroup | None = None
    cpu_group: dist.ProcessGroup | None = None
    # Under torch's fake backend, which benchmarks use, nothing is summed. What stands in for a sum must still be
    # ordinary numbers, or the engine would find an overflow and skip the optimizer step that is being measured.
    is_simulated: bool = False
    leaves_scatters_unwritten: bool = False  # as that backend does, unless a model of the wire stands in for it

    @property
    def size(self) -> int:
        return len(self.ranks)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @torch.compiler.disable
    def barrier(self, operation: str) -> None:
        """Waits until all ranks are about to start an operation, and raises on each unless it is the same one.

        Collectives of different operations would hang or mix unrelated data. A slow rank is simply waited for.
        """
        if len(set(operations := self.announce(operation))) > 1:
            raise RuntimeError(f"The ranks are in different operations: {self.places(operations)}. {_CALL_EVERYWHERE}")

    def announce(self, operation: str) -> list[str]:
        """Waits like `barrier`, and returns what each rank is about to do."""
        if self.size == 1:
            return [operation]
        name = bytearray(operation.encode()[:_OPERATION_BYTES].ljust(_OPERATION_BYTES))
        mine = torch.frombuffer(name, dtype=torch.uint8)
        everyone = mine.repeat(self.size)
        try:
            _upstream.all_gather_into(everyone, mine, group=self.cpu_group)
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {self.ranks[self.rank]} is about to {operation}, but another rank has ended or did not come "
                f"within ddp_timeout. If that rank failed, its own error says why. {_CALL_EVERYWHERE}"
            ) from error
        return [row.tobytes().decode(errors="ignore").strip() for row in everyone.view(self.size, -1).numpy()]

    def places(self, operations: Sequence[str]) -> str:
        """Describes each of the announced operations, with the first rank that is about to start it."""
        return "; ".join(
            f"rank {self.ranks[operations.index(each)]} is about to {each}" for each in dict.fromkeys(operations)
        )

    def broadcast(self, make: Callable[[], T]) -> T:
        """Calls `make` on the first rank, and gives its result, or its failure, to all."""
        return self.scatter(lambda: [make()] * self.size)

    def scatter(self, make: Callable[[], Sequence[T]]) -> T:
        """Calls `make` on the first rank, and gives each rank its item of the result, or the failure."""
        if self.rank > 0:
            received: list[Any] = [None]
            dist.recv_object_list(received, src=self.ranks[0], group=self.cpu_group)
            if isinstance(item := pickle.loads(received[0]), _Failure):
                raise RuntimeError(f"Rank {self.ranks[0]} failed with {item.reason}")
            return item
        try:
            items = make()
        except Exception as error:
            self._send([_Failure(f"{type(error).__name__}: {error}")] * self.size)
            raise
        self._send(items)
        return items[0]

    def all_gather(self, item: T) -> list[T]:
        """Returns every rank's item, in rank order."""
        items = [item] * self.size
        if self.size > 1 and not self.is_simulated:
            dist.all_gather_object(items, item, group=self.cpu_group)
        return items

    def max(self, number: int) -> int:
        """Returns the largest of the ranks' numbers. It is cheap enough for every step."""
        numbers = torch.tensor([number], device="cpu")
        if self.size > 1:
            dist.all_reduce(numbers, dist.ReduceOp.MAX, group=self.cpu_group)
        return int(numbers)

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """Tells of each flag whether some rank has set it. It is cheap enough for every step."""
        if self.size == 1:
            return list(flags)
        numbers = torch.frombuffer(bytearray(flags), dtype=torch.uint8)
        dist.all_reduce(numbers, dist.ReduceOp.MAX, group=self.cpu_group)
        return numbers.bool().tolist()

    def first_reason(self, reason: str | None) -> str | None:
        """Returns the reason to stop of the first rank that has one. It is cheap while none has."""
        if not self.max(reason is not None):
            return None
        return next(filter(None, self.all_gather(reason)))

    def _send(self, items: Sequence[Any]) -> None:
        distinct = {id(item): item for item in items[1:]}  # a batch for seven peers is pickled once
        pickled = {key: _pickled(item) for key, item in distinct.items()}
        for peer, item in zip(self.ranks[1:], items[1:], strict=True):
            dist.send_object_list([pickled[id(item)]], dst=peer, group=self.cpu_group)


class _Pickler(pickle.Pickler):
    """Pickles a view's own values, where torch would take all of the tensor that it is cut from."""

    def reducer_override(self, value: Any) -> Any:
        is_dense = type(value) is torch.Tensor and value.layout == torch.strided
        if is_dense and value.untyped_storage().nbytes() > value.nbytes:
            return value.clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _pickled(item: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(item)
    return file.getvalue()


@dataclass(frozen=True)
class Mesh:
    """A job's ranks, arranged as TP x DP.

    A TP group is a run of consecutive ranks that hold one replica; a DP group holds one shard of each replica.
    """

    tp: Group
    dp: Group
    device: torch.device
    timeout: timedelta

    @property
    def rank(self) -> int:
        return self.dp.rank * self.tp.size + self.tp.rank

    @property
    def size(self) -> int:
        return self.tp.size * self.dp.size

    def tp_rank_of(self, rank: int) -> int:
        """Returns the place in its TP group of any rank of the job."""
        return rank % self.tp.size

    def barrier(self, operation: str) -> None:
        """Runs `Group.barrier` for the whole job. TP comes first, because a TP group may also work on its own."""
        self.tp.barrier(operation)
        self.dp.barrier(operation)

    def barrier_without_timeout(self, operation: str) -> None:
        """Waits like `barrier` with no time limit, where giving up would lose work.

        A rank that ends is still noticed.
        """
        cpu_groups = [
            group.cpu_group for group in (self.tp, self.dp) if group.cpu_group is not None and not group.is_simulated
        ]
        for cpu_group in cpu_groups:
            _upstream.set_timeout(cpu_group, max(self.timeout, PATIENCE))
        try:
            self.barrier(operation)
        finally:
            for cpu_group in cpu_groups:
                _upstream.set_timeout(cpu_group, self.timeout)

    def broadcast(self, make: Callable[[], T]) -> T:
        """Runs `Group.broadcast` for the whole job."""
        return self.tp.broadcast(lambda: self.dp.broadcast(make))

    def all_gather(self, item: T) -> list[T]:
        """Runs `Group.all_gather` for the whole job."""
        return [each for replica in self.dp.all_gather(self.tp.all_gather(item)) for each in replica]

    def max(self, number: int) -> int:
        """Runs `Group.max` for the whole job."""
        return self.dp.max(self.tp.max(number))

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """Runs `Group.any` for the whole job."""
        return self.dp.any(self.tp.any(flags))

    def first_reason(self, reason: str | None) -> str | None:
        """Runs `Group.first_reason` for the whole job."""
        return self.dp.first_reason(self.tp.first_reason(reason))

    def run_on_all(self, action: Callable[[], T], failure: Callable[[str], Exception]) -> list[T]:
        """Calls `action` on every rank, and returns all results. If it raises on any, all raise `failure(reason)`.

        There is no time limit: one rank may have hundreds of gigabytes to write.
        """

        def share(outcome: Any) -> list[Any]:
            self.barrier_without_timeout("hear whether all ranks succeeded")
            return self.all_gather(outcome)

        return run_and_share(action, failure, share)


def run_and_share(
    action: Callable[[], T], failure: Callable[[str], Exception], share: Callable[[Any], list[Any]]
) -> list[T]:
    """Carries out `Mesh.run_on_all`. `share` takes this rank's outcome, and returns every rank's."""
    outcome: Any
    cause = None
    try:
        outcome = action()
    except Exception as error:
        kind = "" if isinstance(error, OSError | ValueError) else f"{type(error).__name__}: "
        outcome, cause = _Failure(f"{kind}{error}"), error
    try:
        outcomes = share(outcome)
    except RuntimeError as error:
        raise error from cause or error.__cause__
    if failed := [rank for rank, each in enumerate(outcomes) if isinstance(each, _Failure)]:
        where = f"on rank {failed[0]}, " if len(failed) < len(outcomes) else ""
        raise failure(where + outcomes[failed[0]].reason) from cause
    return outcomes


_meshes: list[Mesh] = []  # at most one: DeepSpeed keeps its groups for the life of the process


def get_mesh(tp_size: int, timeout: timedelta) -> Mesh:
    """Returns the mesh of this process. The first call joins the ranks, and all of them must make it."""
    if not _meshes:
        _meshes.append(_build_mesh(tp_size, timeout))
    (mesh,) = _meshes
    if mesh.tp.size != tp_size:
        raise RefusalError(
            f"autotp_size={tp_size} cannot follow autotp_size={mesh.tp.size} in one process, because DeepSpeed keeps "
            "its first groups. Use one size, or launch the script once for each."
        )
    return mesh


@cache
def provisional_mesh(timeout: timedelta) -> Mesh:
    """Returns a mesh without TP, over which the ranks can agree on the TP size. It leaves that size open."""
    return _build_mesh(1, timeout)


def possible_tp_sizes(wanted: list[int]) -> list[int]:
    return [mesh.tp.size for mesh in _meshes] or wanted


def engine_mesh(timeout_seconds: int) -> Mesh | None:
    """Returns a running job's mesh, also if the stock Trainer made its groups, or None if it has no TP groups."""
    if _meshes:
        return _meshes[0]
    tp_size = _upstream.deepspeed_tp_size()
    return get_mesh(tp_size, timedelta(seconds=timeout_seconds)) if tp_size > 1 else None


def tp_groups(tp_size: int) -> list[range]:
    """Returns the ranks of each TP group of the job."""
    ranks = range(dist.get_world_size())
    return [ranks[first : first + tp_size] for first in ranks[::tp_size]]


def dp_groups(tp_size: int) -> list[range]:
    """Returns the ranks of each DP group of the job."""
    return [range(first, dist.get_world_size(), tp_size) for first in range(tp_size)]


def _writes_scatters(group: dist.ProcessGroup | None, ranks: int, device: torch.device) -> bool:
    shard = torch.zeros(1, device=device)
    _upstream.reduce_scatter_into(shard, torch.ones(ranks, device=device), group=group)
    return bool(shard)


def _build_mesh(tp_size: int, timeout: timedelta) -> Mesh:
    device = join_ranks(timeout)
    rank = dist.get_rank()
    is_simulated = dist.get_backend() == "fake"
    cpu_backend = "fake" if is_simulated else "gloo"

    def group(groups: list[range], device_group: dist.ProcessGroup | None) -> Group:
        mine = next(members for members in groups if rank in members)
        if len(mine) == 1:
            return Group(mine, 0)
        with nullcontext() if is_simulated else naming_the_network():
            cpu_group, _ = dist.new_subgroups_by_enumeration(list(map(list, groups)), timeout, cpu_backend)
        if device_group is not None and not is_simulated:
            _upstream.set_timeout(device_group, timeout)
        is_unwritten = is_simulated and not _writes_scatters(device_group, len(mine), device)
        return Group(mine, mine.index(rank), device_group, cpu_group, is_simulated, is_unwritten)

    tp_devices, dp_devices = _upstream.deepspeed_groups(tp_size) if tp_size > 1 else (None, dist.group.WORLD)
    return Mesh(
        tp=group(tp_groups(tp_size), tp_devices),
        dp=group(dp_groups(tp_size), dp_devices),
        device=device,
        timeout=timeout,
    )
