"""Checkpoints under ZeRO-3 and with LoRA: resuming on any layout, the best model, and export."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from cases import (
    OFFLOAD_BOTH,
    assert_equals_one_process,
    assert_same_run,
    fp16_on_cpu,
    lora_model,
    make_model,
    make_rows,
    train,
    zero,
    zero3,
)
from commands import export, needs_compiler
from interrupted import DROPPING_JOB, EVALUATES, JOB, assert_identical, assert_moves, changed, partly_frozen, resume
from safetensors.torch import load_file
from stock import stock_config, train_on_stock

from hf_autotp.checkpoint.manifest import read_manifest

SMALL_BUFFERS = zero3(**OFFLOAD_BOTH, sub_group_size=1000)
LORA_JOB = replace(JOB, model=partial(lora_model, "smol", modules_to_save=["norm"]))


@pytest.mark.parametrize(
    "job",
    [
        replace(DROPPING_JOB, engine=zero(3)),
        replace(DROPPING_JOB, engine={**SMALL_BUFFERS, "bf16": True}),
        replace(DROPPING_JOB, engine={"deepspeed": {**zero3()["deepspeed"], "fp16": {"enabled": True}}}),
        replace(JOB, model=partial(lora_model, lora_dropout=0.2), engine=zero3(zero_hpz_partition_size=2)),
    ],
    ids=["fp32", "bf16 offloaded", "fp16", "LoRA with hpZ"],
)
@pytest.mark.covering("bf16 offloaded")
def test_the_same_layout_resumes_exactly(tp2xdp2, job, tmp_path):
    def script():
        with fp16_on_cpu():
            unbroken = train(changed(job, **EVALUATES), tmp_path, 2)
            return resume(changed(job, **EVALUATES), tmp_path / "again", 2, tmp_path / "checkpoint-2"), unbroken

    assert_identical(*tp2xdp2.run(script)[0])


@pytest.mark.parametrize(
    ("source", "before", "target", "after"),
    [
        ("tp2xdp2", zero3(), "dp2", zero3()),
        ("dp2", SMALL_BUFFERS, "tp2xdp2", zero(2)),
        ("tp4", zero(1), "tp2xdp2", SMALL_BUFFERS),
        ("tp2xdp2", SMALL_BUFFERS, "tp2", zero3()),
        ("tp2xdp2", zero3(), "tp2xdp2", SMALL_BUFFERS),
    ],
)
@pytest.mark.covering("tp2xdp2-before0-dp2-after0", "dp2-before1-tp2xdp2-after1")
def test_adamw_moves_into_and_out_of_zero_3(layouts, source, before, target, after, tmp_path):
    job = replace(JOB, model=partly_frozen, engine=before)
    assert_moves(layouts, job, source, target, tmp_path, engine=after, model=partial(partly_frozen, seed=5))


@pytest.mark.parametrize(
    ("source", "before", "target", "after"),
    [
        ("tp2", zero(1), "dp2", zero3()),
        ("tp2xdp2", zero(2), "tp4", zero(1)),
        ("tp2xdp2", zero3(), "alone", zero(2)),
        ("dp2", zero3(**OFFLOAD_BOTH), "tp2xdp2", zero3()),
    ],
)
@pytest.mark.full
def test_lora_moves_to_another_layout(layouts, source, before, target, after, tmp_path):
    assert_moves(layouts, replace(LORA_JOB, engine=before), source, target, tmp_path, engine=after)


@needs_compiler
@pytest.mark.full
def test_deepspeeds_cpu_adam_equals_torchs_and_hands_over_to_it(layouts, tmp_path):
    def adamw(engine, **choice):
        settings = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto") | choice
        return {"deepspeed": {**engine["deepspeed"], "optimizer": {"type": "AdamW", "params": settings}}}

    job = replace(changed(JOB, weight_decay=0.0), engine=adamw(SMALL_BUFFERS))
    assert_moves(layouts, job, "tp2xdp2", "tp2", tmp_path, engine=adamw(zero(1), torch_adam=True))
    assert read_manifest(tmp_path / "unbroken/checkpoint-2").layout.optimizer == "DeepSpeedCPUAdam"


@pytest.mark.parametrize("engine", [zero(1), zero(2), zero3()], ids=["1", "2", "3"])
def test_a_lora_checkpoint_has_no_copy_of_the_base(tp2, engine, tmp_path):
    """The tied embedding alone is larger than all that the checkpoint should hold."""
    model = partial(lora_model, "smol", target_modules=["q_proj"])
    wide = replace(JOB, model=lambda: with_vocabulary(model(), 20000), engine=engine)
    tp2.run(train, changed(wide, max_steps=2), tmp_path, 2)

    stored = sum(path.stat().st_size for path in (tmp_path / "checkpoint-2").rglob("*") if path.is_file())
    assert stored < 0.25 * wide.model().get_input_embeddings().weight.nbytes
    assert all("lora_" in name for name in load_file(tmp_path / "checkpoint-2/adapter_model.safetensors"))


def with_vocabulary(model, tokens):
    model.resize_token_embeddings(tokens, mean_resizing=False)
    return model


@pytest.mark.parametrize("job", [JOB, LORA_JOB], ids=["full", "LoRA"])
@pytest.mark.full
def test_the_best_model_is_loaded_at_the_end(tp2xdp2, job, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "step", "greater_is_better": False}

    def options(model):
        steps = iter(range(99))
        return {"eval_dataset": make_rows(4, seed=2), "compute_metrics": lambda _: {"step": next(steps)}}

    job = replace(changed(job, **EVALUATES, **best), engine=zero(3), options=options)
    runs, _ = assert_equals_one_process(tp2xdp2, job, tmp_path)
    first = replace(runs[0], folder=tmp_path / "ranks/checkpoint-2")
    torch.testing.assert_close(runs[0].weights, first.weights, rtol=0, atol=0)


def test_export_reads_the_partitions(tp2xdp2, tmp_path):
    job = replace(JOB, model=lambda: partly_frozen().bfloat16(), engine=SMALL_BUFFERS)
    tp2xdp2.run(train, changed(job, max_steps=2), tmp_path, 2)
    whole = load_file(tmp_path / "checkpoint-2/model.safetensors")
    (tmp_path / "checkpoint-2/model.safetensors").unlink()

    with pytest.warns(UserWarning, match="Reading the shards"):
        export(tmp_path / "checkpoint-2", tmp_path / "bf16")
    export(tmp_path / "checkpoint-2", tmp_path / "fp32", "--dtype", "float32")
    torch.testing.assert_close(load_file(tmp_path / "bf16/model.safetensors"), whole, rtol=0, atol=0)
    masters = load_file(tmp_path / "fp32/model.safetensors")
    torch.testing.assert_close(
        {name: masters[name].to(like.dtype) for name, like in whole.items()}, whole, rtol=0, atol=0
    )
    assert any(not torch.equal(weight, whole[name].float()) for name, weight in masters.items())


def test_a_stock_zero_3_checkpoint_exports_and_resumes(stock_ranks, tp2, tmp_path):
    make_model("smol").save_pretrained(tmp_path / "start")
    job = replace(JOB, model=partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path / "start"))
    halves = changed(job, per_device_train_batch_size=4)
    stock_ranks.run(train_on_stock, halves, tmp_path / "stock", stock_config(1, stage=3))
    reference = train(job, tmp_path / "one")

    export(tmp_path / "stock/checkpoint-6", tmp_path / "out")
    assert_same_run([replace(reference, folder=tmp_path / "out")], reference, make_model("smol"))
    runs = tp2.run(resume, job, tmp_path / "ours", 2, tmp_path / "stock/checkpoint-2")
    assert_same_run(runs, reference, make_model("smol"))
