"""Loads DeepSpeed's shards, which are pickles, with only the classes and functions that data needs.

torch's `weights_only` has the same aim, but cannot fill a `defaultdict` or a `deque`, which a loop's state may hold.
"""

import dataclasses
import inspect
import pickle
import sys
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from hf_autotp.errors import RefusalError

_ALLOWED = {
    "_codecs": "encode",
    "argparse": "Namespace",
    "builtins": "bool bytearray bytes complex dict float frozenset int list range set slice str tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "deepspeed.runtime.fp16.loss_scaler": "DynamicLossScaler LossScaler",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.multiarray": "_reconstruct scalar",
    "pathlib": "Path PosixPath PurePosixPath",
    "pathlib._local": "Path PosixPath PurePosixPath",
    "torch": "Size Tensor device",
    "torch._tensor": "_rebuild_from_type_v2",
    "torch._utils": "_rebuild_parameter _rebuild_parameter_with_state _rebuild_tensor_v2 _rebuild_tensor_v3 "
    "_rebuild_wrapper_subclass",
    "torch.nn.parameter": "Parameter",
    "torch.serialization": "_get_layout",
    "types": "SimpleNamespace",
}
_PYTHON_2_NAMES = {"xrange": "range", "long": "int", "unicode": "str"}  # in protocol 2
_CALLED_BY_PICKLES = "__call__", "__del__", "__init__", "__post_init__", "__setstate__"


def load_shard(path: Path) -> dict[str, Any]:
    """Maps a shard into memory, or refuses one that asks for anything but data."""
    module = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
    return torch.load(path, map_location="cpu", pickle_module=module, weights_only=False, mmap=True)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "__builtin__":
            module, name = "builtins", _PYTHON_2_NAMES.get(name, name)
        if name in _ALLOWED.get(module, "").split():
            return super().find_class(module, name)
        found: Any = sys.modules.get(module)  # nothing is imported, since that runs code too
        for part in name.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if found is not None and _is_data(found):
            return found
        raise RefusalError(
            f"its shards ask for {module}.{name}, which could run any code while they are read. If you trust the "
            f"checkpoint, import that first and call torch.serialization.add_safe_globals([{name}])"
        )


def _is_data(found: Any) -> bool:
    if isinstance(found, torch.dtype) or any(found is each for each in torch.serialization.get_safe_globals()):
        return True
    if not isinstance(found, type):
        return False
    is_record = dataclasses.is_dataclass(found) or (issubclass(found, tuple) and hasattr(found, "_fields"))
    # A library's class may act when it is made or called. The script's own are its author's to trust.
    return issubclass(found, Enum) or (is_record and not _acts(found)) or not _is_installed(found)


def _acts(kind: type) -> bool:
    """Tells whether a pickle could run a method of the class that `dataclasses` has not made."""
    methods = (vars(base).get(name) for base in kind.__mro__ for name in _CALLED_BY_PICKLES)
    files = {each.__code__.co_filename for each in methods if inspect.isfunction(each)}
    return bool(files - {"<string>", dataclasses.__file__})


def _is_installed(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    is_ours = kind.__module__.startswith("hf_autotp")
    return is_standard or is_ours or (kind.__module__ != "__main__" and (not file or "-packages" in file))
