"""Describes the GPUs that a job is planned for, with assumed rates or with those that `hf-autotp doctor` measured."""

import json
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hf_autotp.errors import RefusalError
from hf_autotp.planner.limits import MOST, MOST_GPUS, require_amount, require_count
from hf_autotp.planner.terms import GIB, Choice

NVLINK, PCIE = 300.0, 16.0  # GB/s that collectives are assumed to reach
MATMUL_USE = 0.72  # of its peak, that a GPU reaches in a large matmul
_USABLE_PART, _SET_ASIDE_GIB = 0.9, 1.5  # the rest goes to the allocator's gaps, the CUDA context and NCCL

Rate = Annotated[float, Field(gt=1e-6, le=MOST)]


class Rates(BaseModel):
    """The file that `hf-autotp doctor --write` gives."""

    model_config = ConfigDict(extra="forbid")

    matmul_tflops: Rate
    links: dict[Annotated[int, Field(gt=1)], Rate] = {}  # a GPU's GB/s, by the number of neighbours in a collective
    network: Rate | None = None  # a GPU's GB/s between nodes

    @classmethod
    def read(cls, file: str | Path) -> "Rates":
        try:
            return cls.model_validate(json.loads(Path(file).expanduser().read_bytes()))
        except ValidationError as error:
            first = error.errors()[0]
            reason = f"{'.'.join(map(str, first['loc'])) or 'all of it'}: {first['msg']}"
        except (OSError, ValueError, RecursionError) as error:
            reason = str(error)
        raise RefusalError(f"The rates in {file} cannot be read ({reason}). Write them with `hf-autotp doctor`.")


@dataclass(frozen=True)
class Hardware:
    gpus: int  # on all nodes
    gpu_memory: float  # GiB
    nodes: int = 1
    interconnect: float = NVLINK  # a GPU's GB/s among all of a node's
    network: float = 25  # and between nodes
    tflops: float = 989  # a GPU's peak in 16 bits
    host_memory: float = inf  # GiB a node
    bridges: tuple[tuple[int, float], ...] = ()  # rising numbers of neighbours, with the GB/s that so few reach
    measured: Rates | None = None  # the source of the rates, unless they are assumed

    def __post_init__(self) -> None:
        require_count("gpus", self.gpus, MOST_GPUS)
        require_count("nodes", self.nodes, MOST_GPUS)
        require_amount("gpu_memory", self.gpu_memory, "GiB")
        require_amount("tflops", self.tflops, "TFLOP/s")
        for name, unit in ("interconnect", "GB/s"), ("network", "GB/s"), ("host_memory", "GiB"):
            if getattr(self, name) != inf:
                require_amount(name, getattr(self, name), unit)
        if self.gpus % self.nodes:
            raise RefusalError(f"gpus is {self.gpus}, which {self.nodes} nodes cannot share. Count those of all nodes.")

    @property
    def gpus_per_node(self) -> int:
        return self.gpus // self.nodes

    @property
    def usable_bytes(self) -> float:
        return max(_USABLE_PART * self.gpu_memory - _SET_ASIDE_GIB, self.gpu_memory / 2) * GIB

    @staticmethod
    def memory_for(usable_bytes: float) -> float:
        return min((usable_bytes / GIB + _SET_ASIDE_GIB) / _USABLE_PART, 2 * usable_bytes / GIB)

    def has_host_for(self, choice: Choice, host_bytes: float) -> bool:
        return not choice.uses_host or host_bytes <= self.host_memory * GIB

    def rate_among(self, neighbours: int) -> float:
        """Returns a GPU's GB/s in groups of so many consecutive GPUs."""
        if self.gpus_per_node % neighbours:  # the planner recommends no such group, but a script may have one
            return self._rate_across_nodes(self.gpus_per_node)
        return next((rate for size, rate in self.bridges if size % neighbours == 0), self.interconnect)

    def rate_between_replicas(self, tp_size: int) -> float:
        """Returns a GPU's GB/s in its DP group."""
        if self.nodes == 1:
            return self.rate_among(self.gpus)
        return self._rate_across_nodes(self.gpus_per_node // tp_size)

    def _rate_across_nodes(self, members: int) -> float:
        """Returns the rate of a group with so many `members` on each node. NCCL has a ring through each one's NIC."""
        return self.network if members <= 1 else min(self.rate_among(self.gpus_per_node), members * self.network)

    def with_rates(self, rates: Rates) -> "Hardware":
        """Takes each rate that was measured in place of the assumed one."""
        hardware = replace(self, tflops=rates.matmul_tflops / MATMUL_USE, measured=rates)
        if links := tuple(sorted(rates.links.items())):
            hardware = replace(hardware, interconnect=links[-1][1], bridges=links[:-1])
        return replace(hardware, network=rates.network or self.network)
