"""Serves or stops a script's code that takes what a rank holds of a weight for all of it.

| A script's operation                   | In the loss          | Anywhere else                                    |
|----------------------------------------|----------------------|--------------------------------------------------|
| Treats each element of a shard alone   | Gets the full weight | Runs on the shard, and its result is watched too |
| Reads a shard in any other way         | Gets the full weight | Runs with a warning, and its result is marked    |
| Writes by index, or from such a result | Is refused           | Is refused                                       |
| Uses a weight that ZeRO-3 has emptied  | Is refused           | Is refused                                       |
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hf_autotp import _upstream
from hf_autotp.engine.operations import ALIASES, CONVERSIONS, calling_library, describes, is_elementwise, writes
from hf_autotp.engine.zero3 import set_partition
from hf_autotp.errors import RefusalError
from hf_autotp.overrides import LeftOutOfCopies
from hf_autotp.parallel.collectives import exchange
from hf_autotp.parallel.gradients import Division
from hf_autotp.parallel.intercepting import operation_name
from hf_autotp.parallel.layer import Sharding
from hf_autotp.parallel.vocabulary import GuardedParameter, guarded_result, refuse_direct_use

if TYPE_CHECKING:
    from hf_autotp.engine.watch import Watch

NOTE = "_autotp_note"  # the attribute that a watched tensor has its note in

_WAY_OUT = "Do that on all ranks inside `with hf_autotp.full_weights(model) as weights:`, which writes changes back."


@dataclass(frozen=True, eq=False)
class Note(LeftOutOfCopies):
    """What a watched tensor has to do with a weight."""

    watch: "Watch"
    weight: Tensor
    is_vocabulary: bool
    is_faithful: bool = True  # whether it is this rank's shard of what one process would have

    @property
    def name(self) -> str:
        return self.watch.names[self.weight]

    @property
    def division(self) -> Division | None:
        return self.watch.divisions.get(self.weight)

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.division, Sharding)


class Watched(Tensor):
    """A tensor that a script has made from what this rank holds of a weight."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _intercept(function, args, kwargs or {})

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(_plain(self))

    def __format__(self, spec: str) -> str:
        return format(_plain(self), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Files must not name this class."""
        if (note := _note_of(self)) is not None and is_part(self) and calling_library() is None:
            note.watch.warn_once(
                "pickle",
                f"The script stores one rank's part of {note.name}. For whole weights, call trainer.save_model or "
                "accelerator.get_state_dict on all ranks.",
            )
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()


class WatchedParameter(nn.Parameter, Watched):
    __torch_function__ = Watched.__torch_function__

    __repr__ = Watched.__repr__
    __reduce_ex__ = Watched.__reduce_ex__

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with _upstream.disable_torch_function():
            kind = GuardedParameter if vars(self)[NOTE].is_vocabulary else nn.Parameter
            return memo.setdefault(id(self), kind(self.data.clone(), self.requires_grad))


def is_part(tensor: Tensor) -> bool:
    """Tells whether a tensor is known to be a shard, or a weight that ZeRO-3 has emptied."""
    if (note := _note_of(tensor)) is None or not note.is_faithful:
        return False
    return note.is_sharded or (tensor.numel() == 0 and _upstream.is_partitioned(note.weight))


def require_full_loss(loss: Tensor) -> None:
    if (note := _note_of(loss)) is not None and note.is_sharded:
        raise RefusalError(
            f"The loss depends on a value that the script took from one rank's shard of {note.name}. Compute that "
            "term in compute_loss, or in a loop between the forward and the backward pass, where weights are whole."
        )


@torch.compiler.disable
def _intercept(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operation = operation_name(function)
    with _upstream.disable_torch_function():
        is_property = getattr(function, "__name__", "") in ("__get__", "__set__")
        takes_type = operation in ("to", "type_as") and _note_of(args[0]) is None  # of a weight, for another tensor
        if describes(operation, is_property) or takes_type or _upstream.is_in_backward():
            return function(*args, **kwargs)
        notes = {each: note for each in tree_leaves((args, kwargs)) if (note := _note_of(each)) is not None}
        if not notes:
            return function(*args, **kwargs)
        return _Operation(function, operation, notes).run(args, kwargs)


class _Operation:
    """One operation on watched tensors."""

    def __init__(self, function: Any, name: str, notes: dict[Tensor, Note]) -> None:
        self._function, self._name, self._notes = function, name, notes
        self._library = calling_library()
        self._note = next(iter(notes.values()))
        self._watch = self._note.watch
        self._served_operands: set[Tensor] = set()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._name == "grad":
            self._warn_of_gradient()
            return self._function(*args, **kwargs)
        if self._name == "data" and self._library in (None, "peft"):
            self._watch.has_lent_values = True
        is_vocabulary = any(note.is_vocabulary and tensor.ndim > 1 for tensor, note in self._notes.items())
        if is_vocabulary:
            refuse_direct_use(self._name, args)
        is_write = writes(self._name) or getattr(self._function, "__name__", "") == "__set__"
        target = tree_leaves(args[:1])[0] if is_write and args else kwargs.get("out")
        if self._library is None:
            self._refuse_empty(is_write)
        if _note_of(target) is None and self._name not in ALIASES and self._library not in ("deepspeed", "torch"):
            args, kwargs = tree_map_only(Watched, self._served, (args, kwargs))
        if self._library is None:
            result = self._run_for_script(args, kwargs, target)
        else:
            result = self._function(*args, **kwargs)
        return guarded_result(self._name, result) if is_vocabulary and self._library != "torch" else result

    def _served(self, tensor: Tensor) -> Tensor:
        """Returns the full weight in place of a shard in the loss, or any divided weight with its gradient's share."""
        note = self._notes.get(tensor)
        if note is None or not note.is_faithful or (division := note.division) is None:
            return tensor
        if note.is_sharded and self._library is None and any(each.watch.is_in_loss for each in self._notes.values()):
            division.group.barrier(f"gather {note.name[-60:]} for the loss")
        elif note.is_sharded or tensor is not note.weight or not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        self._served_operands.add(tensor)
        return exchange(tensor, division.gather, division.own_term)

    def _run_for_script(self, args: tuple[Any, ...], kwargs: dict[str, Any], target: Tensor | None) -> Any:
        left = [note for tensor, note in self._notes.items() if tensor not in self._served_operands]
        if not left:
            return self._function(*args, **kwargs)
        note = max(left, key=lambda each: (not each.is_faithful, each.is_sharded))
        misreads = note.is_sharded and not (is_elementwise(self._name) or _fills_by_mask(self._name, args))
        changed = _weight_behind(target)
        if changed is not None and (misreads or not note.is_faithful):
            self._watch.refuse(
                f"The script writes to {changed.name} by index, or with a value that it took from a shard of "
                f"{note.name}, but each rank holds only a part of that. {_WAY_OUT}"
            )
        elif misreads and note.is_faithful:
            self._watch.warn_once(
                "shard", f"The script's {self._name.strip('_')} of {note.name} covers one rank's shard. {_WAY_OUT}"
            )
        elif isinstance(sharding := note.division, Sharding) and note.is_faithful and _note_of(target) is not None:
            args = tuple(_own_part(each, sharding, note.weight) for each in args)
        result = self._call(args, kwargs, note)
        if changed is not None and _upstream.is_partitioned(changed.weight):
            set_partition(changed.weight, changed.weight)
        if target is not None or not (note.is_sharded or _upstream.is_partitioned(note.weight)):
            return result
        made = replace(note, is_faithful=note.is_faithful and not misreads)
        return tree_map_only(Tensor, lambda each: self._watched(each, made), result)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], note: Note) -> Any:
        try:
            return self._function(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            if note.is_sharded or _upstream.is_partitioned(note.weight):
                error.add_note(f"hf_autotp: each rank holds only a part of {note.name}. {_WAY_OUT}")
            raise

    def _watched(self, result: Tensor, note: Note) -> Tensor:
        is_own = not note.is_sharded and result.numel() > 0 and not _shares_memory(result, note.weight)
        if is_own or _note_of(result) is not None:  # the first is whole, and no write to it reaches the weight
            return result
        watched = result.as_subclass(Watched)
        vars(watched)[NOTE] = note
        return watched

    def _refuse_empty(self, is_write: bool) -> None:
        if (self._name in CONVERSIONS or self._name.endswith("_like")) and not is_write:
            return
        for tensor, note in self._notes.items():
            if tensor.numel() == 0 and _upstream.is_partitioned(note.weight):
                way_out = "Use ZeRO stage 1 or 2, or add the term's gradient inside hf_autotp.full_gradients."
                note.watch.refuse(
                    f"The script uses {note.name}, which is empty here, since ZeRO-3 gathers a weight only while its "
                    f"module runs. {way_out if note.watch.is_in_loss else _WAY_OUT}"
                )

    def _warn_of_gradient(self) -> None:
        clears = self._library == "torch" and self._watch.has_gradients
        if clears or (self._library is None and self._watch.is_training):
            self._watch.warn_once(
                "grad",
                f"The script uses {self._note.name}.grad, which under ZeRO is None or one rank's part. To read or "
                "change gradients, use `with hf_autotp.full_gradients(model) as gradients:` on all ranks, in "
                "on_pre_optimizer_step or before a loop's engine.step().",
            )


def _plain(tensor: Tensor) -> Tensor:
    with _upstream.disable_torch_function():
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(tensor.data, tensor.requires_grad)
        return tensor.as_subclass(Tensor)


def _note_of(value: object) -> Note | None:
    return vars(value).get(NOTE) if isinstance(value, Watched) else None


def _fills_by_mask(operation: str, args: tuple[Any, ...]) -> bool:
    """Tells an assignment such as `weight[weight.abs() < limit] = 0`, which treats each element alone."""
    if operation != "__setitem__" or (note := _note_of(mask := args[1])) is None:
        return False
    return note.is_faithful and mask.dtype == torch.bool and isinstance(args[2], int | float)


def _weight_behind(target: Tensor | None) -> Note | None:
    """Returns the note of `target`, if a write to that changes a weight."""
    note = _note_of(target)
    return note if target is not None and note is not None and _shares_memory(target, note.weight) else None


def _shares_memory(tensor: Tensor, weight: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr()


def _own_part(operand: Any, sharding: Sharding, weight: Tensor) -> Any:
    """Cuts an operand that has a value for each row or column of the full weight, such as a mask."""
    if not isinstance(operand, Tensor) or _note_of(operand) is not None:
        return operand
    dim = sharding.spec.dim - len(_upstream.shape_of(weight))  # from the end, as operands broadcast
    is_full = operand.ndim >= -dim and operand.size(dim) == sharding.spec.total
    return sharding.spec.along(dim).cut(operand, sharding.group.rank) if is_full else operand
