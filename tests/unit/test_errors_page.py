"""docs/errors.md lists each message that a user can get, by a part of its text, and nothing that the code lacks."""

import ast
import re

from commands import ROOT

ROWS = re.findall(r"^\| (`.*?`) \| ", (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
FRAGMENTS = [fragment for row in ROWS for fragment in re.findall(r"`(.*?)`", row)]
SOURCES = {file.relative_to(ROOT): ast.parse(file.read_text()) for file in (ROOT / "hf_autotp").rglob("*.py")}
ERRORS = {
    "RefusalError",
    "ImportError",
    "RuntimeError",
    "TypeError",
    "DamageError",
    "BaseModelError",
    "QuantizationError",
}
GAP = "..."


def text_of(node):
    """A message's own words, with a gap for each part that is filled in."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.JoinedStr(values=parts):
            return "".join(map(text_of, parts))
        case ast.BinOp(op=ast.Add(), left=left, right=right):
            return text_of(left) + text_of(right)
    return GAP


def is_telling(text):
    return len(text.replace(GAP, "")) >= 8


def texts_in(tree):
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    return [text_of(node) for node in ast.walk(tree) if node not in docstrings]


def messages():
    """The errors that have words of their own, by their place. The others pass on a reason that is made elsewhere."""
    for file, tree in SOURCES.items():
        for node in ast.walk(tree):
            is_error = isinstance(node, ast.Call) and getattr(node.func, "id", None) in ERRORS and node.args
            if is_error and is_telling(text := text_of(node.args[0])):
                yield f"{file}:{node.lineno}", text


def test_each_listed_message_is_in_the_code():
    code = "\n".join(text for tree in SOURCES.values() for text in texts_in(tree))
    assert len(FRAGMENTS) > 100
    assert [fragment for fragment in FRAGMENTS if fragment not in code] == []


def test_each_error_of_the_code_is_listed():
    found = dict(messages())
    assert len(found) > 200
    assert {place: text for place, text in found.items() if not any(each in text for each in FRAGMENTS)} == {}


def test_no_fragment_is_so_short_that_it_would_match_by_chance():
    assert [fragment for fragment in FRAGMENTS if not is_telling(fragment)] == []
