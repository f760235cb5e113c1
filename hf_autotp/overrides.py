"""Changes what another library does for one call or one model, and leaves the library as it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import CellType, FunctionType
from typing import Any


@contextmanager
def temporarily(owner: object, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes}
    inherited = attributes.keys() - vars(owner).keys()
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            if name in inherited and name in vars(owner):
                delattr(owner, name)  # a bound method that was put back would tie the object to itself
            else:
                setattr(owner, name, value)


@contextmanager
def shadowed(module: object, **tensors: Any) -> Iterator[None]:
    """Has a torch module's code find `tensors` in place of its parameters, which it would not let us set."""
    vars(module).update(tensors)
    try:
        yield
    finally:
        for name in tensors:
            del vars(module)[name]


def with_globals(function: Any, **names: Any) -> FunctionType:
    """Returns a copy of `function` that finds `names` in place of its module's."""
    return _copy_of(function, function.__globals__ | names, function.__closure__)


def with_inner_globals(function: Any, **names: Any) -> FunctionType:
    """Applies `with_globals` to the function behind the decorators, and keeps each that holds it in its closure."""
    if (inner := getattr(function, "__wrapped__", None)) is None:
        return with_globals(function, **names)
    changed, cells = with_inner_globals(inner, **names), getattr(function, "__closure__", None) or ()
    if not any(cell.cell_contents is inner for cell in cells):
        return changed
    closure = tuple(CellType(changed) if cell.cell_contents is inner else cell for cell in cells)
    twin = _copy_of(function, function.__globals__, closure)
    vars(twin)["__wrapped__"] = changed
    return twin


def _copy_of(function: Any, names: dict[str, Any], closure: tuple[CellType, ...] | None) -> FunctionType:
    code = function.__code__.replace()  # torch.compile ties each code object to one set of globals
    twin = FunctionType(code, names, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))  # its signature
    return twin


class LeftOutOfCopies:
    """A base for what we store on another library's object. A pickle or a deep copy of that object holds None instead.

    What is stored has process groups, which belong to one process.
    """

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()
