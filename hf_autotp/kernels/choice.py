"""Chooses between the fused kernels and their plain forms."""

import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor

from hf_autotp.kernels import plain
from hf_autotp.kernels.routes import Routes
from hf_autotp.kernels.variants import Activation


class Kernels(Protocol):
    """The functions that both plain.py, which documents them, and fused/ have."""

    rotate: Callable[..., Tensor]
    glu: Callable[..., Tensor]
    glu_backward: Callable[..., tuple[Tensor, Tensor]]
    scaled_glu_backward: Callable[..., tuple[Tensor, Tensor, Tensor]]
    norm: Callable[..., tuple[Tensor, Tensor]]
    norm_dot: Callable[..., Tensor]
    norm_backward: Callable[..., tuple[Tensor, Tensor]]
    tally_routes: Callable[..., Tensor]
    list_routes: Callable[..., Routes]
    sum_rows: Callable[..., Tensor]
    summary: Callable[..., Tensor]
    logit_gradient: Callable[..., Tensor]
    divergence_sums: Callable[..., Tensor]
    divergence_gradient: Callable[..., Tensor]
    to_fp8: Callable[..., Tensor]
    norm_with_fp8: Callable[..., tuple[Tensor, Tensor, Tensor]]
    glu_in_fp8: Callable[..., Tensor]
    glu_backward_in_fp8: Callable[..., tuple[Tensor, Tensor]]
    transposed_fp8: Callable[..., Tensor]


@cache
def kernels_for(device: torch.device) -> Kernels:
    """Returns the module `fused` if it runs on `device`, or else `plain`."""
    if device.type != "cuda":
        return cast(Kernels, plain)
    try:
        kernels = cast(Kernels, import_module("hf_autotp.kernels.fused"))
        for gate, up in torch.arange(32.0, device=device).view(2, 2, 1, 8) / 16:  # the second launch is `Launcher`'s
            results = (each.glu(gate, up, Activation.SILU) for each in (kernels, plain))
            torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)
    except Exception as error:  # no Triton, no C compiler, no Python headers, a GPU that is too old
        warnings.warn(f"hf_autotp runs without its fused kernels, since Triton failed: {error!r:.200}", stacklevel=2)
        return cast(Kernels, plain)
    return kernels
