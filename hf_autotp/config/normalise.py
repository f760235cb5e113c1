"""Gives each key one spelling and each value its type, or refuses with the key and its likely fix."""

import re
import warnings
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from hf_autotp import _upstream
from hf_autotp.config.schema import SCHEMA, SYNONYMS, Section, all_paths, join
from hf_autotp.errors import RefusalError

Config = dict[str, Any]

TP_SIZE = "tensor_parallel.autotp_size"

# transformers works these out from the model or the arguments. Any other "auto" means the same as no value.
_KEEPS_AUTO = re.compile(
    r"zero_optimization\.(reduce_bucket_size|stage3_prefetch_bucket_size|stage3_param_persistence_threshold)"
    r"|(optimizer|scheduler)\.params\..*"
)
# Usually a formula's result, such as 0.9 x hidden size squared.
_MAY_BE_FRACTIONAL = re.compile(r"zero_optimization\..*(bucket_size|_threshold|_parameters|_distance|sub_group_size)")
_LOOKS_LIKE_TP_SIZE = re.compile(r"(auto_?)?tp(_size|_degree)?|tensor_(model_)?parallel(_size|_degree)")
_NUMBER = re.compile(r"[-+]?(\d{1,30}(_\d{3})*\.?\d*|\.\d+)(e[-+]?\d{1,2})?")
# Names from DeepSpeed's source that published configs have, though it reads no such section.
_IGNORED_SECTIONS = {
    "comms_config": "Its settings belong in comms_logger.",
    "monitor_config": "Its tensorboard, wandb, comet and csv_monitor sections belong at the top level.",
}
_GATHER_FLAG = "zero_optimization.stage3_gather_16bit_weights_on_model_save"


def normalise(data: Any) -> Config:
    config = _section(data, SCHEMA, "")
    _modernise_offload(config.get("zero_optimization", {}))
    return config


def _section(data: Any, schema: Section, path: str) -> Config:
    if isinstance(switch := _literal(data), bool) and ("enabled" in schema or "stage" in schema):
        data = {"enabled": switch} if "enabled" in schema else {"stage": int(switch)}
    if not isinstance(data, Mapping):
        example = "autotp_size" if path == "tensor_parallel" else next(iter(schema))
        raise RefusalError(f'{path or "it"} must be a section such as {{"{example}": ...}}, not {data!r:.60}.')
    section: Config = {}
    for spelling, raw in _entries(data, path):
        key = SYNONYMS.get((path, spelling), spelling)
        if not path and key in _IGNORED_SECTIONS:
            warnings.warn(f"DeepSpeed ignores {key} in its config. {_IGNORED_SECTIONS[key]}", stacklevel=2)
            continue
        if key not in schema or (key == "tp_size" and path.startswith("tensor_parallel")):
            raise RefusalError(_explain_unknown(key, schema, path))
        if (value := _value(raw, schema[key], join(path, key))) is None:
            continue
        if join(path, key) == _GATHER_FLAG:  # save_model ignores it, so its spellings need not agree
            value = value or section.get(key, False)
        elif section.get(key, value) != value:
            raise RefusalError(f"{join(path, key)} is given under two names, with different values. Keep one.")
        section[key] = value
    return section


def _entries(data: Mapping[Any, Any], path: str) -> Iterator[tuple[str, Any]]:
    """Returns the entries under lower-case keys. Keys such as "_comment" are how people write comments in JSON."""
    seen = set()
    for typed, value in data.items():
        key = str(typed).strip().lower()
        if key.startswith(("_", "//", "#", "$")) or key in ("comment", "comments"):
            continue
        if (key := key.replace("-", "_")) in seen or typed in getattr(data, "repeated", ()):
            raise RefusalError(f"{join(path, key)} is given twice. Keep one.")
        seen.add(key)
        yield key, value


def _value(raw: Any, kind: Any, path: str) -> Any:
    """Returns the typed value, or None if the key is as good as absent."""
    value = _literal(raw)
    if value is None:
        return None
    if value == "auto" and path != TP_SIZE:
        return "auto" if _KEEPS_AUTO.fullmatch(path) else None
    if isinstance(kind, dict):
        return _section(raw, kind, path)
    if kind is dict and isinstance(raw, Mapping):
        return _free(raw, path)
    if isinstance(value, float) and _MAY_BE_FRACTIONAL.fullmatch(path) and abs(value) < float("inf"):
        value = int(value)
    # The second candidate is for text that looks like a number, the third for names such as "CPU".
    adapter, problem = _adapter(kind), ""
    for candidate in [value, raw, raw.strip().lower()] if isinstance(raw, str) else [value]:
        try:
            typed = adapter.validate_python(candidate)
        except ValidationError as error:
            problem = problem or error.errors()[0]["msg"].removeprefix("Input ")
            continue
        if isinstance(value, bool) and isinstance(typed, int | float) and not isinstance(typed, bool):
            problem = "should be a number"
            break
        return getattr(typed, "value", typed)
    raise RefusalError(f"{path} is {raw!r:.60}, but it {problem}.")


def _free(raw: Any, path: str) -> Any:
    """Cleans a section whose keys only DeepSpeed knows."""
    if isinstance(raw, list | tuple):
        return [_free(item, path) for item in raw]
    if not isinstance(raw, Mapping):
        return _literal(raw)
    section = {key: _free(value, join(path, key)) for key, value in _entries(raw, path)}
    for key in section:
        if key == "tensor_parallel" or _LOOKS_LIKE_TP_SIZE.fullmatch(key):
            raise RefusalError(_explain_unknown(key, {}, path))
    return section


def _literal(raw: Any) -> Any:
    """Returns the number, switch or "auto" that a quoted value stands for."""
    if not isinstance(raw, str):
        return raw
    # hjson reads an unquoted word, such as Python's True, up to the end of its line.
    text = raw.strip().removesuffix(",").lower()
    if _NUMBER.fullmatch(text):
        return float(text) if "." in text or "e" in text else int(text)
    return {"true": True, "false": False, "null": None, "auto": "auto"}.get(text, raw)


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _explain_unknown(key: str, schema: Section, path: str) -> str:
    where = join(path, key)
    if removal := _upstream.removed_config_keys().get(where):
        return f"{where} is gone from DeepSpeed, so delete it. {removal}"
    if _LOOKS_LIKE_TP_SIZE.fullmatch(key) or key == "tensor_parallel":
        return f'{where} does not set the TP size. Write "tensor_parallel": {{"autotp_size": N}} at the top level.'
    homes = [home for home in all_paths() if home.rpartition(".")[2] == key or home == key]
    if homes:
        return f"{where} is in the wrong place. Move it to {' or '.join(homes[:3])}."
    if close := get_close_matches(key, schema, n=1):
        return f"{where} is not a DeepSpeed key. Did you mean {join(path, close[0])}?"
    return f"{where} is not a DeepSpeed key. Correct it or delete it."


def _modernise_offload(zero: Config) -> None:
    """Rewrites the old offload switches, which DeepSpeed still reads but accelerate and transformers do not."""
    pinned = zero.pop("cpu_offload_use_pin_memory", None)
    for old, new in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
        if old not in zero:
            continue
        device = "cpu" if zero.pop(old) else "none"
        if zero.setdefault(new, {}).setdefault("device", device) != device:
            raise RefusalError(f"zero_optimization.{old} contradicts zero_optimization.{new}.device. Keep the latter.")
        if pinned is not None:
            zero[new].setdefault("pin_memory", pinned)
