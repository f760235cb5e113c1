"""A tensor whose values are not made until they are needed, so that a full model can exist at no cost in memory.

To a script, to PEFT and to transformers it is an ordinary tensor: the first operation that needs its
values loads them, and it then becomes a plain tensor. Until then, `Values.read` gives any part without keeping it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hf_autotp import _upstream

HOST = torch.device("cpu")

_NEED_NO_VALUES = {"__get__", "__set__", "__hash__", "__len__", "dim", "element_size", "is_complex", "ndimension"}
_NEED_NO_VALUES |= {"is_floating_point", "nelement", "numel", "register_hook", "requires_grad_", "size"}
_NEED_NO_VALUES |= {"_has_compatible_shallow_copy_type"}  # which `Module.to` asks
_CASTS = {"to", "float", "half", "bfloat16"}
_VIEWS = {"H", "T", "imag", "mH", "mT", "real"}  # properties, unlike those of `__get__` that only describe


@dataclass
class Values:
    """The values of a deferred tensor, which its detached aliases share, so that a change through one shows in all."""

    source: Callable[[], Tensor]  # of any type, on any device. It may be a file mapped into memory.
    dtype: torch.dtype
    seed: int | None = None  # of random values
    loaded: Tensor | None = None
    device: torch.device = HOST  # on which the tensor seems to be

    def read(self, device: torch.device | None = None, part: Callable[[Tensor], Tensor] = lambda full: full) -> Tensor:
        """Returns a copy of the caller's own. The part is chosen before the cast, so nothing else is ever made."""
        full = self.source() if self.loaded is None else self.loaded
        return part(full.detach()).to(
            device or self.device, self.dtype, copy=True, memory_format=torch.contiguous_format
        )

    def read_into(self, out: Tensor, part: Callable[[Tensor], Tensor]) -> None:
        values = part((self.source() if self.loaded is None else self.loaded).detach())
        out.copy_(values if out.dtype == self.dtype else values.to(out.device, self.dtype))

    def load(self) -> Tensor:
        if self.loaded is None:
            self.loaded = self.read()
        return self.loaded


class Deferred(Tensor):
    promised: Values

    @staticmethod
    def of(shape: Sequence[int], values: Values) -> "Deferred":
        tensor: Any = Tensor._make_subclass(Deferred, placeholder(shape, values.dtype, values.device))
        tensor.promised = values
        return tensor

    def become(self, data: Tensor) -> None:
        """Makes this a plain tensor or parameter, with `data` in place of what it stood for."""
        self.__class__ = nn.Parameter if vars(self).pop("_is_param", False) else Tensor  # type: ignore[assignment]
        del self.promised
        self.data = data

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        loaded = self.promised.loaded
        twin = Deferred.of(self.shape, replace(self.promised, loaded=None if loaded is None else loaded.clone()))
        return nn.Parameter(twin, self.requires_grad) if isinstance(self, nn.Parameter) else twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _loaded(self).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        attribute = function.__self__.__name__ if name in ("__get__", "__set__") else None
        if name == "detach" or (name, attribute) == ("__get__", "data"):
            return Deferred.of(args[0].shape, args[0].promised)
        if (name, attribute) == ("__set__", "data") and isinstance(args[0], Deferred):
            return _set_data(*args)
        is_cast = name in _CASTS and type(args[0]) is Deferred and is_unread(args[0])
        if is_cast and (dtype := _type_after(function, args, kwargs)) is not None:
            return _cast(args[0], dtype)
        if name in _NEED_NO_VALUES and attribute not in (*_VIEWS, "data"):
            with _upstream.disable_torch_function():
                return function(*args, **kwargs)
        # transformers compares tied weights that a file holds twice, which is no reason to keep them.
        args, kwargs = tree_map_only(Deferred, values_of if name == "equal" else _loaded, (args, kwargs))
        return function(*args, **kwargs)


def _set_data(tensor: Deferred, data: Any) -> None:
    if type(tensor) is not Deferred or not is_unread(data):
        tensor.become(_loaded(data))
        return
    tensor.promised = data.promised
    with _upstream.disable_torch_function():
        tensor.data = placeholder(data.shape, data.dtype, data.device)


def _type_after(cast: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> torch.dtype | None:
    """Returns the type that a call casts to, or None if it also moves or copies the tensor, or needs a gradient."""
    tensor, *others = args
    if (tensor.requires_grad and torch.is_grad_enabled()) or any(isinstance(each, Tensor) for each in others):
        return None
    before = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    after = cast(before, *others, **kwargs)
    only_casts = after is before or (after.dtype != before.dtype and after.device == before.device)
    return after.dtype if only_casts and "memory_format" not in kwargs else None


def _cast(tensor: Deferred, dtype: torch.dtype) -> Deferred:
    if dtype == tensor.dtype:
        return tensor
    before = tensor.promised

    def source() -> Tensor:
        full = before.source()
        keeps_values = full.dtype == before.dtype or (full.itemsize == 2 and before.dtype == torch.float32)
        return full if keeps_values else full.to(before.dtype)

    return Deferred.of(tensor.shape, Values(source, dtype, before.seed, device=before.device))


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device = HOST) -> Tensor:
    """Returns a tensor that takes the memory of one number. That is NaN, so that a read by mistake is noticed."""
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(tuple(shape))


def is_unread(tensor: Tensor) -> bool:
    return isinstance(tensor, Deferred) and tensor.promised.loaded is None


def values_of(tensor: Tensor) -> Tensor:
    """Returns the values, detached, for one use. A deferred tensor stays deferred."""
    return tensor.promised.read() if isinstance(tensor, Deferred) else tensor.detach()


def _loaded(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Deferred):
        tensor.become(tensor.promised.load())
    return tensor
