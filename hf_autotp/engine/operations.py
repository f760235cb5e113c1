"""Sorts torch's operations by what they would make of a shard, and tells whose code has asked for one."""

import inspect
from functools import cache

import torch

_DESCRIPTIONS = """__hash__ __len__ _has_compatible_shallow_copy_type data_ptr dim element_size get_device is_complex
    is_contiguous is_floating_point is_inference ndimension nelement new_empty new_full new_ones new_tensor new_zeros
    numel register_hook register_post_accumulate_grad_hook requires_grad_ retain_grad size storage_offset stride
    untyped_storage"""
_PROPERTIES_WITH_VALUES = {"H", "T", "data", "grad", "imag", "mH", "mT", "real"}
ALIASES = frozenset({"data", "detach"})
CONVERSIONS = ALIASES | {"bfloat16", "clone", "contiguous", "cpu", "cuda", "double", "float", "half", "to", "type"}

_ALSO_ELEMENTWISE = {"and", "copy", "fill", "invert", "normal", "or", "truediv", "type_as", "uniform", "where", "zero"}
_ALSO_REDUCTIONS = {"max", "min"}
_LIBRARIES = {"accelerate", "bitsandbytes", "deepspeed", "hf_autotp", "liger_kernel", "peft", "transformers", "trl"}
_GO_BETWEENS = "torch.", "copy", "contextlib", "hf_autotp.engine.watch", __name__


@cache
def describes(operation: str, is_property: bool) -> bool:
    """Tells whether an operation has nothing to do with a tensor's values."""
    return operation not in _PROPERTIES_WITH_VALUES if is_property else operation in _DESCRIPTIONS.split()


@cache
def writes(operation: str) -> bool:
    """Tells whether an operation changes its first operand."""
    if operation.startswith("__"):
        return operation == "__setitem__" or (operation.startswith("__i") and is_elementwise(f"__{operation[3:]}"))
    return operation.endswith("_")


@cache
def is_elementwise(operation: str) -> bool:
    """Tells whether an operation gives a shard of its full result when it is given shards."""
    name = operation.removeprefix("_foreach_").strip("_")
    if name in CONVERSIONS or name in _ALSO_ELEMENTWISE or name.endswith("_like"):
        return True
    if operation.startswith(("__i", "__r")) and is_elementwise(name[1:]):  # as __iadd__ and __rsub__
        return True
    if name in _ALSO_REDUCTIONS or (packet := getattr(torch.ops.aten, name, None)) is None:
        return False
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def calling_library() -> str | None:
    """Returns the library whose code has asked for the running operation, or None if that is a script's."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_GO_BETWEENS):
        if frame.f_code.co_name in ("zero_grad", "_apply"):  # a module's own housekeeping
            return "torch"
        frame = frame.f_back
    package = "" if frame is None else frame.f_globals.get("__name__", "").partition(".")[0]
    return package if package in _LIBRARIES else None


def is_library_code(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in (*_LIBRARIES, "torch")
