"""Estimates each layout of a job, and picks one."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product, starmap
from math import isqrt

from deepspeed.module_inject.autotp_config import AutoTPConfig
from torch import nn

from hf_autotp.errors import RefusalError
from hf_autotp.parallel.replay import PLAIN_REPLAY, Replay
from hf_autotp.planner.evidence import unmeasured_terms
from hf_autotp.planner.machines import Hardware
from hf_autotp.planner.memory import Memory, host_bytes, peak_memory, save_buffer_bytes
from hf_autotp.planner.sizes import ShardSizes, measure_shards
from hf_autotp.planner.speed import step_seconds
from hf_autotp.planner.terms import NO_LOW_PRECISION, OFFLOADS, Choice, LowPrecision, Workload
from hf_autotp.planner.wire import Traffic, traffic
from hf_autotp.sharding.capabilities import ALL_EXTRAS, Extras
from hf_autotp.sharding.plan import build_plan
from hf_autotp.sharding.quantization import is_four_bit

ZEROS = (1, "none"), (2, "none"), (3, "none"), (3, "optimizer"), (3, "all")  # stages, and what they offload
_LONG_ROW = 2**14  # tokens, from which a layout may offload activations or keep attention's output unasked
_AS_FAST = 0.97  # of the fastest layout's speed: the estimates cannot tell such layouts apart
# Offload was timed with one rank, which had the host's cores and memory to itself. So it has to win by more.
_TRUST_BY_OFFLOAD = {"none": 1, "optimizer": 0.8, "all": 0.8}
_MOST_ROWS = 1024  # in a micro-batch


@dataclass(frozen=True)
class Estimate:
    choice: Choice
    memory: Memory  # of a GPU, at its peak
    host_bytes: float  # of a node
    traffic: Traffic  # of a GPU in a step
    compute_seconds: float
    wire_seconds: float  # that the traffic adds to a step, apart from what is hidden
    tokens_per_second: float  # of a GPU
    fits: bool
    save_buffer_bytes: float = 0  # among the host bytes. A layout fits without room for them, but its saves stop it.
    unmeasured: tuple[str, ...] = ()  # the terms of this estimate that are assumed, or that no GPU run has checked

    @property
    def step_seconds(self) -> float:
        return self.compute_seconds + self.wire_seconds

    @property
    def required_host_bytes(self) -> float:
        return self.host_bytes - self.save_buffer_bytes


def estimate(sizes: ShardSizes, workload: Workload, choice: Choice, hardware: Hardware) -> Estimate:
    in_rows = workload.in_rows(choice)
    memory = peak_memory(sizes, workload, in_rows)
    host = hardware.gpus_per_node * host_bytes(sizes, workload, in_rows)
    sent = traffic(sizes, workload, in_rows)
    compute, wire = step_seconds(sizes, workload, in_rows, hardware, sent)
    tokens = in_rows.micro_batch * choice.accumulation * workload.seq_len / choice.tp_size
    fits = memory.total <= hardware.usable_bytes and hardware.has_host_for(choice, host)
    buffers = save_buffer_bytes(sizes, workload, choice, hardware.gpus_per_node)
    speed, unmeasured = tokens / (compute + wire), unmeasured_terms(sizes, workload, choice, hardware)
    return Estimate(choice, memory, host + buffers, sent, compute, wire, speed, fits, buffers, unmeasured)


def sizes_by_tp(
    model: nn.Module,
    tp_sizes: Iterable[int],
    tp_specs: AutoTPConfig | None = None,
    low: LowPrecision = NO_LOW_PRECISION,
    frozen: Sequence[nn.Module] = (),
    extras: Extras = ALL_EXTRAS,
) -> list[ShardSizes]:
    """Returns the shards' sizes at each TP size that all the models allow. If there is none, it raises the reason."""
    all_sizes, refusals = [], []
    for tp_size in tp_sizes:
        try:
            sizes = measure_shards(model, build_plan(model, tp_size, tp_specs, extras), low)
            all_sizes.append(with_frozen(sizes, frozen, tp_specs))
        except RefusalError as refusal:
            refusals.append(refusal)
    if not all_sizes:
        raise refusals[0]
    return all_sizes


def with_frozen(sizes: ShardSizes, models: Sequence[nn.Module], tp_specs: AutoTPConfig | None) -> ShardSizes:
    """Adds the shards of the models that run beside the trained one."""
    frozen = (
        measure_shards(each, build_plan(each, sizes.tp_size, tp_specs), LowPrecision(is_four_bit(each)))
        for each in models
    )
    return replace(sizes, frozen=tuple(frozen))


def estimates_of(
    all_sizes: Iterable[ShardSizes],
    workload: Workload,
    hardware: Hardware,
    zeros: Sequence[tuple[int, str]] = ZEROS,
    asked: Replay = PLAIN_REPLAY,
) -> list[Estimate]:
    """Estimates each layout that has one of the `zeros`, and at least the settings that were `asked` for."""
    return [
        estimate(sizes, workload, each, hardware)
        for sizes in all_sizes
        for each in _choices(sizes, workload, hardware, zeros, _replays(sizes, workload, asked))
    ]


def best_of(estimates: Iterable[Estimate]) -> Estimate | None:
    """Picks the simplest of the layouts that fit and are about as fast as the fastest."""
    fitting = [each for each in estimates if each.fits]
    enough = _AS_FAST * max(map(_trusted_speed, fitting), default=0)
    return min((each for each in fitting if _trusted_speed(each) >= enough), key=_complexity, default=None)


def _trusted_speed(estimate: Estimate) -> float:
    return estimate.tokens_per_second * _TRUST_BY_OFFLOAD[estimate.choice.offload]


def _complexity(estimate: Estimate) -> tuple[float, ...]:
    """Orders layouts by what can go wrong in them. ZeRO-3 refuses some scripts, and TP relies on the links."""
    choice = estimate.choice
    on_host = OFFLOADS.index(choice.offload), choice.offload_activations
    on_gpus = choice.zero_stage == 3, choice.tp_size, choice.checkpointing
    return *on_host, *on_gpus, len(estimate.unmeasured), estimate.memory.total


def total_memory(estimate: Estimate) -> float:
    return estimate.memory.total


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _replays(sizes: ShardSizes, workload: Workload, asked: Replay) -> list[Replay | None]:
    """Returns the ways to checkpoint, where None is not to."""
    replays: list[Replay | None] = [None] if asked == PLAIN_REPLAY else []
    if sizes.can_checkpoint or not replays:
        is_long = workload.seq_len >= _LONG_ROW
        offloads = sorted({asked.offload_activations, asked.offload_activations or is_long})
        keeps = sorted({asked.keep_attention, asked.keep_attention or (is_long and sizes.can_keep_attention)})
        replays += starmap(Replay, product(offloads, keeps))
    return replays


def _choices(
    sizes: ShardSizes,
    workload: Workload,
    hardware: Hardware,
    zeros: Sequence[tuple[int, str]],
    replays: Sequence[Replay | None],
) -> Iterator[Choice]:
    dp_size = hardware.gpus // sizes.tp_size
    if workload.global_batch % dp_size:
        return
    rows = workload.global_batch // dp_size
    micro_batches = [each for each in divisors(rows) if each <= _MOST_ROWS]
    for (stage, offload), replay, micro_batch in product(zeros, replays, micro_batches):
        if stage == 3 and any(each.packed for each in (sizes, *sizes.frozen)):  # which cannot partition them
            continue
        if workload.generated_rows % (micro_batch * dp_size):
            continue
        if dp_size > 1 or stage == zeros[0][0] or offload != "none":  # one replica has nothing to partition
            layout = sizes.tp_size, dp_size, stage, micro_batch, rows // micro_batch
            yield Choice(*layout, replay is not None, offload, *(replay or PLAIN_REPLAY))
