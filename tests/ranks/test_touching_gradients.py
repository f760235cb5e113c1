"""A script's gradient hooks, changes to gradients and penalties are served, or stopped with a way out that works."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from cases import (
    Case,
    assert_equals_one_process,
    lora_model,
    make_model,
    make_rows,
    make_trainer,
    rank,
    train,
    zero,
    zero3,
)
from loops import CLIP, Loop, start
from scripts import (
    ADAMW,
    ALL_STAGES,
    STAGES,
    assert_refused,
    l1_penalty,
    warnings_of,
    with_callback,
    with_penalty,
)

from hf_autotp import full_gradients, full_weights

CASE = Case(partial(make_model, "smol"), micro_batch=2)
EMBEDDING, OLD_TOKENS = "model.embed_tokens.weight", 50


def edit_gradients(step, model):
    with full_gradients(model) as gradients:
        gradients[EMBEDDING][:OLD_TOKENS] = 0
        for gradient in gradients.values():
            gradient.div_(gradient.norm() + 0.1).clamp_(-0.02, 0.02)


@pytest.mark.parametrize("stage", ALL_STAGES)
@pytest.mark.covering("1", "2, offloaded", "3")
def test_full_gradients_at_every_stage(tp2xdp2, stage, tmp_path):
    case = with_callback(replace(CASE, engine=ALL_STAGES[stage]), on_pre_optimizer_step=edit_gradients)
    assert_equals_one_process(tp2xdp2, case, tmp_path)


def test_a_callback_that_reads_grad_is_warned(dp2, tmp_path):
    case = with_callback(CASE, on_pre_optimizer_step=lambda step, model: [p.grad for p in model.parameters()])
    assert all("hf_autotp.full_gradients" in each for each in dp2.run(warnings_of, train, case, tmp_path, 1))


def add_hooks(model):
    def zero_old_rows(gradient):
        gradient = gradient.clone()
        gradient[:OLD_TOKENS] = 0
        return gradient

    layer = model.model.layers[0]
    model.get_parameter(EMBEDDING).register_hook(zero_old_rows)
    for weight in (layer.input_layernorm.weight, layer.self_attn.k_proj.weight, layer.mlp.down_proj.weight):
        weight.register_hook(lambda gradient: gradient.roll(1, -1).flip(0))
    return model


@pytest.mark.parametrize("stage", ["1", "2, overlapped", "3"])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("layout", ["tp2xdp2", "tp4"])
@pytest.mark.covering
def test_a_gradient_hook_gets_the_full_gradient(layouts, layout, when, stage, tmp_path):
    case = replace(CASE, engine=ALL_STAGES[stage])
    if when == "before":
        case = replace(case, model=lambda: add_hooks(CASE.model()))
    else:
        case = with_callback(case, on_train_begin=lambda step, model: add_hooks(model))
    assert_equals_one_process(layouts[layout], case, tmp_path)


def test_a_hook_on_the_first_rank_alone_may_watch(tp2, tmp_path):
    def script():
        trainer, shapes = make_trainer(CASE, tmp_path, 2), set()
        if rank() == 0:
            trainer.model.lm_head.weight.register_hook(lambda gradient: shapes.add(gradient.shape))
        trainer.train()
        return shapes

    assert tp2.run(script) == [{(67, 36)}, set()]


def test_a_hook_after_accumulation_is_refused(tp2, tmp_path):
    def add(step, model):
        model.lm_head.weight.register_post_accumulate_grad_hook(lambda weight: None)

    assert_refused(tp2, "Use register_hook", train, with_callback(CASE, on_train_begin=add), tmp_path, 2)


def norm_penalty(model):
    return 1e-2 * sum(weight.float().view(-1).norm() for weight in model.parameters())


PENALTIES = {"L1": (l1_penalty, CASE.model), "norms": (norm_penalty, CASE.model), "LoRA": (l1_penalty, lora_model)}


@pytest.mark.parametrize("name", PENALTIES)
@pytest.mark.parametrize(("layout", "stage"), [("tp2xdp2", "1"), ("tp4", "2")])
@pytest.mark.covering
def test_a_penalty_in_the_loss_gets_full_weights(layouts, layout, stage, name, tmp_path):
    penalty, model = PENALTIES[name]
    case = replace(CASE, model=model, engine=STAGES[stage], trainer=with_penalty(penalty))
    case = replace(case, arguments={"eval_strategy": "epoch"}, options=lambda model: {"eval_dataset": make_rows(3)})
    assert_equals_one_process(layouts[layout], case, tmp_path)


def test_a_penalty_on_the_distance_from_the_start(tp2, tmp_path):
    starts = []

    def remember(step, model):
        starts[:] = [weight.detach().clone() for weight in model.parameters()]

    def distance(model):
        return sum((weight - old).pow(2).sum() for weight, old in zip(model.parameters(), starts, strict=True))

    case = with_callback(replace(CASE, trainer=with_penalty(distance), arguments=ADAMW), on_train_begin=remember)
    assert_equals_one_process(tp2, case, tmp_path)


def test_under_zero_3_a_penalty_is_refused_and_its_gradient_can_be_added(dp2, tmp_path):
    case = replace(CASE, engine=zero3(), arguments={"max_grad_norm": 0})
    penalised = replace(case, trainer=with_penalty(l1_penalty))
    assert_refused(dp2, "hf_autotp.full_gradients", train, penalised, tmp_path, 1)

    def add_gradient(step, model):
        with full_weights(model, write_back=False) as weights, full_gradients(model) as gradients:
            for name, gradient in gradients.items():
                gradient += 1e-3 * weights[name].sign()

    run = dp2.run(train, with_callback(case, on_pre_optimizer_step=add_gradient), tmp_path / "ranks", 1)[0]
    torch.testing.assert_close(run.weights, train(penalised, tmp_path / "one").weights, rtol=0, atol=1e-5)


def loop_with_habits(engine):
    engine, _, loader, _ = start(Loop(engine=engine), 2, lr_scheduler=None)
    for batch in loader:
        loss = engine.compute_loss(batch)
        engine.backward(loss + l1_penalty(engine) if engine.zero_optimization_stage() < 3 else loss)
        if engine.is_gradient_accumulation_boundary():
            edit_gradients(0, engine)
        engine.step()
    with full_weights(engine, write_back=False) as weights:
        return weights


@pytest.mark.parametrize("stage", ["1", "2, offloaded", "3"])
@pytest.mark.covering("2, offloaded")
def test_a_loop_with_a_penalty_and_changed_gradients(tp2xdp2, stage, tmp_path):
    model, loop = CASE.model(), Loop()
    optimizer = loop.optimizer(model.parameters())
    for batch in torch.utils.data.DataLoader(loop.data(), 8, collate_fn=loop.collate):
        (model(**batch).loss + (0 if stage == "3" else l1_penalty(model))).backward()
        edit_gradients(0, model)
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
    weights = tp2xdp2.run(loop_with_habits, ALL_STAGES[stage])[0]
    torch.testing.assert_close(weights, dict(model.named_parameters()), rtol=0, atol=1e-5)


def test_a_loops_penalty_from_before_the_forward_pass_is_refused(tp2):
    def script():
        engine, _, loader, _ = start(Loop(), 2)
        for batch in loader:
            engine.backward(l1_penalty(engine) + engine.compute_loss(batch))

    assert_refused(tp2, "between the forward and the backward pass", script)


def test_a_callback_skips_a_step_with_zero_grad(tp2xdp2, tmp_path):
    class Skipping(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
            if state.global_step == 1:
                optimizer.zero_grad()

    case = replace(CASE, arguments=ADAMW, engine=zero(2), options=lambda model: {"callbacks": [Skipping()]})
    assert_equals_one_process(tp2xdp2, case, tmp_path)


def test_ranks_that_compute_different_losses_are_stopped(tp2, tmp_path):
    case = replace(CASE, trainer=with_penalty(lambda model: rank()))
    assert all("disagree on the loss" in message for message in tp2.errors(train, case, tmp_path, 2))
