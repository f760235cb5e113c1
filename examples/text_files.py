"""Reads a user's text, JSONL, CSV or Parquet file, as editors and spreadsheets save them."""

import csv
import glob
import json
from collections.abc import Iterator
from io import StringIO
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from datasets import Dataset
from datasets.exceptions import DatasetGenerationError

ENCODING = "utf-8-sig"  # UTF-8, with or without a byte-order mark
DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 20  # a spreadsheet may have a title and notes above its header


def read_documents(file: str | None, column: str = "text", encoding: str = ENCODING) -> Dataset:
    """The file's texts that are not blank, in a column named "text". With no file, the topics of Python's manual."""
    if file is None:
        return Dataset.from_dict({"text": list(topics.values())})
    path = Path(file).expanduser()
    if not path.is_file() or not path.stat().st_size:
        raise ValueError(f"{path} is missing or empty. Give --data the path of a file with text in it.")
    try:
        table = _read_table(path, column, encoding)
    except (DatasetGenerationError, ValueError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read: {error.__cause__ or error}") from error
    if path.suffix.lower() in (".txt", ".md", ".text", ""):
        column = "text"
    names = [name for name in table.column_names if _is_named(name, column)]
    if len(names) != 1:
        raise ValueError(f"{path} needs one column {column!r}, but has {table.column_names}. Set --text_column.")
    if "string" not in str(table.features[names[0]]) or hasattr(table.features[names[0]], "feature"):
        raise ValueError(f"Column {names[0]!r} of {path} does not hold plain text. Set --text_column to one that does.")
    texts = table.select_columns(names).filter(lambda text: bool(text and text.strip()), input_columns=names)
    if not len(texts):
        raise ValueError(f"{path} has no text in column {names[0]!r}. Set --text_column.")
    return texts.map(
        lambda text: {"text": text.replace("\r\n", "\n").strip()}, input_columns=names, remove_columns=names
    )


def read_text(path: Path, encoding: str) -> str:
    """The file's text, or an error with the place that is not in `encoding`."""
    try:
        return path.read_bytes().decode(encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding} is unknown. Give one such as utf-8, cp1252 or utf-16.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(
            f"line {line} has the byte {error.object[error.start]:#x}, which is not {error.encoding}. Correct it, or "
            "name the file's encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from None


def _read_table(path: Path, column: str, encoding: str) -> Dataset:
    pattern = glob.escape(str(path))
    match path.suffix.lower():
        case ".parquet":
            return Dataset.from_parquet(pattern)
        case ".jsonl" | ".ndjson" | ".json":
            return _read_json(path, pattern, encoding)
        case ".csv" | ".tsv":
            return _read_csv(path, column, encoding)
        case ".txt" | ".md" | ".text" | "":
            return Dataset.from_dict({"text": [read_text(path, encoding)]})
    raise ValueError("its name must end in .txt, .md, .jsonl, .json, .csv, .tsv or .parquet.")


def _read_json(path: Path, pattern: str, encoding: str) -> Dataset:
    lines = StringIO(read_text(path, encoding), newline=None)
    if path.suffix.lower() != ".json":  # Arrow's own error would not say which line is wrong
        for number, line in enumerate(lines, start=1):
            if line.strip() and not _is_json_object(line):
                raise ValueError(f"line {number} is not one whole JSON object: {line.strip()!r:.80}")
    return Dataset.from_json(pattern, encoding=encoding)


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except json.JSONDecodeError:
        return False


def _read_csv(path: Path, column: str, encoding: str) -> Dataset:
    text = read_text(path, encoding)
    csv.field_size_limit(2**31 - 1)
    delimiter, above, header = _find_header(text, column)
    if len(places := [place for place, name in enumerate(header) if _is_named(name, column)]) > 1:
        raise ValueError(f"it has {len(places)} columns named {column!r}. Rename all but one.")
    rows = list(_checked_rows(text, delimiter))[above + 1 :]
    for number, row in enumerate(rows, start=above + 2):
        if any(row[len(header) :]):
            raise ValueError(f"row {number} has more cells than the header. Put quotes around its text.")
    if not any(map(any, rows)):
        raise ValueError("it has a header but no rows.")
    return Dataset.from_dict({column: ["".join(row[places[0] : places[0] + 1]) for row in rows]})


def _find_header(text: str, column: str) -> tuple[str, int, list[str]]:
    """The delimiter with which one of the first rows names the column, the number of rows above that, and the row."""
    for delimiter in DELIMITERS:
        for above, row in enumerate(islice(_reader(text, delimiter), HEADER_SEARCH_ROWS)):
            if any(_is_named(name, column) for name in row):
                return delimiter, above, row
    raise ValueError(
        f"it has no column {column!r}; its first row is {next(_reader(text, ','), [])}. Set --text_column."
    )


def _checked_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    """The rows, read strictly: otherwise a quote that is never closed would swallow the rows after it."""
    reader, line = _reader(text, delimiter, strict=True), 1
    try:
        for row in reader:
            yield row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"the row that starts at line {line} has a quote that does not close its cell ({error}). Put quotes "
            "around the whole text, and double those inside it."
        ) from None


def _reader(text: str, delimiter: str, strict: bool = False) -> Any:
    return csv.reader(StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _is_named(name: str, column: str) -> bool:
    return name.strip().strip('"').casefold() == column.casefold()
