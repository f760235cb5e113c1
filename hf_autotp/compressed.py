"""A tensor that is held in a smaller form, and expanded for each operation that reads it.

Its views are compressed too. So where torch's autograd saves it, or its transpose, only the smaller form is kept.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hf_autotp import _upstream
from hf_autotp.errors import RefusalError

_aten = torch.ops.aten
_ADDS_ADAPTER = _aten.baddbmm.default  # to the experts' weights, as PEFT does at each call

UNCHANGEABLE = (
    "A 4-bit weight cannot be changed or trained. Name its layer in llm_int8_skip_modules to leave it as it is."
)


class Compressed(Tensor):
    decompress: Callable[[], Tensor]

    __torch_function__ = _upstream.no_torch_function

    def __new__(cls, like: Tensor, device: torch.device, decompress: Callable[[], Tensor]) -> "Compressed":
        """Makes a tensor with the shape, the strides and the type of `like`, which may be on the meta device."""
        _upstream.hide_from_compiler(cls)
        tensor = _upstream.tensor_without_storage(cls, like, device)
        tensor.decompress = decompress
        return tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decompress().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = Compressed(self, self.device, self.decompress)  # which may share what never changes
        vars(twin).update(vars(self))
        return twin

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Compressed({self.decompress()!r})"

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if operation is _aten.set_.source_Tensor and args[0] is args[1]:  # as torch's parametrizations do
            return args[0]
        if _upstream.changes_first_operand(operation) and isinstance(args[0], Compressed):
            raise RefusalError(UNCHANGEABLE)
        if operation is _aten.detach.default:  # as each parameter is, where a view would double the host's work
            return Compressed(args[0], args[0].device, args[0].decompress)
        run = partial(_run_expanded, operation, args, kwargs)
        if operation.is_view or operation is _ADDS_ADAPTER:
            like = operation(*tree_map_only(Tensor, _outline, args), **kwargs)
            if isinstance(like, Tensor):
                return Compressed(like, args[0].device, run)
        return run()


def expanded(tensor: Tensor) -> Tensor:
    return tensor.decompress() if isinstance(tensor, Compressed) else tensor


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _run_expanded(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Compressed, expanded, (args, kwargs))
    with torch.no_grad():  # autograd has recorded the operation already
        return operation(*args, **kwargs)
