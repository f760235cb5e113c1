"""`hf-autotp export`, on our checkpoints."""

import re
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from cases import make_model, train
from commands import export, output_of, start
from interrupted import JOB, changed, overwrite, snapshot
from safetensors.torch import load_file

BF16_JOB = replace(
    changed(JOB, bf16=True, max_steps=2), options=lambda model: {"processing_class": transformers.ByT5Tokenizer()}
)


@pytest.fixture(scope="module")
def run(layouts, tmp_path_factory):
    return layouts["tp2xdp2"].run(train, BF16_JOB, tmp_path_factory.mktemp("run"), 2)[0]


@pytest.fixture
def checkpoint(run, tmp_path):
    return shutil.copytree(run.folder.with_name("checkpoint-2"), tmp_path / "checkpoint-2")


@pytest.mark.full
def test_the_installed_command_makes_a_folder_that_transformers_loads(run, checkpoint, tmp_path):
    before = snapshot(checkpoint)
    output_of(start(["hf-autotp", "export", checkpoint, tmp_path / "out", "--max-shard-size", "10KB"]))

    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(dict(model.named_parameters()), run.weights, rtol=0, atol=0)
    others = {name for name in snapshot(tmp_path / "out") if not name.startswith("model")}
    assert others == snapshot(run.folder).keys() - {"model.safetensors", "training_args.bin"}
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 3
    assert snapshot(checkpoint) == before


def test_float32_gives_the_master_weights(run, checkpoint, tmp_path):
    export(checkpoint, tmp_path / "out", "--dtype", "float32")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")

    assert model.dtype == torch.float32
    for name, weight in model.named_parameters():
        assert torch.equal(weight.bfloat16(), run.weights[name])
        assert not torch.equal(weight, run.weights[name].float())


@pytest.mark.parametrize("file", ["model.safetensors", "global_step2/mp_rank_01_model_states.pt"])
@pytest.mark.filterwarnings("ignore:Reading the shards")
def test_either_copy_of_the_weights_is_enough(run, checkpoint, file, tmp_path):
    overwrite(checkpoint / file)
    export(checkpoint, tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), run.weights, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Reading the shards")
def test_damage_to_both_is_refused_and_nothing_is_written(checkpoint, tmp_path):
    overwrite(checkpoint / "model.safetensors")
    overwrite(checkpoint / "global_step2/mp_rank_01_model_states.pt")
    assert "mp_rank_01_model_states.pt is not as it was written" in export(checkpoint, tmp_path / "out", code=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("source", "target", "options", "reason"),
    [
        ("typo", "out", [], "no such folder"),
        (".", "out", [], "Give one of its checkpoints, such as .*checkpoint-2"),
        ("checkpoint-2/global_step2", "out", [], "Give the folder above it"),
        ("checkpoint-2", "checkpoint-2", [], "OUT is the checkpoint itself"),
        ("checkpoint-2", "checkpoint-2/config.json", [], "Not a directory"),
        ("checkpoint-2", "out", ["--max-shard-size", "5G"], "max_shard_size is '5G'"),
    ],
)
def test_bad_arguments_are_named(checkpoint, source, target, options, reason, tmp_path):
    before = snapshot(tmp_path)
    assert re.search(reason, export(tmp_path / source, tmp_path / target, *options, code=1))
    assert snapshot(tmp_path) == before


def test_an_adapter_is_exported_as_it_is(dp2, tmp_path):
    job = replace(JOB, model=lambda: peft.get_peft_model(make_model(), peft.LoraConfig(task_type="CAUSAL_LM")))
    run = dp2.run(train, job, tmp_path, 1)[0]
    export(tmp_path / "checkpoint-6", tmp_path / "out")

    assert snapshot(tmp_path / "out").keys() == snapshot(run.folder).keys() - {"training_args.bin"}
    torch.testing.assert_close(load_file(tmp_path / "out/adapter_model.safetensors"), run.weights, rtol=0, atol=0)
