"""The package as a newcomer gets it: in a new environment, outside the checkout."""

import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
from commands import ROOT, output_of, start, torchrun
from test_example import held_out_losses, save_base

pytestmark = pytest.mark.downloads


def pip(python, *words):
    subprocess.run([python, "-m", "pip", "--quiet", *map(str, words)], check=True, timeout=1800)


def wheel(folder):
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", folder, folder / "clone")
    shutil.rmtree(folder / "clone")
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", [wheel, lambda folder: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_the_last_commit_installs_and_runs_the_example_and_the_command(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    programs = tmp_path / "env/bin"
    pip(programs / "python", "install", f"torch=={version('torch')}", source(tmp_path))
    shutil.copytree(ROOT / "examples", "examples")
    save_base(tmp_path / "base", "smol")
    flags = ["--autotp_size", 2, "--length", 33, "--max_steps", 20, "--learning_rate", 1e-2, "--output_dir", "out"]

    output = output_of(
        start([programs / "torchrun", *torchrun(2)[1:], "examples/finetune.py", "--model", "base", *flags])
    )

    before, after = held_out_losses(output)
    assert after < 0.9 * before
    command = programs / "hf-autotp"
    assert "Wrote the model" in output_of(start([command, "export", "out/checkpoint-20", "exported"]))
    hardware = ["--gpus", 2, "--gpu-memory", 24, "--seq-len", 64]
    assert "Recommended" in output_of(start([command, "plan", "exported", *hardware]))
    assert list(tmp_path.glob("env/lib/*/site-packages/hf_autotp/py.typed"))
