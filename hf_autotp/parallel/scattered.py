"""Hidden states that have the shape of all tokens, while each rank holds only its own.

On a long row, transformers' code is given these after the embedding, before attention and after the final norm. It
mostly reads only their shape, and hands them on to a layer of ours. Any other operation gathers them, and so gets its
true result.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hf_autotp import _upstream
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_gather_tokens, exchange, own_tokens, reduce_scatter_tokens
from hf_autotp.parallel.intercepting import METADATA, RESHAPES, operation_name, picks_tokens

_LIKE = {"new_empty", "new_full", "new_ones", "new_zeros"}

View = Callable[[Tensor], Tensor]  # picks and arranges tokens, whatever their number of features


@dataclass
class _Origin:
    """The tokens that some scattered tensors are views of."""

    shard: Tensor  # [1, T/n, H]
    shape: Sequence[int]  # of the full tensor
    group: Group
    feeds_shards: bool  # so that each rank has only a term of the gradient
    full: Tensor | None = None

    def gather(self) -> Tensor:
        if self.full is None:
            self.group.barrier("gather the hidden states of a long row")
            with torch.set_grad_enabled(self.shard.requires_grad):
                gather = partial(all_gather_tokens, shape=self.shape, group=self.group)
                self.full = exchange(self.shard, gather, self.to_shard)
        return self.full

    @property
    def to_shard(self) -> Callable[[Tensor], Tensor]:
        """Returns the function from the full tensor's gradient to the shard's."""
        return partial(reduce_scatter_tokens if self.feeds_shards else own_tokens, group=self.group)


class Scattered(Tensor):
    origin: _Origin
    pick: View
    places: Tensor  # each token's number among all T, in this tensor's shape without the features
    gathered: Tensor | None

    @classmethod
    def of(cls, shard: Tensor, shape: Sequence[int], group: Group, feeds_shards: bool = False) -> "Scattered":
        _upstream.hide_from_compiler(cls)
        return cls._derive(_Origin(shard, shape, group, feeds_shards), lambda full: full)

    @classmethod
    def _derive(cls, origin: _Origin, pick: View) -> "Scattered":
        *rows, width = origin.shape
        places = pick(torch.arange(prod(rows), device=origin.shard.device).view(*rows, 1))[..., 0]
        # Only a custom autograd function can send this a gradient. It has no memory.
        outline = exchange(
            origin.shard,
            lambda shard: shard.new_full((), torch.nan).expand(*places.shape, width),
            partial(_shard_gradient, places, prod(rows), origin.to_shard),
        )
        tensor = outline.as_subclass(cls)
        tensor.origin, tensor.pick, tensor.places, tensor.gathered = origin, pick, places, None
        return tensor

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(function), kwargs or {}
        first, *others = args or [None]
        if is_scattered(first):
            if name in METADATA or name in _LIKE:
                with _upstream.disable_torch_function():
                    return function(*args, **kwargs)
            if (result := first._after(name, others, kwargs)) is not None:
                return result
        args, kwargs = tree_map_only(cls, whole, (args, kwargs))
        return function(*args, **kwargs)

    def _after(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> "Scattered | None":
        """Returns an operation's result if the ranks can each work that out alone, or else None."""
        origin, pick = self.origin, self.pick
        if any(isinstance(each, Scattered) for each in args):
            return None
        if name == "requires_grad_" and all([*args, *kwargs.values()]):  # as checkpointing asks of a frozen embedding
            origin.shard.requires_grad_()
            with _upstream.disable_torch_function():
                self.requires_grad_()
            return self
        if name == "dropout":
            return self if kwargs.get("p") == 0 or kwargs.get("training") is False else None
        if name == "to":
            result = origin.shard.new_empty(0).to(*args, **kwargs)
            is_same = (result.dtype, result.device) == (self.dtype, self.device) and not kwargs.get("copy")
            return self if is_same else None
        if name in RESHAPES:
            result = getattr(torch.empty(self.shape, dtype=self.dtype, device="meta"), name)(*args, **kwargs)
            *rows, width = result.shape
            is_by_token = (width, result.dtype) == (self.size(-1), self.dtype)
            return self._derive(origin, lambda full: pick(full).reshape(*rows, full.size(-1))) if is_by_token else None
        if kwargs or len(args) != 1:
            return None
        (operand,) = args
        if name in ("mul", "__rmul__", "div") and isinstance(operand, int | float):
            shard = origin.shard / operand if name == "div" else origin.shard * operand
            return self._derive(replace(origin, shard=shard), pick)
        if name == "__getitem__" and picks_tokens(operand, self.ndim) and _picks_each_once(operand):
            is_view = not isinstance(operand, Tensor)  # which is to see a change in place of the others
            return self._derive(origin if is_view else replace(origin), lambda full: pick(full)[operand])
        return None


def is_scattered(tensor: Any) -> bool:
    """Tells whether a tensor's values are still those of its origin's shards."""
    return isinstance(tensor, Scattered) and tensor.origin.full is None


def shard_of(tensor: Any, group: Group) -> Tensor | None:
    """Returns this rank's tokens of a tensor that is still scattered as it was made, or else None."""
    is_as_made = is_scattered(tensor) and tensor.shape == tuple(tensor.origin.shape) and tensor.origin.group == group
    return tensor.origin.shard if is_as_made else None


def whole(tensor: Tensor) -> Tensor:
    """Returns a scattered tensor's values, and any other as it is. All ranks of the TP group must call it."""
    if not isinstance(tensor, Scattered):
        return tensor
    if tensor.gathered is None:
        full = tensor.origin.gather()
        with torch.set_grad_enabled(full.requires_grad):
            tensor.gathered = tensor.pick(full)
    return tensor.gathered


def _picks_each_once(index: Any) -> bool:
    if isinstance(index, Tensor):
        return index.dtype == torch.bool
    return all(isinstance(part, slice | EllipsisType) for part in (index if isinstance(index, tuple) else [index]))


def _shard_gradient(places: Tensor, tokens: int, to_shard: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
    full = gradient.new_zeros(tokens, gradient.size(-1))
    full[places] = gradient
    return to_shard(full)


_goes_to_head = ContextVar("goes_to_head", default=False)


@contextmanager
def feeding_head() -> Iterator[None]:
    """Marks calls whose last hidden states only a library's code reads, on all ranks, on their way to our head."""
    token = _goes_to_head.set(True)
    try:
        yield
    finally:
        _goes_to_head.reset(token)


def is_feeding_head() -> bool:
    return _goes_to_head.get()
