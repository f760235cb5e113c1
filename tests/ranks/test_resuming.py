"""A resumed run is the unbroken run: bit for bit on its own layout, and within rounding on any other."""

import random
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from cases import (
    Stream,
    assert_same_run,
    fp16_on_cpu,
    make_model,
    make_rows,
    make_trainer,
    pad_rows,
    rank,
    rounded,
    train,
    zero,
)
from deepspeed.checkpoint import ds_to_universal
from interrupted import (
    DROPPING_JOB,
    EVALUATES,
    JOB,
    assert_identical,
    assert_moves,
    changed,
    partly_frozen,
    resume,
)


def mask_at_random(rows):
    batch = pad_rows(rows)
    for draw in (random.random(), np.random.rand(), torch.rand(()).item()):
        batch["input_ids"][:, int(draw * 11)] = 1
    return batch


def with_options(case, make):
    return replace(case, options=lambda model: case.options(model) | make(model))


class EndsEpochs(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_epoch_stop = state.global_step % 2 == 0


EXACT = {
    "dropout": DROPPING_JOB,
    "bf16 under ZeRO-2": replace(changed(DROPPING_JOB, bf16=True), engine=zero(2)),
    "bf16 with fp32 gradients": changed(JOB, bf16=True, deepspeed={"data_types": {"grad_accum_dtype": "fp32"}}),
    "model_init": replace(JOB, options=lambda model: {"model": None, "model_init": lambda: make_model("smol")}),
    "a random collator, sampler and evaluation": with_options(
        changed(JOB, train_sampling_strategy="group_by_length", **EVALUATES),
        lambda model: {"data_collator": mask_at_random},
    ),
    "a stream that is read twice": with_options(
        replace(changed(JOB, max_steps=6), data=lambda: Stream(make_rows(19))),
        lambda model: {"data_collator": mask_at_random},
    ),
    "a scheduler that follows the evaluation": changed(
        JOB,
        **EVALUATES,
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs={"patience": 0, "threshold": 0.9},
        metric_for_best_model="loss",
    ),
    "epochs that a callback cuts short": changed(JOB, lambda: [EndsEpochs()], num_train_epochs=3),
    "the config's scheduler": changed(
        JOB,
        deepspeed={"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-2, "warmup_num_steps": "auto"}}},
        warmup_steps=5,
    ),
    "torch's optimizer in the config": changed(
        JOB, deepspeed={"optimizer": {"type": "RMSprop", "params": {"lr": 1e-2}}}
    ),
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.covering("dropout", "a stream that is read twice")
def test_on_the_same_layout_it_is_exact(tp2xdp2, name, tmp_path):
    unbroken = tp2xdp2.run(train, EXACT[name], tmp_path, 2)[0]
    for step in (2, 4):
        run = tp2xdp2.run(resume, EXACT[name], tmp_path / f"from{step}", 2, tmp_path / f"checkpoint-{step}")[0]
        assert run.first_step == step
        assert_identical(run, unbroken)


@pytest.mark.full
def test_fp16_goes_on_with_its_loss_scale(tp2xdp2, tp4, tmp_path):
    def in_fp16(function, *args):
        with fp16_on_cpu():
            return function(*args)

    job = changed(JOB, fp16=True, deepspeed={"fp16": {"initial_scale_power": 20, "hysteresis": 1}})
    unbroken = tp2xdp2.run(in_fp16, train, job, tmp_path, 2)[0]
    assert unbroken.series("learning_rate")[1] == 0 < unbroken.series("learning_rate")[-1]  # overflows, then steps

    assert_identical(tp2xdp2.run(in_fp16, resume, job, tmp_path / "a", 2, tmp_path / "checkpoint-4")[0], unbroken)
    moved = tp4.run(in_fp16, resume, job, tmp_path / "b", 4, tmp_path / "checkpoint-4")[0]
    assert moved.series("learning_rate") == unbroken.series("learning_rate")
    assert moved.series("loss") == pytest.approx(unbroken.series("loss"), rel=torch.finfo(torch.float16).eps)


def test_a_finished_run_takes_no_further_step(tp2, tmp_path):
    job = changed(JOB, max_steps=4)
    unbroken = tp2.run(train, job, tmp_path, 2)[0]
    assert_identical(tp2.run(resume, job, tmp_path / "again", 2, tmp_path / "checkpoint-4")[0], unbroken)


def with_momentum(model):
    return {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.3, "momentum": 0.9})}


@pytest.mark.parametrize(
    ("source", "target"),
    [("tp2", "alone"), ("alone", "tp2"), ("tp2", "dp2"), ("dp2", "tp2"), ("tp2xdp2", "tp4"), ("tp4", "tp2xdp2")],
)
@pytest.mark.covering("tp2xdp2-tp4")
def test_adamw_moves_to_another_layout(layouts, source, target, tmp_path):
    assert_moves(layouts, JOB, source, target, tmp_path, micro_batch=1)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (zero(1), zero(2)),
        (zero(2, round_robin_gradients=True), zero(1, parameter_alignment=True)),
        (zero(1, parameter_alignment=True), zero(2, round_robin_gradients=True)),
        (zero(2), zero(2, offload_optimizer={"device": "cpu"})),
        (zero(1, elastic_checkpoint=True), {"deepspeed": {"checkpoint": {"load_universal": True}}}),
    ],
)
@pytest.mark.covering("before0-after0")
def test_adamw_moves_to_another_zero_stage_or_arrangement(layouts, before, after, tmp_path):
    assert_moves(layouts, replace(JOB, engine=before), "tp2xdp2", "tp2xdp2", tmp_path, engine=after)


@pytest.mark.parametrize(
    "job",
    [
        changed(JOB, optim="sgd", learning_rate=0.5),
        with_options(JOB, with_momentum),
        changed(JOB, optim="adagrad"),
        changed(JOB, train_sampling_strategy="group_by_length"),
        replace(changed(JOB, max_steps=6), data=lambda: Stream(make_rows(19))),
    ],
    ids=["sgd", "momentum", "adagrad", "grouped by length", "stream"],
)
@pytest.mark.full
def test_other_optimizers_and_data_move_too(layouts, job, tmp_path):
    assert_moves(layouts, job, "tp2xdp2", "tp4", tmp_path)


@pytest.mark.parametrize("target", ["tp2", "tp4", "dp2"])
@pytest.mark.covering("tp4")
def test_frozen_weights_and_buffers_come_from_the_checkpoint(layouts, target, tmp_path):
    job = replace(JOB, model=partly_frozen)
    assert_moves(layouts, job, "tp2", target, tmp_path, model=partial(partly_frozen, seed=5))


@pytest.fixture(scope="module")
def bf16_run(layouts, tmp_path_factory):
    job = replace(JOB, model=partial(rounded, torch.bfloat16), engine={"bf16": True})
    return job, layouts["tp2xdp2"].run(train, job, tmp_path_factory.mktemp("bf16"), 2)[0]


@pytest.mark.parametrize(
    "engine", [{"bf16": True}, {"bf16": True, "deepspeed": {"data_types": {"grad_accum_dtype": "fp32"}}}, {}]
)
@pytest.mark.full
def test_bf16_moves_to_another_layout_and_to_fp32(tp4, bf16_run, engine, tmp_path):
    job, unbroken = bf16_run
    run = tp4.run(resume, replace(job, engine=engine), tmp_path, 4, unbroken.folder.with_name("checkpoint-2"))[0]
    assert run.series("loss") == pytest.approx(unbroken.series("loss"), rel=torch.finfo(torch.bfloat16).eps)
    assert {weight.dtype for weight in run.weights.values()} == {torch.bfloat16 if engine else torch.float32}


@pytest.mark.full
def test_max_grad_norm_is_the_new_runs_as_in_one_process(tp2, tmp_path):
    job = changed(JOB, optim="sgd", learning_rate=0.5)
    tp2.run(train, job, tmp_path / "ranks", 2), train(job, tmp_path / "one")
    tighter = changed(job, max_grad_norm=0.1)
    runs = tp2.run(resume, tighter, tmp_path / "ours", 2, tmp_path / "ranks/checkpoint-2")
    assert_same_run(runs, resume(tighter, tmp_path / "theirs", None, tmp_path / "one/checkpoint-2"), job.model())


@pytest.mark.full
def test_a_callback_with_a_state_may_join_or_go_on(tp2, tmp_path):
    def patience_used(case, folder, checkpoint):
        trainer = make_trainer(case, folder, 2)
        trainer.train(checkpoint)
        return trainer.pop_callback(transformers.EarlyStoppingCallback).early_stopping_patience_counter

    plain = changed(JOB, **EVALUATES, metric_for_best_model="loss", restore_callback_states_from_checkpoint=True)
    watched = changed(plain, lambda: [transformers.EarlyStoppingCallback(9, early_stopping_threshold=99)])
    tp2.run(train, plain, tmp_path, 2)
    assert tp2.run(patience_used, watched, tmp_path, tmp_path / "checkpoint-2") == [2, 2]
    assert tp2.run(patience_used, watched, tmp_path, tmp_path / "checkpoint-4") == [2, 2]


@pytest.mark.full
def test_deepspeeds_converter_rebuilds_whole_weights_from_a_checkpoint(tp4, tmp_path):
    run = tp4.run(train, replace(JOB, micro_batch=8), tmp_path, 4)[0]
    folders = ["--input_folder", str(tmp_path / "checkpoint-6/global_step6"), "--output_folder", str(tmp_path / "all")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", ["", *folders, "--num_extract_workers", "1", "--num_merge_workers", "1"])
        ds_to_universal.main(ds_to_universal.parse_arguments())

    for name, weight in run.weights.items():
        assert torch.equal(torch.load(tmp_path / "all/zero" / name / "fp32.pt", weights_only=False)["param"], weight)


@pytest.fixture(scope="module")
def checkpoint(layouts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    layouts["tp2"].run(train, JOB, folder, 2)
    return folder / "checkpoint-2"


REFUSED = {
    "global batch was 8 and this run's is 4.*x 2 replicas = 8": replace(JOB, engine={"gradient_accumulation_steps": 1}),
    "an epoch had 3 steps and now has 4.*same train_dataset": replace(JOB, data=partial(make_rows, 32)),
    "optimizer was AdamW, but this run's is SGD": changed(JOB, optim="sgd"),
    "was frozen, trained or grouped otherwise": replace(JOB, model=lambda: freeze_norm(make_model("smol"))),
    "model.offset is in only one of": replace(JOB, model=partly_frozen),
    r"gate_proj.weight has the shape \(50, 36\) in it, but \(52, 36\)": replace(
        JOB, model=partial(make_model, "smol", intermediate_size=52)
    ),
    "had no scheduler in the DeepSpeed config": EXACT["the config's scheduler"],
}


def freeze_norm(model):
    model.model.norm.requires_grad_(False)
    return model


@pytest.mark.parametrize("reason", REFUSED)
def test_a_run_that_the_checkpoint_does_not_fit_is_refused(tp2xdp2, checkpoint, reason, tmp_path):
    def script():
        with pytest.raises(ValueError, match=reason):
            resume(REFUSED[reason], tmp_path, 2, checkpoint)

    tp2xdp2.run(script)


def test_with_ignore_data_skip_another_global_batch_goes_on_as_in_one_process(tp2, checkpoint, tmp_path):
    train(JOB, tmp_path / "one")
    job = changed(JOB, ignore_data_skip=True, per_device_train_batch_size=4, gradient_accumulation_steps=1)
    reference = resume(job, tmp_path / "theirs", None, tmp_path / "one/checkpoint-2")
    assert_same_run(tp2.run(resume, job, tmp_path / "ours", 2, checkpoint), reference, job.model())


def test_a_checkpoint_with_weights_alone_is_refused(tp2, tmp_path):
    tp2.run(train, changed(JOB, save_only_model=True), tmp_path / "ours", 2)
    train(JOB, tmp_path / "plain")
    for source in ("ours", "plain"):
        for message in tp2.errors(resume, JOB, tmp_path / source, 2):
            assert "holds no ZeRO optimizer state" in message


def test_quantized_optimizer_state_is_refused_on_another_layout(tp2, tp4, tmp_path):
    class Quantizing(torch.optim.SGD):
        def step(self):
            super().step()
            for weight in (weight for group in self.param_groups for weight in group["params"]):
                self.state[weight]["codes"] = torch.zeros_like(weight, dtype=torch.uint8)

    job = with_options(JOB, lambda model: {"optimizer_cls_and_kwargs": (Quantizing, {"lr": 0.1})})
    tp2.run(train, changed(job, max_steps=2), tmp_path, 2)
    for message in tp4.errors(resume, job, tmp_path, 4):
        assert "'codes' cannot be cut anew" in message
        assert "autotp_size=2 on 2 processes" in message


@pytest.mark.parametrize(("word", "first_step"), [("True", 2), ("false", 0)])
def test_true_and_false_may_come_as_words(tp2, checkpoint, word, first_step, tmp_path):
    shutil.copytree(checkpoint, tmp_path / checkpoint.name)
    assert tp2.run(resume, JOB, tmp_path, 2, word)[0].first_step == first_step


def test_a_wrong_path_is_refused(tp2, checkpoint, tmp_path):
    for message in tp2.errors(resume, JOB, tmp_path, 2, tmp_path / "typo"):
        assert "There is no checkpoint at" in message
    for message in tp2.errors(lambda: resume(JOB, tmp_path, 2, checkpoint if rank() else None)):
        assert "differs between the ranks" in message


def test_a_moved_and_renamed_checkpoint_resumes(tp2, checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path / "last-checkpoint")
    assert tp2.run(resume, JOB, tmp_path, 2, str(tmp_path / "last-checkpoint"))[0].first_step == 2
