"""Checkpoints that released versions wrote must keep opening, so those under `stored/` are never rewritten.

Each is `checkpoint-2` of one of `JOBS` or of `released_jobs.JOBS` at TP 2 x DP 2, beside the weights that its run
started from. `losses*.json` have the losses that the release which wrote the latter got in its unbroken runs.
"""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import released_jobs
import torch
import transformers
from cases import assert_same_run, make_model, train, with_lora, zero3
from commands import export
from interrupted import EVALUATES, changed, resume
from interrupted import JOB as FULL_SIZE_JOB
from peft import set_peft_model_state_dict
from releases import marking, needs_our_trl
from safetensors.torch import load_file, load_model

from hf_autotp.checkpoint.manifest import FORMAT_VERSION
from hf_autotp.checkpoint.shards import open_shards

STORED = Path(__file__).parents[1] / "stored"
LOSSES = {key: each for file in STORED.glob("losses*.json") for key, each in json.loads(file.read_text()).items()}
TINY = {"hidden_size": 9, "head_dim": 2, "intermediate_size": 10, "num_hidden_layers": 1}


def starting_model():
    model = make_model("smol", **TINY)
    load_model(model, STORED / "start.safetensors")
    return model


def starting_adapter():
    model = with_lora(starting_model(), r=2, target_modules=["q_proj", "down_proj"])
    set_peft_model_state_dict(model, load_file(STORED / "start-adapter.safetensors"))
    return model


def with_other_values(make):
    """Those that a checkpoint must bring back."""
    model = make()
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad
    return model


JOB = replace(changed(FULL_SIZE_JOB, **EVALUATES), model=starting_model)
JOBS = {
    "format-1": JOB,
    "format-1-zero3": replace(JOB, engine=zero3(sub_group_size=200)),
    "format-1-zero3-lora": replace(JOB, model=starting_adapter, engine=zero3()),
}


def test_each_format_has_a_sample():
    versions = {json.loads((STORED / name / "manifest.json").read_text())["format_version"] for name in JOBS}
    assert versions == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("layout", ["tp2xdp2", "tp2"])
@pytest.mark.parametrize("name", JOBS)
def test_it_resumes(layouts, layout, name, tmp_path):
    job, checkpoint = JOBS[name], shutil.copytree(STORED / name, tmp_path / "checkpoint-2")
    changed_job = replace(job, model=partial(with_other_values, job.model))
    runs = layouts[layout].run(resume, changed_job, tmp_path / "ours", 2, checkpoint)
    assert runs[0].first_step == 2
    assert_same_run(runs, train(job, tmp_path / "one"), job.model())


@pytest.mark.parametrize("name", marking("sft", needs_our_trl, released_jobs.JOBS))
def test_a_resumed_run_goes_on_as_the_releases_did(tp2xdp2, name, tmp_path):
    checkpoint = shutil.copytree(STORED / name, tmp_path / "checkpoint-2")
    tolerance = 1e-3 if name == "format-1-bf16" else 1e-5  # another CPU rounds otherwise
    for losses in tp2xdp2.run(released_jobs.JOBS[name], tmp_path / "out", checkpoint):
        assert losses == pytest.approx(LOSSES[name], rel=tolerance)


def _deals_experts(name, folder):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(STORED / name))
    return released_jobs.make_trainer(model, folder)._autotp.sharded.plan.deals_experts


@pytest.mark.parametrize("name", ["format-1-gpt-oss", "format-1-qwen3-moe"])
def test_the_mixtures_were_split_by_features_and_resume_dealt(tp2xdp2, name, tmp_path):
    shards, weight = open_shards(STORED / name), "model.layers.0.mlp.experts.down_proj"
    assert len(shards.shard(weight, 0)) == shards.full_shape(weight)[0] == 5
    assert all(tp2xdp2.run(_deals_experts, name, tmp_path))


def test_weights_that_the_release_rounded_go_on_in_fp32(tp2xdp2, tmp_path):
    checkpoint = shutil.copytree(STORED / "format-1-bf16", tmp_path / "checkpoint-2")
    for losses in tp2xdp2.run(released_jobs.in_bf16, tmp_path / "out", checkpoint, ["wo"]):
        assert losses == pytest.approx(LOSSES["format-1-bf16"], rel=1e-3)
    for name, weight in load_file(tmp_path / "out/model.safetensors").items():
        assert weight.dtype == (torch.float32 if ".wo." in name else torch.bfloat16), name


@pytest.mark.parametrize("name", ["format-1", "format-1-zero3"])
def test_its_shards_export_to_its_whole_weights(name, tmp_path):
    export(STORED / name, tmp_path, "--dtype", "float32")
    ours, stored = (load_file(folder / "model.safetensors") for folder in (tmp_path, STORED / name))
    torch.testing.assert_close(ours, stored, rtol=0, atol=0)


def test_each_sample_is_resumed_by_a_test():
    assert {path.name for path in STORED.iterdir() if path.is_dir()} == {*JOBS, *released_jobs.JOBS}
