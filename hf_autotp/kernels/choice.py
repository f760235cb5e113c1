"""Chooses between the fused kernels and their plain forms."""

import warnings
from functools import cache
from importlib import import_module
from typing import Any

import torch

from hf_autotp.kernels import plain


@cache
def kernels_for(device: torch.device) -> Any:
    """The module `fused` if it runs on `device`, or else `plain`."""
    if device.type != "cuda":
        return plain
    try:
        kernels = import_module("hf_autotp.kernels.fused")
        kernels.swiglu(*torch.ones(2, 1, 1, device=device))
    except Exception as error:  # no Triton, no C compiler, no Python headers, a GPU that is too old
        warnings.warn(f"hf_autotp runs without its fused kernels, since Triton failed: {error!r:.200}", stacklevel=2)
        return plain
    return kernels
