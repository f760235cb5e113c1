"""Reads a config from a dict, a path or inline text into plain data, taking files as editors save them."""

import base64
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import hjson

from hf_autotp.errors import RefusalError

MAX_BYTES = 1_000_000
MAX_DEPTH = 20

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]


class Entries(dict[Any, Any]):
    """A parsed object that remembers its repeated keys, which a dict would drop in silence."""

    def __init__(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        self.repeated: list[Any] = []
        for key, value in pairs:
            if key in self:
                self.repeated.append(key)
            self[key] = value


def load(source: ConfigSource) -> Any:
    """Returns the data of a config, not yet checked against DeepSpeed's keys."""
    if isinstance(source, Mapping):
        data: Any = source
    elif isinstance(source, str | os.PathLike):
        data = _parse(_inline_text(source) or read_text(Path(source).expanduser()))
    else:
        raise RefusalError(f"it is a {type(source).__name__}. Give a dict, or the path of a JSON file.")
    check_depth(data)
    return data


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RefusalError(
            f"{path.absolute()} cannot be read: {error.strerror}. Give the path of a JSON file that every node has."
        ) from None
    if len(content) > MAX_BYTES:
        raise RefusalError("it is over 1 MB, so it is not a config. Check the path.")
    # Only comments and labels hold other than ASCII, so a byte in an older encoding need not stop the run.
    return content.decode(json.detect_encoding(content), errors="replace")


def check_depth(data: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise _too_deep()
    if isinstance(data, Mapping | list | tuple):
        for child in data.values() if isinstance(data, Mapping) else data:
            check_depth(child, depth + 1)


def _inline_text(source: str | os.PathLike[str]) -> str | None:
    """Returns a config that was given as text: transformers takes JSON itself, and DeepSpeed's launcher base64."""
    if not isinstance(source, str):
        return None
    text = source
    with suppress(ValueError):
        if (decoded := base64.b64decode(source, b"-_", validate=True).decode()).startswith("{"):
            text = decoded
    return text if text.lstrip().startswith("{") else None


def _parse(text: str) -> Any:
    # Text copied from a web page or a word processor brings these along.
    text = text.translate(str.maketrans("\u201c\u201d\u00a0", '"" ', "\u200b\ufeff"))
    try:
        data = hjson.loads(text, object_pairs_hook=Entries)
    except hjson.HjsonDecodeError as error:
        raise RefusalError(
            f"it is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. Check the quotes, commas "
            "and braces before that place."
        ) from None
    except RecursionError:
        raise _too_deep() from None
    except (IndexError, OverflowError):  # hjson reads past the end of some texts that stop short
        raise RefusalError("it is not valid JSON. Check that the file is complete.") from None
    if not data and "{" not in text:
        raise RefusalError("it is empty. Write the config into it, or leave it out and set autotp_size alone.")
    return data


def _too_deep() -> RefusalError:
    return RefusalError(f"it is nested more than {MAX_DEPTH} levels deep, so it is not a config. Check the path.")
