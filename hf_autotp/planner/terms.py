"""Defines what the planner is asked about: a workload, and a layout to run it in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hf_autotp.config.reduction import zero2_reduces_once
from hf_autotp.planner.limits import require_count
from hf_autotp.planner.optimizers import ADAMW, Optimizer

GIB = 2**30
OFFLOADS = "none", "optimizer", "all"
USUAL_LORA_RANK = 16


class Method(NamedTuple):
    """What a method of post-training adds to plain training."""

    frozen: Sequence[Any] = ()  # models, or their names: a reference, teachers, reward models
    pairs: bool = False  # whether each of the batch's rows is two, a chosen and a rejected one
    generation_batch: int | None = None  # the rows that all replicas generate at a time, if not the global batch
    holds_cache: bool = False  # whether the model itself generates them, and not a server
    own_passes: int = 0  # further forward passes of the trained model, without gradients
    completion_len: int | None = None  # the tokens that it generates for a row, if not half of them


PLAIN_TRAINING = Method()


@dataclass(frozen=True)
class Workload:
    seq_len: int  # also of an encoder-decoder's labels
    global_batch: int
    value_bytes: int = 2  # of a weight, a gradient and an activation
    method: Method = PLAIN_TRAINING
    async_save: bool = False
    optimizer: Optimizer = ADAMW
    patches: int = 0  # of a row's pictures, which are the tokens of a vision tower

    def __post_init__(self) -> None:
        require_count("seq_len", self.seq_len)
        require_count("global_batch", self.global_batch)
        require_count("generation_batch", self.generated_rows)
        if self.method.completion_len is not None:
            require_count("completion_len", self.method.completion_len)
        if self.patches != 0:
            require_count("patches", self.patches)

    @property
    def generated_rows(self) -> int:
        return self.global_batch if self.method.generation_batch is None else self.method.generation_batch

    def in_rows(self, choice: "Choice") -> "Choice":
        """Returns a layout with its micro-batch counted in rows, of which a pair has two."""
        return replace(choice, micro_batch=2 * choice.micro_batch) if self.method.pairs else choice


class LowPrecision(NamedTuple):
    """What a job has below 16 bits."""

    four_bit: bool = False  # the frozen weights of its layers
    fp8: bool = False  # the matmuls of its wide layers


NO_LOW_PRECISION = LowPrecision()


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

    def steps_in_slices(self, optimizer: Optimizer) -> bool:
        """Tells whether `engine/sliced_zero.py` applies, which spares DeepSpeed's copies of the gradients."""
        return self.zero_stage < 3 and self.offload == "none" and optimizer.is_sliced

    def scatters_gradients(self, optimizer: Optimizer) -> bool:
        """Tells whether gradients are reduce-scattered in place, where DeepSpeed would all-reduce copies of them."""
        return self.holds_full_gradients and self.steps_in_slices(optimizer)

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
