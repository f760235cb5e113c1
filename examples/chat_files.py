"""Reads chats or preference pairs from a JSONL file, and names the line that is wrong."""

import json
from io import StringIO
from pathlib import Path
from typing import Any

from datasets import Dataset
from text_files import ENCODING, read_text

ROLES = "system", "user", "assistant"


def read_conversations(file: str, *keys: str, encoding: str = ENCODING) -> Dataset:
    """Each line has a list of messages under each of `keys`. Other keys are dropped."""
    path, rows = Path(file).expanduser(), []
    try:
        lines = StringIO(read_text(path, encoding), newline=None)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from error
    for number, line in enumerate(lines, start=1):
        try:
            rows += [{key: _messages(_parse(line), key) for key in keys}] if line.strip() else []
        except ValueError as error:
            raise ValueError(f"{file}, line {number}: {error}") from error
    if len(rows) < 2:
        raise ValueError(f"{file} needs at least 2 rows, so that one can be held out.")
    return Dataset.from_list(rows)


def _parse(line: str) -> dict[str, Any]:
    try:
        return {**json.loads(line)}
    except (json.JSONDecodeError, TypeError) as error:
        raise ValueError(f"{line.strip()!r:.60} is not one whole JSON object. Put each on one line.") from error


def _messages(row: dict[str, Any], key: str) -> list[dict[str, str]]:
    messages = row.get(key)
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise ValueError(f'"{key}" must be a list of {{"role": ..., "content": "text"}}, and is {messages!r:.60}.')
    for message in messages:
        if message.get("role") not in ROLES:
            raise ValueError(f"the role {message.get('role')!r} is none of {', '.join(ROLES)}.")
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("content"), str)
