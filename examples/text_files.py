"""Reads a user's text, JSONL, CSV or Parquet file through `datasets`, as editors and spreadsheets save them."""

import codecs
import csv
import glob
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

from datasets import Dataset
from datasets.exceptions import DatasetGenerationError

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 20  # a spreadsheet may have a title and notes above its header


def read_documents(file: str | None, column: str = "text") -> Dataset:
    """The file's texts that are not blank, in a column named "text". With no file, the topics of Python's manual."""
    if file is None:
        return Dataset.from_dict({"text": list(topics.values())})
    path = Path(file).expanduser()
    if not path.is_file() or not path.stat().st_size:
        raise ValueError(f"{path} is missing or empty. Give --data the path of a file with text in it.")
    try:
        table = _read_table(path, column)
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


def _read_table(path: Path, column: str) -> Dataset:
    pattern = glob.escape(str(path))
    match path.suffix.lower():
        case ".parquet":
            return Dataset.from_parquet(pattern)
        case ".jsonl" | ".ndjson" | ".json":
            return _read_json(path, pattern)
        case ".csv" | ".tsv":
            return _read_csv(path, pattern, column)
        case ".txt" | ".md" | ".text" | "":
            return Dataset.from_text(pattern, encoding=_encoding(path), sample_by="document")
    raise ValueError("its name must end in .txt, .md, .jsonl, .json, .csv, .tsv or .parquet.")


def _encoding(path: Path) -> str:
    """The Unicode form that the first bytes show; else UTF-8 if the file is that, and else Windows' default."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        try:
            for _ in codecs.iterdecode(iter(lambda: file.read(2**20), b""), encoding):
                pass
        except UnicodeDecodeError:
            return "cp1252"
    return encoding


def _read_json(path: Path, pattern: str) -> Dataset:
    encoding = _encoding(path)
    if path.suffix.lower() != ".json":  # Arrow's own error would not say which line is wrong
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(file, start=1):
                if line.strip() and not _is_json_object(line):
                    raise ValueError(f"line {number} is not one whole JSON object: {line.strip()!r:.80}")
    return Dataset.from_json(pattern, encoding=encoding)


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except json.JSONDecodeError:
        return False


def _read_csv(path: Path, pattern: str, column: str) -> Dataset:
    encoding = _encoding(path)
    csv.field_size_limit(2**31 - 1)

    def rows(delimiter: str) -> Iterator[list[str]]:
        with path.open(encoding=encoding, newline="") as file:
            yield from csv.reader(file, delimiter=delimiter, skipinitialspace=True)

    for delimiter in DELIMITERS:
        for above, header in enumerate(islice(rows(delimiter), HEADER_SEARCH_ROWS)):
            if not (places := [place for place, name in enumerate(header) if _is_named(name, column)]):
                continue
            if len(places) > 1:
                raise ValueError(f"it has {len(places)} columns named {column!r}. Rename all but one.")
            for number, row in enumerate(rows(delimiter), start=1):
                if number > above and any(row[len(header) :]):
                    raise ValueError(f"row {number} has more cells than the header. Put quotes around its text.")
            if not any(any(row) for row in islice(rows(delimiter), above + 1, None)):
                raise ValueError("it has a header but no rows.")
            # Without `converters`, a text such as "007" or "NA" would become a number or be lost.
            options = {"skiprows": above, "usecols": places, "index_col": False, "converters": {header[places[0]]: str}}
            return Dataset.from_csv(
                pattern, sep=delimiter, encoding=encoding, na_filter=False, skipinitialspace=True, **options
            )
    raise ValueError(f"it has no column {column!r}; its first row is {next(rows(','), [])}. Set --text_column.")


def _is_named(name: str, column: str) -> bool:
    return name.strip().strip('"').casefold() == column.casefold()
