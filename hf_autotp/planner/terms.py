"""Defines what the planner is asked about: a workload on some hardware, and a layout to run it in."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from math import inf, isfinite
from typing import Any, NamedTuple

from hf_autotp.config.reduction import zero2_reduces_once
from hf_autotp.errors import RefusalError

GIB = 2**30
OFFLOADS = "none", "optimizer", "all"
INTERCONNECTS = {"nvlink": 300.0, "pcie": 16.0}  # GB/s that collectives are assumed to reach
USUAL_LORA_RANK = 16
_USABLE_PART, _SET_ASIDE_GIB = 0.9, 1.5  # the rest goes to the allocator's gaps, the CUDA context and NCCL


class Method(NamedTuple):
    """What a method of post-training adds to plain training."""

    frozen: Sequence[Any] = ()  # models, or their names: a reference, teachers, reward models
    pairs: bool = False  # whether each of the batch's rows is two, a chosen and a rejected one
    generation_batch: int | None = None  # the rows that all replicas generate at a time, if not the global batch
    holds_cache: bool = False  # whether the model itself generates them, and not a server


PLAIN_TRAINING = Method()


@dataclass(frozen=True)
class Workload:
    seq_len: int  # also of an encoder-decoder's labels
    global_batch: int
    value_bytes: int = 2  # of a weight, a gradient and an activation
    method: Method = PLAIN_TRAINING
    async_save: bool = False

    def __post_init__(self) -> None:
        _require_positive(self)
        if not (isinstance(self.generated_rows, int) and self.generated_rows > 0):
            raise RefusalError(f"generation_batch is {self.generated_rows!r}. Give a whole number above 0.")

    @property
    def generated_rows(self) -> int:
        return self.global_batch if self.method.generation_batch is None else self.method.generation_batch


class LowPrecision(NamedTuple):
    """What a job has below 16 bits."""

    four_bit: bool = False  # the frozen weights of its layers
    fp8: bool = False  # the matmuls of its wide layers


NO_LOW_PRECISION = LowPrecision()


@dataclass(frozen=True)
class Hardware:
    gpus: int  # on all nodes
    gpu_memory: float  # GiB
    nodes: int = 1
    interconnect: float = INTERCONNECTS["nvlink"]  # a GPU's GB/s inside a node
    network: float = 25  # and between nodes
    tflops: float = 989  # a GPU's peak in 16 bits
    host_memory: float = inf  # GiB a node

    def __post_init__(self) -> None:
        _require_positive(self)
        if self.gpus % self.nodes:
            raise RefusalError(f"gpus is {self.gpus}, which {self.nodes} nodes cannot share. Count those of all nodes.")
        if not (isfinite(self.gpu_memory) and isfinite(self.tflops)):
            raise RefusalError("gpu_memory and tflops must be finite. Give those of one GPU.")

    @property
    def gpus_per_node(self) -> int:
        return self.gpus // self.nodes

    @property
    def usable_bytes(self) -> float:
        return max(_USABLE_PART * self.gpu_memory - _SET_ASIDE_GIB, self.gpu_memory / 2) * GIB

    @staticmethod
    def memory_for(usable_bytes: float) -> float:
        return min((usable_bytes / GIB + _SET_ASIDE_GIB) / _USABLE_PART, 2 * usable_bytes / GIB)

    def has_host_for(self, choice: "Choice", host_bytes: float) -> bool:
        return not choice.uses_host or host_bytes <= self.host_memory * GIB


@dataclass(frozen=True)
class Choice:
    """A layout of a job."""

    tp_size: int
    dp_size: int
    zero_stage: int
    micro_batch: int
    accumulation: int
    checkpointing: bool = False
    offload: str = "none"  # one of OFFLOADS
    offload_activations: bool = False  # that checkpointed layers keep
    keep_attention: bool = False  # whose output they then do not compute again

    @property
    def uses_host(self) -> bool:
        return self.offload != "none" or self.offload_activations

    @property
    def holds_full_gradients(self) -> bool:
        """Tells whether a rank keeps all its gradients until the step's last micro-batch, and so sends them once."""
        if self.zero_stage == 2:
            return self.accumulation > 1 and zero2_reduces_once(self.dp_size, is_offloaded=self.offload != "none")
        return self.zero_stage == 1

    @property
    def scatters_gradients(self) -> bool:
        """Tells whether gradients are reduce-scattered in place, where DeepSpeed would all-reduce copies of them.

        See `engine/sliced_zero.py`.
        """
        return self.holds_full_gradients and self.offload == "none"

    def zero_optimization(self) -> dict[str, Any]:
        offloaded = ["offload_optimizer", "offload_param"][: OFFLOADS.index(self.offload)]
        return {"stage": self.zero_stage, **{key: {"device": "cpu"} for key in offloaded}}

    def __str__(self) -> str:
        phrases = [
            f"TP {self.tp_size} x DP {self.dp_size}" if self.tp_size > 1 else "no TP",
            f"ZeRO-{self.zero_stage}",
            f"micro-batch {self.micro_batch} x accumulation {self.accumulation}",
        ]
        if self.checkpointing:
            phrases.append("checkpointing")
        if self.keep_attention:
            phrases.append("attention's output kept")
        if self.offload_activations:
            phrases.append("activations offloaded")
        if self.offload != "none":
            phrases.append(f"offload: {self.offload}")
        return ", ".join(phrases)


def _require_positive(settings: Workload | Hardware) -> None:
    for field in fields(settings):
        if field.type in (Method, bool):
            continue
        value, is_count = getattr(settings, field.name), field.type is int
        if isinstance(value, bool) or not isinstance(value, int if is_count else int | float) or not value > 0:
            kind = "whole number" if is_count else "number"
            raise RefusalError(f"{field.name} is {value!r}. Give a {kind} above 0.")
