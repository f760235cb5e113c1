"""The package as a newcomer gets it: in a new environment, outside the checkout."""

import ast
import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import pytest
from commands import ROOT, output_of, start
from python_docs import described_functions, write_samples
from test_example import held_out_losses

pytestmark = pytest.mark.downloads


def pip(python, *words):
    subprocess.run([python, "-m", "pip", "--quiet", *map(str, words)], check=True, timeout=1800)


def wheel(folder):
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", folder, folder / "clone")
    shutil.rmtree(folder / "clone")
    return next(folder.glob("*.whl"))


def commands_in(text):
    """The lines that start a launcher, Python or our command, joined where they go on."""
    lines = (line.strip() for line in text.replace("\\\n", "").splitlines())
    return [line for line in lines if line.startswith(("accelerate ", "hf-autotp ", "python ", "torchrun "))]


def write_users_files():
    """Makes the files that the examples' commands take a user to have."""
    write_samples(folder := Path("samples"))
    for name, sample in {"chats.jsonl": "chats.jsonl", "pairs.jsonl": "preferences.jsonl"}.items():
        Path(name).write_text("".join((folder / sample).read_text().splitlines(keepends=True)[:5]))
    notes = (json.dumps({"text": text}) for text in list(described_functions().values())[:120])
    Path("notes.jsonl").write_text("\n".join(notes))


@pytest.fixture(scope="module", params=[wheel, lambda folder: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def installed(request, tmp_path_factory):
    """Runs a shell's line in a folder with the examples and an environment that has the last commit."""
    folder = tmp_path_factory.mktemp("outside")
    with chdir(folder), patch.dict(os.environ, PYTHONPATH=""):
        subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
        pip(folder / "env/bin/python", "install", f"torch=={version('torch')}", request.param(folder), "peft", "trl")
        shutil.copytree(ROOT / "examples", "examples")
        write_users_files()
        yield lambda line: output_of(start(["bash", "-c", f". env/bin/activate && {line}"]))


def test_it_is_the_installed_package_with_its_types(installed):
    folder = installed("python -c 'import hf_autotp; print(hf_autotp.__path__[0])'").strip()
    assert Path(folder).is_relative_to(Path.cwd() / "env")
    assert Path(folder, "py.typed").exists()


def test_the_readmes_commands_run_as_written(installed):
    output = "".join(map(installed, commands_in((ROOT / "README.md").read_text())))
    assert all(said in output for said in ("ok      parity", "Recommended", "global batch 16 "))
    assert "Wrote the model" in installed("hf-autotp export out/train/checkpoint-8 exported")


@pytest.mark.parametrize("names", ["train", "finetune", "lora", "sft dpo", "grpo", "own_loop"])
def test_an_examples_commands_run_as_written(installed, names):
    for name in names.split():
        commands = commands_in(ast.get_docstring(ast.parse(Path(f"examples/{name}.py").read_text())))
        output = "".join(map(installed, commands))
        assert "train_loss" in output or name == "own_loop"
        if name in ("finetune", "lora", "own_loop"):  # the others have too few rows or steps to learn from
            before, after = held_out_losses(output)
            assert after < before
