"""Checkpoints that released versions wrote must keep opening, so those under `stored/` are never rewritten.

Each is `checkpoint-2` of `JOB` at TP 2 x DP 2, beside the weights that its run started from.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from cases import assert_same_run, make_model, train
from commands import export
from interrupted import EVALUATES, changed, resume
from interrupted import JOB as FULL_SIZE_JOB
from safetensors.torch import load_file, load_model

from hf_autotp.checkpoint.manifest import FORMAT_VERSION

STORED = Path(__file__).with_name("stored")
TINY = {"hidden_size": 9, "head_dim": 2, "intermediate_size": 10, "num_hidden_layers": 1}


def starting_model():
    model = make_model("smol", **TINY)
    load_model(model, STORED / "start.safetensors")
    return model


JOB = replace(changed(FULL_SIZE_JOB, **EVALUATES), model=starting_model)


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def checkpoint(request, tmp_path):
    folder = shutil.copytree(STORED / f"format-{request.param}", tmp_path / "checkpoint-2")
    assert json.loads((folder / "manifest.json").read_text())["format_version"] == request.param
    return folder


@pytest.mark.parametrize("layout", ["tp2xdp2", "tp2"])
def test_it_resumes(layouts, layout, checkpoint, tmp_path):
    from_other_weights = replace(JOB, model=lambda: make_model("smol", seed=9, **TINY))
    runs = layouts[layout].run(resume, from_other_weights, tmp_path / "ours", 2, checkpoint)
    assert runs[0].first_step == 2
    assert_same_run(runs, train(JOB, tmp_path / "one"), starting_model())


def test_its_shards_export_to_its_whole_weights(checkpoint, tmp_path):
    export(checkpoint, tmp_path / "out", "--dtype", "float32")
    ours, stored = (load_file(folder / "model.safetensors") for folder in (tmp_path / "out", checkpoint))
    torch.testing.assert_close(ours, stored, rtol=0, atol=0)
