"""Models the links between GPUs, for a job of which only one rank runs.

Each collective occupies its CUDA stream for a latency plus its bytes at the link's rate. So traffic that is hidden
behind compute costs nothing, and traffic that is exposed shows in the step. The rates are assumed, and unlike NCCL's
kernels, the wait takes no SMs from the matmuls.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partialmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

LATENCY = 15e-6  # seconds
CLOCK_RATE = 1.755e9  # of a busy H100, for the kernel that waits for a number of cycles
COPY_RATE = 2e12  # bytes a second, of the local copy that stands in for the data received


@dataclass(frozen=True)
class Link:
    name: str
    rate: float  # bytes a second out of one GPU
    all_reduce_factor: float = 1  # a switch that sums makes an all-reduce faster than a ring


NVLINK, PCIE = Link("NVLink", 360e9, all_reduce_factor=0.8), Link("PCIe", 25e9)
LINKS = {link.name: link for link in (NVLINK, PCIE)}


class Transfer(NamedTuple):
    """What one collective moves."""

    full: Tensor  # of which a ring sends (n - 1) / n in each pass
    passes: int = 1
    fill: Callable[[], object] | None = None  # writes a plausible result, since garbage would make the steps skip
    tensors: Sequence[Tensor] = ()  # the others that it uses


@dataclass
class Traffic:
    collectives: int = 0
    sent: float = 0  # bytes
    seconds: float = 0


class Wire:
    """Takes the place of the process groups' collectives on one type of device. Without a link, they take no time."""

    def __init__(self, device_type: str = "cuda") -> None:
        self.device_type, self.traffic = device_type, Traffic()
        self.link: Link | None = NVLINK
        # FSDP and ZeRO-3 gather into empty buffers. ZeRO-1 and ZeRO-2 gather into weights that are good as they are.
        self.fills_in_place_gathers = False
        self._lanes: dict[str, _Lane] = {}

    def install(self) -> None:
        """Replaces the collectives. It must come before the import of a library that may keep a reference to one."""
        methods = {
            self._all_gather: ["_allgather_base", "all_gather_single"],
            _reduce_scatter: ["_reduce_scatter_base", "reduce_scatter_single"],
            _all_to_all: ["alltoall_base", "all_to_all_single"],
            _all_reduce: ["allreduce"],
            _one_pass: ["reduce", "broadcast"],
        }
        for describe, names in methods.items():
            for name in filter(vars(ProcessGroup).__contains__, names):  # torch has renamed some
                setattr(ProcessGroup, name, partialmethod(_intercept, self, describe, getattr(ProcessGroup, name)))

    def carry(self, group: ProcessGroup, transfer: Transfer, is_async: bool) -> "_Work | None":
        seconds = self._count(transfer, group.size())
        if transfer.fill is not None:
            seconds -= transfer.full.nbytes / COPY_RATE
        if self.device_type != "cuda":
            if transfer.fill is not None:
                transfer.fill()
            return _Work(None, transfer)
        if group.group_name not in self._lanes:
            self._lanes[group.group_name] = _Lane()
        lane = self._lanes[group.group_name]
        with lane.next_turn(is_async):
            if transfer.fill is not None:
                transfer.fill()
            if seconds > 0:
                torch.cuda._sleep(round(seconds * CLOCK_RATE))
        return _Work(lane.done, transfer) if is_async else None

    def _count(self, transfer: Transfer, ranks: int) -> float:
        """Adds a collective to the traffic, and returns the seconds that it takes."""
        if ranks == 1:
            return 0
        sent, seconds = transfer.passes * transfer.full.nbytes * (ranks - 1) / ranks, 0.0
        if self.link is not None:
            factor = self.link.all_reduce_factor if transfer.passes == 2 else 1
            seconds = LATENCY + factor * sent / self.link.rate
        self.traffic.collectives += 1
        self.traffic.sent += sent
        self.traffic.seconds += seconds
        return seconds

    def _all_gather(self, full: Tensor, shard: Tensor) -> Transfer:
        is_in_place = full.data_ptr() == shard.data_ptr()
        if is_in_place and not self.fills_in_place_gathers:
            return Transfer(full)
        others = full.view(-1, shard.numel())[1 if is_in_place else 0 :]
        return Transfer(full, fill=lambda: others.copy_(shard.view(1, -1)), tensors=[shard])


def _reduce_scatter(shard: Tensor, full: Tensor) -> Transfer:
    return Transfer(full, fill=lambda: shard.view(-1).copy_(full.view(-1)[: shard.numel()]), tensors=[shard])


def _all_to_all(received: Tensor, sent: Tensor, *sizes: list[int]) -> Transfer:
    """Takes the time of the longer direction. A rank that receives more than it sends gets its own rows again."""

    def fill() -> None:
        for part in received.split(len(sent)):
            part.copy_(sent[: len(part)])

    return Transfer(max(received, sent, key=len), fill=fill, tensors=[received, sent])


def _all_reduce(tensors: list[Tensor]) -> Transfer:
    return Transfer(tensors[0], passes=2)


def _one_pass(tensors: list[Tensor]) -> Transfer:
    return Transfer(tensors[0])


def _intercept(
    group: ProcessGroup, wire: Wire, describe: Callable[..., Transfer], original: Callable[..., Any], *args: Any
) -> Any:
    *operands, options = args
    first = operands[0][0] if isinstance(operands[0], list) else operands[0]
    if first.device.type != wire.device_type:
        return original(group, *args)
    return wire.carry(group, describe(*operands), getattr(options, "asyncOp", True))


class _Lane:
    """Runs one group's collectives one at a time, as NCCL does: each on the caller's stream, or else on the group's."""

    def __init__(self) -> None:
        self.own_stream = torch.cuda.Stream(priority=-1)
        self.last_stream: torch.cuda.Stream | None = None
        self.done: torch.cuda.Event | None = None  # the end of the last collective

    @contextmanager
    def next_turn(self, is_async: bool) -> Iterator[None]:
        stream = caller = torch.cuda.current_stream()
        if is_async:
            stream = self.own_stream
            stream.wait_stream(caller)
            torch.cuda.set_stream(stream)
        if self.done is not None and self.last_stream != stream:
            stream.wait_event(self.done)
        yield
        self.last_stream, self.done = stream, stream.record_event()
        if is_async:
            torch.cuda.set_stream(caller)


@dataclass
class _Work:
    done: torch.cuda.Event | None
    transfer: Transfer | None  # keeps its tensors from the allocator until the caller has waited

    def wait(self, timeout: object = None) -> bool:
        if self.done is not None:
            self.done.wait()
        self.transfer = None
        return True
