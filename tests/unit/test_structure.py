"""The package is laid out as docs/architecture.md says."""

import ast
import re

import pytest
from commands import ROOT

from hf_autotp.parallel.apply import apply_part
from hf_autotp.planner.layers import cost_of
from hf_autotp.sharding import parts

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
    assert {file: names for file, names in upward.items() if names} == {}


def test_nothing_imports_the_integrations():
    assert {part_of(file) for file in FILES if "integrations" in parts_imported_by(file)} == {"integrations"}


def test_layers_multiply_by_their_weights_only_through_matmul():
    product = re.compile(r"functional import .*\blinear\b|functional\.linear\(|\b(mm|addmm_?|bmm|matmul|einsum)\(| @ ")
    multiplying = [file for file in (PACKAGE / "parallel").rglob("*.py") if product.search(file.read_text())]
    assert {file.parent.name for file in multiplying} == {"matmul"}


@pytest.mark.parametrize(
    "kind",
    [parts.Attention, parts.Mlp, parts.Mixer, parts.Experts, parts.GroupedLinear, parts.Gathered, parts.Replicated],
)
@pytest.mark.parametrize("function", [apply_part, cost_of])
def test_each_kind_of_part_is_applied_and_has_a_cost(function, kind):
    assert function.dispatch(kind) is not function.dispatch(object)


def test_messages_go_through_the_logger():
    printing = {part_of(file) for file in FILES if re.search(r"(?<![\w.])print\(", file.read_text())}
    assert printing <= {"cli", "log"}
