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
# That release split these less, so the sums are rounded otherwise.
RESHARDED = {"format-1-linear-subclass", "format-1-olmo3", "format-1-qwen3-next"}


def run_jobs(script, package_folder, *folders):
    command = [*torchrun(4), ROOT / "tests/support" / script, *folders]
    output_of(start(command, PYTHONPATH=os.pathsep.join([str(package_folder), os.environ["PYTHONPATH"]])))
    return json.loads((folders[0] / "losses.json").read_text())


@pytest.mark.full
def test_a_run_resumed_from_its_checkpoint_is_bit_exact(tmp_path):
    archive = ["git", "-C", ROOT, "archive", "--output", tmp_path / "release.zip", RELEASE, "hf_autotp"]
    subprocess.run(archive, check=True)
    shutil.unpack_archive(tmp_path / "release.zip", tmp_path / "release")
    unbroken = run_jobs("released_jobs.py", tmp_path / "release", tmp_path / "old")
    for name in JOBS:
        shutil.copytree(tmp_path / "old" / name / "checkpoint-2", tmp_path / "checkpoints" / name)
    resumed = run_jobs("released_rounding.py", ROOT, tmp_path / "new", tmp_path / "checkpoints")

    for name in JOBS:
        tolerance = 1e-4 if name in RESHARDED else 0
        assert resumed[name] == pytest.approx(unbroken[name], rel=tolerance, abs=0), name
        old, new = (load_file(tmp_path / side / name / "model.safetensors") for side in ("old", "new"))
        torch.testing.assert_close(new, old, rtol=0, atol=tolerance)
        assert all(torch.equal(new[key], old[key]) for key in old) == (name not in RESHARDED)  # so two versions ran
