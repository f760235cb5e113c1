"""Measures this rank's rates: that of its matmuls, and those of collectives among its neighbours and between nodes."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from hf_autotp import _upstream

_MATRIX_SIDE = {"cpu": 512, "cuda": 8192}
_GATHERED_BYTES = {"cpu": 2**22, "cuda": 2**27}
_MATMULS = 200  # long enough for a GPU to settle at the clock that its power limit allows
_GATHERS = 5


def matmul_tflops(device: torch.device) -> float:
    side, dtype = _MATRIX_SIDE[device.type], torch.float32 if device.type == "cpu" else _half_type()
    left, right = torch.randn(2, side, side, dtype=dtype, device=device)
    return 2 * side**3 / _seconds_of(lambda: torch.mm(left, right), _MATMULS) / 1e12


def link_rate(groups: list[range], device: torch.device) -> float:
    """Returns the GB/s that this rank sends in an all-gather, while all `groups` run one. All ranks must call it."""
    group, _ = dist.new_subgroups_by_enumeration(list(map(list, groups)))
    ranks = len(groups[0])
    shard = torch.zeros(_GATHERED_BYTES[device.type] // ranks // 4096 * 1024, device=device)  # aligned, in fp32
    full = shard.repeat(ranks)
    seconds = _seconds_of(lambda: _upstream.all_gather_into(full, shard, group=group), _GATHERS)
    return (ranks - 1) * shard.nbytes / seconds / 1e9


def _half_type() -> torch.dtype:
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _seconds_of(operation: Callable[[], object], repeats: int) -> float:
    operation()  # the first sets up a communicator or a library
    get_accelerator().synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        operation()
    get_accelerator().synchronize()
    return (time.perf_counter() - start) / repeats
