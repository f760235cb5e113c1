"""Finds the changes to the machines or the rows under which a job that does not fit would."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

from hf_autotp.planner.limits import MOST, MOST_GPUS
from hf_autotp.planner.machines import Hardware
from hf_autotp.planner.search import estimates_of
from hf_autotp.planner.sizes import ShardSizes
from hf_autotp.planner.terms import GIB, Workload

_DOUBLINGS = 10  # that a remedy may take


def any_fits(all_sizes: list[ShardSizes], workload: Workload, hardware: Hardware) -> bool:
    return any(each.fits for each in estimates_of(all_sizes, workload, hardware))


def remedies_for(all_sizes: list[ShardSizes], workload: Workload, hardware: Hardware) -> Iterator[str]:
    """Returns changes that would make the job fit. Each is enough on its own."""
    layouts = estimates_of(all_sizes, workload, hardware)
    least = min(each.memory.total for each in layouts if hardware.has_host_for(each.choice, each.required_host_bytes))
    yield f"GPUs of {ceil(Hardware.memory_for(least))} GiB"
    if offloading := [each.required_host_bytes for each in layouts if each.memory.total <= hardware.usable_bytes]:
        yield f"{ceil(min(offloading) / GIB)} GiB of host memory a node"
    factors = [2**power for power in range(1, _DOUBLINGS + 1)]
    for factor in factors:
        if factor * hardware.gpus > MOST_GPUS or factor * max(workload.global_batch, workload.generated_rows) > MOST:
            break
        larger = replace(hardware, gpus=factor * hardware.gpus, nodes=factor * hardware.nodes)
        method = workload.method._replace(generation_batch=factor * workload.generated_rows)
        if any_fits(all_sizes, replace(workload, global_batch=factor * workload.global_batch, method=method), larger):
            yield f"{larger.nodes} such nodes, at a global batch of {factor * workload.global_batch}"
            break
    lengths = (workload.seq_len // factor for factor in factors if factor <= workload.seq_len)
    for length in lengths:
        if any_fits(all_sizes, replace(workload, seq_len=length), hardware):
            yield f"rows of {length:,} tokens"
            break
