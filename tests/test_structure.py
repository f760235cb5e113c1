"""The package is laid out as docs/architecture.md says."""

import ast
import re

from commands import ROOT

PACKAGE = ROOT / "hf_autotp"
FIRST_COLUMN = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
PARTS = re.findall(r"`(\w+)", " ".join(FIRST_COLUMN))
FILES = [file for file in PACKAGE.rglob("*.py") if file != PACKAGE / "__init__.py"]


def part_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


def parts_imported_by(file):
    imports = (node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom))
    paths = (f"{node.module}.{alias.name}".split(".") for node in imports for alias in node.names)
    return {path[1] for path in paths if path[0] == "hf_autotp" and path[1] in PARTS}


def test_the_table_has_each_part_once():
    assert sorted(PARTS) == sorted(set(map(part_of, FILES)))


def test_imports_run_down_the_table():
    upward = {file: parts_imported_by(file).intersection(PARTS[: PARTS.index(part_of(file))]) for file in FILES}
    assert {file: parts for file, parts in upward.items() if parts} == {}
