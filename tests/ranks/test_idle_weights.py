"""Weights that get no gradient in some steps, or on some replicas."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from cases import Case, assert_equals_one_process, assert_same_run, make_model, make_rows, train, zero, zero3
from commands import needs_compiler
from interrupted import assert_identical, assert_moves, resume
from loops import Loop, assert_equals_plain_loop
from releases import marking, needs_lazy_adagrad
from scripts import (
    ADAMW,
    ALL_STAGES,
    IN_ORDER,
    STAGES,
    STAGES_3,
    TwoHeads,
    assert_refused,
    llava_case,
    subclass,
    two_heads_case,
    with_callback,
)

# At micro-batch 2 on two replicas, rows 0, 1, 4 and 5 of each step are the first replica's.
ON_ONE_REPLICA = {8, 9, 26}  # in steps 2 and 4
ON_BOTH_REPLICAS = {8, 10, 24, 26}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.covering("1", "2, overlapped")
def test_pictures_on_one_replica_in_some_steps(tp2xdp2, stage, tmp_path):
    assert_equals_one_process(tp2xdp2, llava_case(ON_ONE_REPLICA, engine=STAGES[stage]), tmp_path)


@pytest.mark.parametrize("stage", STAGES_3)
@pytest.mark.covering("3")
def test_zero_3_takes_pictures_only_if_all_replicas_have_them(tp2xdp2, stage, tmp_path):
    assert_equals_one_process(tp2xdp2, llava_case(ON_BOTH_REPLICAS, engine=STAGES_3[stage]), tmp_path)
    case = llava_case(ON_ONE_REPLICA, engine=STAGES_3[stage])
    messages = tp2xdp2.errors(train, case, tmp_path, 2)
    assert all("vision_tower" in message and "Use ZeRO stage 1 or 2" in message for message in messages)


def test_a_tower_that_is_never_used_does_not_decay(tp2, tmp_path):
    case = llava_case(pictured=())
    (run, _), _ = assert_equals_one_process(tp2, case, tmp_path)
    name = next(name for name in run.weights if name.endswith("patch_embedding.weight"))
    assert torch.equal(run.weights[name], case.model().model.vision_tower.embeddings.patch_embedding.weight)


def by_replica(row):
    return row // 2 % 2


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("micro_batch", [2, 4])
@pytest.mark.covering("4-2", "2-2", "2-1, overlapped", "2-2, offloaded")
def test_replicas_use_different_heads_of_one_shape(tp2xdp2, stage, micro_batch, tmp_path):
    case = two_heads_case(lambda row: row // micro_batch % 2, engine=STAGES[stage], micro_batch=micro_batch)
    runs, reference = assert_equals_one_process(tp2xdp2, case, tmp_path)
    assert runs[0].held < 0.55 * reference.held


@pytest.mark.parametrize("runs_both", [False, True])
def test_zero_3_refuses_replicas_with_different_heads(dp2, runs_both, tmp_path):
    case = two_heads_case(by_replica, model=partial(TwoHeads, runs_both=runs_both), engine=zero3())
    for message in dp2.errors(train, case, tmp_path, 1):
        assert "heads.0" in message
        assert "Use ZeRO stage 1 or 2" in message


class HandWritten(torch.optim.Optimizer):
    """It replaces its state and the weights, where torch's change them in place, and counts its steps in the group."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "steps": 0})

    def step(self, closure=None):
        for group in self.param_groups:
            group["steps"] += 1
            for weight in (each for each in group["params"] if each.grad is not None):
                self.state[weight]["mean"] = 0.5 * self.state[weight].get("mean", 0) + weight.grad
                weight.data = weight.data - group["lr"] / group["steps"] * self.state[weight]["mean"]


OPTIMIZERS = {
    "hand-written": HandWritten,
    "SGD with dampening": partial(torch.optim.SGD, lr=0.2, momentum=0.9, dampening=0.5, weight_decay=0.1),
    "fused AdamW": partial(torch.optim.AdamW, lr=1e-2, eps=1e-4, fused=True),
    "Adagrad": partial(torch.optim.Adagrad, lr=1e-2, lr_decay=0.5, initial_accumulator_value=0.1),
    "RMSprop": partial(torch.optim.RMSprop, lr=1e-3, momentum=0.5, eps=1e-3),
}


def by_step(row):
    return [0, 1, 0, 0, 1, 1][row // 8]


def with_optimizer(case, make):
    return replace(case, options=lambda model: case.options(model) | {"optimizers": (make(model.parameters()), None)})


@pytest.mark.parametrize("optimizer", marking("Adagrad", needs_lazy_adagrad, OPTIMIZERS))
@pytest.mark.parametrize("stage", ["1", "2, offloaded", "3"])
@pytest.mark.covering
def test_each_weight_has_its_own_step_count(dp2, stage, optimizer, tmp_path):
    case = two_heads_case(by_step, rows=48, engine=ALL_STAGES[stage], micro_batch=4)
    assert_equals_one_process(dp2, with_optimizer(case, OPTIMIZERS[optimizer]), tmp_path)


@pytest.mark.full
@needs_compiler
@pytest.mark.parametrize("stage", ["2, offloaded", "3, offloaded"])
def test_deepspeeds_cpu_adam_keeps_step_counts_too(dp2, stage, tmp_path):
    section = {"type": "AdamW", "params": {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1}}
    engine = {"deepspeed": ALL_STAGES[stage]["deepspeed"] | {"optimizer": section}}
    case = two_heads_case(by_step, rows=48, engine=engine, micro_batch=4)
    reference = with_optimizer(case, partial(torch.optim.AdamW, **section["params"]))
    assert_same_run(dp2.run(train, case, tmp_path / "ranks", 1), train(reference, tmp_path / "one"), case.model())


def test_an_optimizer_that_cannot_count_for_one_weight_is_refused_when_that_comes_back(dp2, tmp_path):
    nadam = partial(torch.optim.NAdam, lr=1e-2, eps=1e-4, weight_decay=0.1)
    assert_equals_one_process(dp2, with_optimizer(two_heads_case(lambda row: 0), nadam), tmp_path)
    assert_refused(
        dp2, "heads.1.weight has a gradient now", train, with_optimizer(two_heads_case(by_step), nadam), tmp_path, 1
    )


def test_a_quantizing_optimizer_leaves_an_unused_head_alone(dp2, tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    case = with_optimizer(two_heads_case(lambda row: 0), partial(bitsandbytes.optim.AdamW8bit, weight_decay=0.5))
    weights, start = dp2.run(train, case, tmp_path, 1)[0].weights, case.model().heads
    assert torch.equal(weights["heads.1.weight"], start[1].weight)
    assert not torch.equal(weights["heads.0.weight"], start[0].weight)


SAVED = {**ADAMW, **IN_ORDER, "save_strategy": "steps", "save_steps": 2}


@pytest.mark.parametrize(("source", "target", "stages"), [("tp2xdp2", "dp2", "13"), ("dp2", "tp2", "32")])
def test_step_counts_resume_on_another_layout(layouts, source, target, stages, tmp_path):
    before, after = (ALL_STAGES[stage] for stage in stages)
    job = two_heads_case(by_step, rows=48, arguments=SAVED, engine=before)
    assert_moves(layouts, job, source, target, tmp_path, engine=after)


def test_step_counts_resume_exactly(tp2xdp2, tmp_path):
    job = llava_case({16, 17}, arguments=SAVED)  # until the checkpoint, the tower has had no gradient
    unbroken = tp2xdp2.run(train, job, tmp_path / "unbroken", 2)[0]
    assert_identical(tp2xdp2.run(resume, job, tmp_path / "resumed", 2, tmp_path / "unbroken/checkpoint-2")[0], unbroken)


def trains_first_layer(*steps):
    def set_layer(step, model):
        model.model.layers[0].requires_grad_(step in steps)

    return {"on_step_begin": set_layer}


@pytest.mark.parametrize("stage", ALL_STAGES)
@pytest.mark.covering("1", "3")
def test_a_callback_freezes_and_thaws_a_layer(tp2xdp2, stage, tmp_path):
    case = Case(data=partial(make_rows, 32), arguments=ADAMW, engine=ALL_STAGES[stage], micro_batch=2)
    assert_equals_one_process(tp2xdp2, with_callback(case, **trains_first_layer(1, 3)), tmp_path)


def with_frozen_layer():
    model = make_model()
    model.model.layers[0].requires_grad_(False)
    return model


@pytest.mark.parametrize("stage", ["1", "2, overlapped", "3"])
@pytest.mark.covering("1", "3")
def test_thawing_a_layer_that_zero_has_left_out_is_refused(tp2xdp2, stage, tmp_path):
    case = Case(with_frozen_layer, engine=ALL_STAGES[stage], micro_batch=2)
    case = with_callback(with_optimizer(case, torch.optim.AdamW), **trains_first_layer(1, 2))
    assert_refused(tp2xdp2, "freeze it in on_train_begin", train, case, tmp_path, 2)


def skipping_batches(self, inherited, model, inputs, num_items_in_batch=None):
    if inputs["labels"].eq(-100).all():
        return torch.zeros(())
    return inherited(model, inputs, num_items_in_batch)


def test_a_replica_may_skip_its_backward_passes(tp2xdp2, tmp_path):
    rows = [row | ({"labels": [-100] * 11} if by_replica(at) else {}) for at, row in enumerate(make_rows())]
    case = Case(data=lambda: rows, arguments=IN_ORDER, micro_batch=2, trainer=subclass(training_step=skipping_batches))
    assert_equals_one_process(tp2xdp2, case, tmp_path)


@pytest.mark.parametrize("stage", [1, 2])
def test_a_loops_replicas_use_different_weights(tp2xdp2, stage, tmp_path):
    case = llava_case(ON_ONE_REPLICA)
    optimizer = partial(torch.optim.AdamW, lr=1e-2, eps=1e-4)
    loop = Loop(case.model, case.data, zero(stage), optimizer, collate=case.options(None)["data_collator"])
    assert_equals_plain_loop(tp2xdp2, loop, tmp_path)


class Chooser(torch.nn.ModuleList):
    def forward(self, pooled, task):
        return torch.stack([self[head](row) for row, head in zip(pooled, task.tolist(), strict=True)])


class ChoosingHeads(TwoHeads):
    def __init__(self):
        super().__init__()
        self.heads = Chooser(self.heads)

    def forward(self, input_ids, attention_mask, labels, task):
        pooled = self.backbone(input_ids, attention_mask).last_hidden_state.mean(1)
        logits = self.heads(pooled, task)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels)}


def test_zero_3_lets_replicas_differ_inside_a_leaf_module(dp2, tmp_path):
    engine = zero3(leaf_module={"classes": ["Chooser"]})
    case = two_heads_case(lambda row: by_replica(row) * (row >= 8), model=ChoosingHeads, engine=engine)
    assert_equals_one_process(dp2, case, tmp_path)
