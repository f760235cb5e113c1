"""The reference has all that the package offers, with its true defaults, and the manual's links lead somewhere."""

import dataclasses
import inspect
import re

import pytest
import transformers
import typer
from commands import ROOT
from interface import exported
from releases import needs_our_trl

import hf_autotp
from hf_autotp.cli import app

REFERENCE = (ROOT / "docs/reference.md").read_text()
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
FUNCTIONS = [name for name in hf_autotp.__all__ if name.islower()]
COMMANDS = typer.main.get_command(app).commands


def first_table(heading):
    """Each name in the first column of a section's first table, with the second column."""
    section = re.search(rf"^#+ [^\n]*{heading}.*?\n\|---[^\n]*\n(.*?)(\n\n|\Z)", REFERENCE, re.M | re.S).group(1)
    rows = [line.split("|")[1:3] for line in section.splitlines()]
    return {name: second.strip(" `") for first, second in rows for name in re.findall("`(.*?)`", first)}


def test_it_has_each_training_argument_with_its_default():
    stock = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    ours = (field for field in dataclasses.fields(hf_autotp.TrainingArguments) if field.name not in stock)
    assert first_table("Training arguments") == {field.name: repr(field.default) for field in ours}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_has_each_argument_of_a_function_with_its_default(name):
    parameters = inspect.signature(getattr(hf_autotp, name)).parameters.values()
    defaults = {each.name: "" if each.default is each.empty else repr(each.default) for each in parameters}
    assert first_table(f"`{name}`") == defaults


@needs_our_trl
def test_it_has_each_exported_name():
    assert [name for name, _ in exported() if f"`{name.rpartition('.')[2]}`" not in REFERENCE] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_it_has_each_flag_of_a_command(name):
    flags = {flag for each in COMMANDS[name].params for flag in each.opts if each.param_type_name == "option"}
    listed = set(first_table(f"`hf-autotp {name}`"))
    if name == "plan":
        listed |= {f"--{word.replace('_', '-')}" for word in first_table("`plan_layouts`") if word != "model"}
    assert listed == flags


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_has_its_target(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_leads_to_each_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
