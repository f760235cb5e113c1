"""Tells what the machine that this rank runs on has: its memory, its GPUs' speed and their links."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import pynvml
import torch

# Dense 16-bit TFLOP/s with sums in fp32, by the makers' data sheets. The first whose words a GPU's name has counts.
_PEAK_TFLOPS = {
    **{"GB300": 2500, "GB200": 2500, "B300": 2250, "B200": 2250},
    **{"H100 PCIe": 756, "H800 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835},
    **{"H100": 989, "H800": 989, "H200": 989, "GH200": 989, "H20": 148},
    **{"A100": 312, "A800": 312, "A40": 150, "A10": 125, "A6000": 155, "V100": 125},
    **{"L40S": 362, "L40": 181, "L4": 121, "RTX 5090": 210, "RTX 4090": 165, "RTX 3090": 71},
    **{"MI355X": 2500, "MI325X": 1307, "MI300X": 1307, "MI300A": 981},
}

OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, for cgroup versions 2 and 1: the files of the limit and the use, and how the page cache's lines start.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def known_tflops(device: torch.device) -> float | None:
    words = set(re.findall(r"\w+", torch.cuda.get_device_name(device) if device.type == "cuda" else ""))
    return next((tflops for gpu, tflops in _PEAK_TFLOPS.items() if words.issuperset(gpu.split())), None)


def lacks_fp8(device: torch.device) -> bool:
    """Tells whether a device is a GPU that cannot multiply in E4M3. A CPU can, slowly."""
    return device.type == "cuda" and (
        torch.version.hip is not None or torch.cuda.get_device_capability(device) < (8, 9)
    )


def device_bytes(device: torch.device, ranks_on_node: int) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return total_host_bytes() / ranks_on_node


def total_host_bytes() -> int:
    """Returns the host's memory, or the limit of this process's container or Slurm job if that is less."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits_and_uses())])


def free_host_bytes() -> int:
    """Returns the host memory that this process could still take, within that limit."""
    return min([psutil.virtual_memory().available, *(limit - use for limit, use in _limits_and_uses())])


def _limits_and_uses() -> Iterator[tuple[int, int]]:
    """Yields them for each of this process's cgroups that has a limit. The page cache is no use, since it gives way."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _MEMORY_FILES:
            continue
        limit_file, use_file, prefix = _MEMORY_FILES[controller]
        own = Path(group.lstrip("/"))
        for folder in (CGROUP_ROOT / controller / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # a group that is hidden from a container, or has the limit "max"
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield int((folder / limit_file).read_text()), int((folder / use_file).read_text()) - cached


@cache
def nvlink_reach(gpus: int) -> tuple[int, int]:
    """Returns in groups of how many NVLink joins this node's first `gpus`, and the first GPU's number of links."""
    try:
        pynvml.nvmlInit()
        uuids = (torch.cuda.get_device_properties(index).uuid for index in range(min(gpus, torch.cuda.device_count())))
        handles = [pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}") for uuid in uuids]
        links = sum(_is_active(handles[0], link) for link in range(pynvml.NVML_NVLINK_MAX_LINKS))
        if len(handles) < gpus:  # each rank sees only its own
            return gpus if links else 1, links
        return max(size for size in range(1, gpus + 1) if gpus % size == 0 and _are_joined(handles, size)), links
    except pynvml.NVMLError:
        return 1, 0


def _is_active(gpu: object, link: int) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetNvLinkState(gpu, link))
    except pynvml.NVMLError:  # it has fewer links
        return False


def _are_joined(gpus: Sequence[object], size: int) -> bool:
    """Tells whether NVLink joins each GPU to the first of its `size` neighbours."""
    pairs = ((gpus[index - index % size], gpu) for index, gpu in enumerate(gpus) if index % size)
    states = (pynvml.nvmlDeviceGetP2PStatus(*pair, pynvml.NVML_P2P_CAPS_INDEX_NVLINK) for pair in pairs)
    return all(state == pynvml.NVML_P2P_STATUS_OK for state in states)
