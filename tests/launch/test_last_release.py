"""The last release's own code, taken from git, against today's on this machine."""

import json
import os
import shutil
import subprocess

import pytest
import torch
from commands import ROOT, output_of, start, torchrun
from released_jobs import JOBS
from safetensors.torch import load_file

RELEASE = "8c8cb9d"
DEALT = {"format-1-gpt-oss", "format-1-qwen3-moe"}
# That release split these less or in another way, so the sums are rounded otherwise.
RESHARDED = {"format-1-linear-subclass", "format-1-olmo3", "format-1-qwen3-next", *DEALT}


def run_jobs(script, package_folder, *folders):
    command = [*torchrun(4), ROOT / "tests/support" / script, *folders]
    output_of(start(command, PYTHONPATH=os.pathsep.join([str(package_folder), os.environ["PYTHONPATH"]])))
    return json.loads((folders[0] / "losses.json").read_text())


def unpack_release(folder):
    subprocess.run(["git", "-C", ROOT, "archive", "--output", folder / "release.zip", RELEASE, "hf_autotp"], check=True)
    shutil.unpack_archive(folder / "release.zip", folder / "release")
    return folder / "release"


@pytest.mark.full
def test_a_run_resumed_from_its_checkpoint_is_bit_exact(tmp_path):
    unbroken = run_jobs("released_jobs.py", unpack_release(tmp_path), tmp_path / "old")
    for name in JOBS:
        shutil.copytree(tmp_path / "old" / name / "checkpoint-2", tmp_path / "checkpoints" / name)
    resumed = run_jobs("released_rounding.py", ROOT, tmp_path / "new", tmp_path / "checkpoints")

    for name in JOBS:
        tolerance = 1e-4 if name in RESHARDED else 0
        assert resumed[name] == pytest.approx(unbroken[name], rel=tolerance, abs=0), name
        old, new = (load_file(tmp_path / side / name / "model.safetensors") for side in ("old", "new"))
        torch.testing.assert_close(new, old, rtol=0, atol=tolerance)
        assert all(torch.equal(new[key], old[key]) for key in old) == (name not in RESHARDED)  # so two versions ran


@pytest.mark.full
def test_the_release_resumes_dealt_experts_and_splits_them_by_features(tp2xdp2, tmp_path):
    for name in JOBS:
        shutil.copytree(ROOT / "tests/stored" / name, tmp_path / "checkpoints" / name)
    unbroken = {name: tp2xdp2.run(JOBS[name], tmp_path / name, None)[0] for name in DEALT}
    for name in DEALT:
        shutil.rmtree(tmp_path / "checkpoints" / name)
        shutil.copytree(tmp_path / name / "checkpoint-2", tmp_path / "checkpoints" / name)
    resumed = run_jobs("released_jobs.py", unpack_release(tmp_path), tmp_path / "old", tmp_path / "checkpoints")
    for name in DEALT:
        assert resumed[name] == pytest.approx(unbroken[name], rel=1e-4), name
