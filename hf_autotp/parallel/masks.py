"""Spares a forward pass its wait for the GPU.

transformers reads the mask or the positions there, to learn whether the rows are padded or packed. Meanwhile the host
cannot launch the next micro-batch's kernels beside the last one's backward pass. Often the host knows the answer.
"""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import Cache, masking_utils

from hf_autotp import _upstream
from hf_autotp._contract import Speedup, is_available
from hf_autotp.overrides import temporarily
from hf_autotp.parallel.hooks import Call, Hooks
from hf_autotp.sharding.families import is_stock

_all_ones = WeakTensorKeyDictionary()  # such masks, each with the number of changes that it had had by then


def note_padding(on_host: Any, on_device: Any) -> None:
    """Notes on the device's copy of a batch whether the host's has padding."""
    mask = on_host.get("attention_mask") if isinstance(on_host, Mapping) else None
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.all() and is_available(Speedup.PLAIN_ROWS):
        copy = on_device["attention_mask"]
        if not copy.is_inference():  # whose changes are not counted
            _all_ones[copy] = _upstream.version_of(copy)


def counts_own_positions(model: nn.Module) -> bool:
    """Tells whether a stack suits `PlainRows`: it has RoPE, and reads the padding only to make its masks."""
    names = set(inspect.unwrap(type(model).forward).__code__.co_names)
    return {"create_causal_mask", "rotary_emb", "arange"} <= names and names.isdisjoint({"cumsum", "pad_token_id"})


class PlainRows:
    """Hooks for a causal model that treats a mask of ones as no mask, and counts the positions unless given them."""

    def __init__(self, model: nn.Module, hooks: Hooks) -> None:
        self._unpacked = ExitStack()
        hooks.before(model, self.start, with_kwargs=True)
        hooks.after(model, self.close, always_call=True)

    @torch.compiler.disable
    def start(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        self._unpacked.close()  # an interrupt skips the other hook
        if not (torch.is_grad_enabled() and is_stock(model, "Model") and _has_plain_rows(args, kwargs)):
            return args, kwargs
        self._unpacked.enter_context(temporarily(masking_utils, find_packed_sequence_indices=_no_sequences))
        return args, {**kwargs, "attention_mask": None}

    @torch.compiler.disable
    def close(self, model: nn.Module, args: tuple[Any, ...], outputs: Any) -> None:
        self._unpacked.close()


def _has_plain_rows(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if len(args) > 1 or kwargs.get("position_ids") is not None or any(isinstance(v, Cache) for v in kwargs.values()):
        return False
    if (mask := kwargs.get("attention_mask")) is None:
        return True
    return isinstance(mask, Tensor) and mask in _all_ones and _all_ones[mask] == _upstream.version_of(mask)


def _no_sequences(position_ids: Tensor) -> None:
    return None
