"""What this rank can tell of the machine that it runs on."""

import subprocess
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

# Dense 16-bit TFLOP/s. The first name that the GPU's name contains counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}

OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, for cgroup versions 2 and 1: the files of the limit and the use, and how the page cache's lines start.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def known_tflops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((tflops for gpu, tflops in _PEAK_TFLOPS.items() if gpu in name), None)


def lacks_fp8(device: torch.device) -> bool:
    """Tells whether a device is a GPU that cannot multiply in E4M3. A CPU can, slowly."""
    return device.type == "cuda" and (
        torch.version.hip is not None or torch.cuda.get_device_capability(device) < (8, 9)
    )


def device_bytes(device: torch.device, ranks_on_node: int) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total / ranks_on_node


def free_host_bytes() -> int:
    """Returns the host memory that this process could still take, within the limit of its container or Slurm job."""
    return min([psutil.virtual_memory().available, *_free_in_cgroups()])


def _free_in_cgroups() -> Iterator[int]:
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
                yield int((folder / limit_file).read_text()) - int((folder / use_file).read_text()) + cached


@cache
def has_nvlink() -> bool:
    try:
        return "GB/s" in subprocess.check_output(["nvidia-smi", "nvlink", "--status"], text=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return False
