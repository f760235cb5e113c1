"""Tells a script that has loaded the whole model on every rank what that cost, and how to avoid it."""

import warnings
from bisect import bisect
from pathlib import Path

from torch import nn

from hf_autotp import _upstream
from hf_autotp.deferred import is_unread

_WORTH_A_WARNING = 2**30  # bytes, for a model that did not come from files


def warn_of_whole_load(model: nn.Module, shares: int) -> None:
    """`shares` is the number of ranks that the weights are about to be divided among."""
    total = sum(_upstream.shape_of(parameter).numel() * parameter.itemsize for parameter in model.parameters())
    held = _private_bytes(model)
    is_from_files = bool(getattr(model, "name_or_path", None))
    if shares > 1 and held > total / 2 and (is_from_files or held > _WORTH_A_WARNING):
        warnings.warn(
            f"Each rank held {_in_units(held)} of whole weights, of which it needs {_in_units(total / shares)}. To "
            "load only that part, make the arguments first, and get the model with hf_autotp.load_model(name, args) "
            "in place of from_pretrained or from_config. Give it the dtype, and do not cast or move the model.",
            stacklevel=2,
        )


def _private_bytes(model: nn.Module) -> int:
    """Weights that are mapped from a file cost nothing: ranks share those pages, and the system can drop them."""
    edges = _file_mappings()
    held = (p for p in model.parameters() if not (is_unread(p) or _upstream.is_partitioned(p)))
    return sum(p.nbytes for p in held if not p.is_cpu or bisect(edges, p.data_ptr()) % 2 == 0)


def _file_mappings() -> list[int]:
    """The addresses at which each starts and ends, in order. Only Linux tells."""
    table = Path("/proc/self/maps")
    rows = (line.split() for line in (table.read_text(errors="replace").splitlines() if table.exists() else ()))
    return [int(edge, 16) for span, _, _, _, inode, *_ in rows if inode != "0" for edge in span.split("-")]


def _in_units(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.2f} MiB"
