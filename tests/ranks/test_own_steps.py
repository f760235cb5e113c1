"""A script's own training step, optimizer and loss."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from cases import Case, assert_equals_one_process, assert_same_run, make_model, make_rows, train, zero
from loops import Loop, assert_equals_plain_loop, start
from scripts import ALL_STAGES, STAGES, assert_refused, subclass, warnings_of
from torch.nn.functional import cross_entropy

CASE = Case(micro_batch=2)


def twice(self, inherited, model, inputs, num_items_in_batch=None):
    changed = inputs | {"input_ids": inputs["input_ids"].flip(1)}
    return inherited(model, inputs, num_items_in_batch) + inherited(model, changed, num_items_in_batch)


@pytest.mark.parametrize("stage", ALL_STAGES)
@pytest.mark.covering("1", "2, overlapped", "3")
def test_a_training_step_with_two_backward_passes(tp2xdp2, stage, tmp_path):
    case = replace(CASE, engine=ALL_STAGES[stage], trainer=subclass(training_step=twice))
    assert_equals_one_process(tp2xdp2, case, tmp_path)


def bare_backward(self, inherited, model, inputs, num_items_in_batch=None):
    (loss := model(**inputs).loss).backward()
    return loss.detach()


def stepping(self, inherited, *args):
    loss = inherited(*args)
    self.optimizer.step()
    return loss


@pytest.mark.parametrize(
    ("step", "text"), [(bare_backward, "self.accelerator.backward(loss)"), (stepping, "calls optimizer.step()")]
)
def test_a_training_step_that_goes_around_the_trainer_is_refused(dp2, step, text, tmp_path):
    assert_refused(dp2, text, train, replace(CASE, trainer=subclass(training_step=step)), tmp_path, 1)


def by_layer(model):
    groups = [{"params": [weight], "lr": 0.9**place} for place, weight in enumerate(model.parameters())]
    return torch.optim.SGD(groups)


def create_optimizer(self, inherited, *args):
    self.optimizer = self.optimizer or by_layer(self.model)
    return self.optimizer


OWN_OPTIMIZERS = {
    "create_optimizer": replace(CASE, trainer=subclass(create_optimizer=create_optimizer)),
    "optimizer_cls_and_kwargs": replace(
        CASE, options=lambda model: {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9})}
    ),
}


@pytest.mark.parametrize("way", OWN_OPTIMIZERS)
def test_a_scripts_optimizer_is_used_and_refused_beside_the_configs(tp2, way, tmp_path):
    assert_equals_one_process(tp2, OWN_OPTIMIZERS[way], tmp_path)
    case = replace(OWN_OPTIMIZERS[way], engine={"deepspeed": {"optimizer": {"type": "SGD", "params": {"lr": 0.5}}}})
    assert_refused(tp2, f"its own {way}", train, case, tmp_path, 2)


def partly_frozen():
    model = make_model()
    model.model.norm.requires_grad_(False)
    return model


def with_idle_groups(parameters):
    weights = list(parameters)
    frozen, trained = ([each for each in weights if each.requires_grad == wanted] for wanted in (False, True))
    groups = [{"params": []}, {"params": trained[:5], "lr": 0.1}, {"params": frozen}, {"params": trained[5:]}]
    return torch.optim.SGD(groups, lr=0.5)


def with_scheduler(model):
    optimizer = with_idle_groups(model.parameters())
    rates = [lambda step, base=base: base**step for base in (0.9, 0.5, 0.1, 0.7)]
    return {"optimizers": (optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, rates))}


@pytest.mark.parametrize("stage", ["1", "3"])
def test_groups_with_nothing_to_train(tp2, stage, tmp_path):
    case = replace(CASE, model=partly_frozen, options=with_scheduler, engine=ALL_STAGES[stage])
    assert_equals_one_process(tp2, case, tmp_path)


def test_a_loops_groups_with_nothing_to_train(tp2, tmp_path):
    assert_equals_plain_loop(tp2, Loop(partly_frozen, optimizer=with_idle_groups), tmp_path)


def hooked(model):
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_step_post_hook(lambda *args: None)
    return optimizer


@pytest.mark.parametrize(
    ("make", "text"),
    [(hooked, "has a step hook"), (lambda model: torch.optim.SGD(model.model.parameters()), "lm_head.weight is train")],
    ids=["a hook", "a weight left out"],
)
def test_an_optimizer_that_would_act_otherwise_is_refused(tp2, make, text, tmp_path):
    assert_refused(
        tp2, text, train, replace(CASE, options=lambda model: {"optimizers": (make(model), None)}), tmp_path, 2
    )


def two_forward_passes(self, inherited, model, inputs, **options):
    return inherited(model, inputs, **options) + inherited(
        model, inputs | {"input_ids": inputs["input_ids"].flip(1)}, **options
    )


def checkpointed(reentrant):
    model = make_model()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def test_two_forward_passes_with_reentrant_checkpointing(tp2xdp2, tmp_path):
    case = replace(
        CASE, model=partial(checkpointed, True), engine=zero(2), trainer=subclass(compute_loss=two_forward_passes)
    )
    assert_equals_one_process(tp2xdp2, case, tmp_path / "held")
    case = replace(case, micro_batch=4)
    assert_equals_one_process(tp2xdp2, replace(case, model=partial(checkpointed, False)), tmp_path)
    assert all("use_reentrant=False" in message for message in tp2xdp2.errors(train, case, tmp_path, 2))


def mean_over_rows(self, inherited, model, inputs, **options):
    labels = inputs["labels"][:, 1:]
    losses = cross_entropy(model(**inputs).logits[:, :-1].transpose(1, 2), labels, reduction="none")
    return (losses.sum(1) / labels.ne(-100).sum(1)).mean()


def test_a_loss_that_is_a_mean_over_rows(tp2xdp2, tmp_path):
    case = replace(CASE, data=partial(make_rows, 19), trainer=subclass(compute_loss=mean_over_rows))
    declared = replace(case, engine={"loss_mean_over": "rows"})
    assert_same_run(tp2xdp2.run(train, declared, tmp_path, 2), train(case, tmp_path / "one"), case.model())

    even = replace(case, data=lambda: [row | {"labels": row["input_ids"]} for row in make_rows(8)])
    said = [tp2xdp2.run(warnings_of, train, each, tmp_path, 2)[0] for each in (case, declared, even, CASE)]
    assert ["loss_mean_over" in each for each in said] == [True, False, False, False]
    assert_refused(tp2xdp2, "one of rows, labels", train, replace(case, engine={"loss_mean_over": "row"}), tmp_path, 2)


@pytest.mark.parametrize("stage", ["1", "2, overlapped"])
def test_a_loop_in_deepspeeds_other_idioms(tp2, stage, tmp_path):
    loop = Loop(engine=STAGES[stage])

    def script(idiom):
        engine, _, loader, _ = start(loop, 2)
        for batch in loader:
            idiom(engine, engine(**batch).loss)
            engine.step()
        return [weight.detach().tolist() for weight in engine.parameters()]

    def coalescing(engine, loss):
        with engine.coalesce_grad_reduction():
            engine.backward(loss)

    assert tp2.run(script, coalescing) == tp2.run(script, lambda engine, loss: engine.backward(loss))
    assert_refused(tp2, "Call engine.backward(loss)", script, lambda engine, loss: loss.backward())
