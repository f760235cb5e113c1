"""What this rank can tell of the machine that it runs on."""

import subprocess
from functools import cache

import psutil
import torch

# Dense 16-bit TFLOP/s. The first name that the GPU's name contains counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}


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


@cache
def has_nvlink() -> bool:
    try:
        return "GB/s" in subprocess.check_output(["nvidia-smi", "nvlink", "--status"], text=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return False
