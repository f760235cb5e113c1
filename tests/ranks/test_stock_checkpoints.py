"""Checkpoints that the stock Trainer wrote with AutoTP are exported and resumed."""

import shutil
from dataclasses import replace
from functools import partial

import pytest
import transformers
from cases import assert_same_run, make_model, train
from commands import export
from interrupted import JOB, changed, overwrite, resume, snapshot, truncate
from processes import Ranks
from stock import on_loopback, stock_config, train_on_stock

JOBS = {
    "untied": replace(JOB, model=partial(make_model, "mistral")),
    "tied, with uneven heads": JOB,
}
SHARD = "global_step4/zero_pp_rank_0_mp_rank_01_optim_states.pt"


@pytest.fixture(scope="module")
def stock_runs(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("stock") for name in JOBS}
    with Ranks(2, environment=on_loopback) as ranks:
        for name, job in JOBS.items():
            ranks.run(train_on_stock, job, folders[name], stock_config(2))
    return folders


def assert_loads(folder):
    _, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize(("source", "options"), [("checkpoint-6", []), (".", ["--dtype", "float32"])])
def test_export_rescues_the_weights(stock_runs, name, source, options, tmp_path):
    assert not any((stock_runs[name] / source).glob("*.safetensors"))
    export(stock_runs[name] / source, tmp_path / "out", *options)

    reference = train(JOBS[name], tmp_path / "one")
    assert_same_run([replace(reference, folder=tmp_path / "out")], reference, JOBS[name].model())
    assert sorted(snapshot(tmp_path / "out")) == ["config.json", "generation_config.json", "model.safetensors"]
    assert_loads(tmp_path / "out")


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("layout", ["tp2", "tp2xdp2"])
@pytest.mark.covering
def test_they_resume(stock_runs, layouts, name, layout, tmp_path):
    before = snapshot(stock_runs[name])
    runs = layouts[layout].run(resume, JOBS[name], tmp_path / "ours", 2, stock_runs[name] / "checkpoint-2")

    assert_same_run(runs, train(JOBS[name], tmp_path / "one"), JOBS[name].model())
    assert snapshot(stock_runs[name]) == before


@pytest.mark.parametrize(
    ("file", "damage"),
    [(SHARD, truncate), (SHARD, overwrite), (SHARD, lambda path: path.unlink()), ("trainer_state.json", truncate)],
)
@pytest.mark.covering
def test_a_half_written_or_damaged_one_is_skipped(stock_runs, tp2, file, damage, tmp_path):
    for name in ("checkpoint-2", "checkpoint-4"):
        shutil.copytree(stock_runs["untied"] / name, tmp_path / name)
    damage(tmp_path / "checkpoint-4" / file)
    run = tp2.run(resume, JOBS["untied"], tmp_path, 2)[0]

    assert run.first_step == 2
    assert file in run.skipped[0]


def test_another_optimizer_or_global_batch_is_refused(stock_runs, tp2, tmp_path):
    refused = {"this run's is SGD": {"optim": "sgd"}, "global batch was 8": {"gradient_accumulation_steps": 1}}
    for reason, arguments in refused.items():
        job = changed(JOBS["untied"], **arguments)
        for message in tp2.errors(resume, job, tmp_path, 2, stock_runs["untied"] / "checkpoint-2"):
            assert reason in message


def test_without_zero_the_weights_are_rescued_and_resuming_is_refused(stock_ranks, tp2, tmp_path):
    job = changed(JOBS["untied"], max_grad_norm=0)
    stock_ranks.run(train_on_stock, job, tmp_path, stock_config(2, stage=0))
    export(tmp_path / "checkpoint-6", tmp_path / "out")

    reference = train(job, tmp_path / "one")
    assert_same_run([replace(reference, folder=tmp_path / "out")], reference, job.model())
    for message in tp2.errors(resume, job, tmp_path, 2):
        assert "run `hf-autotp export` on it" in message
