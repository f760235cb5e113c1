"""A script's own code on weights is served, or stopped with a way out that works."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from cases import (
    Case,
    assert_equals_one_process,
    assert_same_run,
    finish,
    lora_model,
    make_model,
    make_trainer,
    rank,
    train,
    zero,
    zero3,
)
from deepspeed.runtime.zero import GatheredParameters
from interrupted import EVALUATES, JOB, assert_identical, resume
from scripts import (
    ALL_STAGES,
    STAGES,
    assert_refused,
    clamp_weights,
    refusal_of,
    warnings_of,
    with_callback,
)
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from hf_autotp import full_gradients, full_weights
from hf_autotp.engine.copies import ReplicatedWeights

CASE = Case(partial(make_model, "smol"), micro_batch=2)
EMBEDDING, OLD_TOKENS = "model.embed_tokens.weight", 50


@torch.no_grad()
def clamp_in_place(step, model):
    for weight in model.parameters():
        weight.clamp_(-0.15, 0.9)


def assign_to_data(step, model):
    for weight in model.parameters():
        weight.data = weight.data.clamp(-0.15, 0.9)


def prune(step, model):
    mask = (torch.arange(50 * 36).view(50, 36) % 3 > 0).float()  # of the full weight
    model.model.layers[0].mlp.up_proj.weight.data.mul_(mask)


def prune_small(step, model):
    for weight in model.parameters():
        weight.data[weight.abs() < torch.tensor(0.01).type_as(weight)] = 0


EDITS = {
    "by a condition": prune_small,
    "through data": clamp_weights,
    "in place": clamp_in_place,
    "by assignment": assign_to_data,
    "a mask": prune,
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("stage", ["1", "2", "2, offloaded"])
@pytest.mark.covering
def test_a_callbacks_changes_to_weights_last(tp2xdp2, stage, edit, tmp_path):
    case = with_callback(replace(CASE, engine=STAGES[stage]), on_step_end=EDITS[edit])
    assert_equals_one_process(tp2xdp2, case, tmp_path)


def test_a_change_reaches_a_checkpoints_master_weights_and_no_other_loses_digits(tp2xdp2, tmp_path):
    job = with_callback(replace(JOB, engine={"bf16": True}), on_step_end=clamp_weights)
    unbroken = tp2xdp2.run(train, job, tmp_path / "unbroken", 2)[0]
    assert_identical(tp2xdp2.run(resume, job, tmp_path / "resumed", 2, tmp_path / "unbroken/checkpoint-2")[0], unbroken)

    def touch(step, model):
        model.model.norm.weight.data.add_(0)

    plain = replace(JOB, engine={"bf16": True}, arguments={**JOB.arguments, "save_strategy": "no"})
    touched, untouched = (
        tp2xdp2.run(train, each, tmp_path / str(at), 2)[0]
        for at, each in enumerate([with_callback(plain, on_step_end=touch), plain])
    )
    assert_identical(touched, untouched)


def clamp_gathered(step, model):
    with GatheredParameters(list(model.parameters()), modifier_rank=0):
        clamp_weights(step, model)


@pytest.mark.parametrize(
    ("engine", "edit"), [(zero(3), clamp_weights), (zero3(), clamp_gathered)], ids=["kept gathered", "gathered"]
)
def test_zero_3_keeps_changes_to_weights_that_are_at_hand(dp2, engine, edit, tmp_path):
    assert_equals_one_process(dp2, with_callback(replace(CASE, engine=engine), on_step_end=edit), tmp_path)


def restore_old_rows(step, model):
    model.get_parameter(EMBEDDING).data[:OLD_TOKENS] = 0


def normalise(step, model):
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data.div_(weight.data.norm())


def on_first_rank(edit):
    return lambda step, model: edit(step, model) if rank() == 0 else None


@pytest.mark.parametrize(
    "edit", [restore_old_rows, normalise, on_first_rank(restore_old_rows)], ids=["rows", "norm", "one"]
)
def test_a_change_that_takes_a_shard_for_the_weight_is_refused(tp2, edit, tmp_path):
    assert_refused(tp2, "hf_autotp.full_weights", train, with_callback(CASE, on_step_end=edit), tmp_path, 2)


def test_a_change_on_one_replica_is_refused(dp2, tmp_path):
    case = with_callback(CASE, on_step_end=on_first_rank(clamp_weights))
    assert_refused(dp2, "The replicas disagree on", train, case, tmp_path, 1)


def test_a_statistic_of_a_shard_is_warned_of_and_a_description_is_not(tp2, tmp_path):
    norms = with_callback(CASE, on_step_end=lambda step, model: [p.norm() for p in model.parameters()])
    assert (
        "norm of model.embed_tokens.weight covers one rank's shard"
        in tp2.run(warnings_of, train, norms, tmp_path, 2)[0]
    )

    def harmless(step, model):
        model.zero_grad()
        deepcopy(model.state_dict())
        return [(p.shape, p.numel(), p.dtype, p.requires_grad, repr(p)) for p in model.parameters()]

    assert "The script" not in tp2.run(warnings_of, train, with_callback(CASE, on_step_end=harmless), tmp_path, 2)[0]


def averaging(weights_of):
    """Ends a run with the mean of each step's weights."""
    sums = {}

    def add(step, model):
        with weights_of(model) as weights:
            for name, weight in weights.items():
                sums[name] = weight.clone() if step == 1 else sums[name] + weight

    def put_back(step, model):
        with weights_of(model) as weights:
            for name, weight in weights.items():
                weight.copy_(sums[name] / step)

    return {"on_step_end": add, "on_train_end": put_back}


class own_weights:
    def __init__(self, model):
        self.model = model

    def __enter__(self):
        return {name: weight.data for name, weight in self.model.named_parameters()}

    def __exit__(self, *error):
        pass


def test_a_running_mean_of_the_shards_is_right_and_under_zero_3_refused(tp2xdp2, tmp_path):
    case = with_callback(CASE, **averaging(own_weights))
    assert_equals_one_process(tp2xdp2, case, tmp_path)
    assert_refused(tp2xdp2, "hf_autotp.full_weights", train, replace(case, engine=zero3()), tmp_path, 2)


def test_torchs_averaged_model_is_right_and_under_zero_3_refused(tp2, tmp_path):
    averages = []

    def average(step, model):
        if step == 1:
            averages[:] = [AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))]
        averages[0].update_parameters(model)
        model.load_state_dict(averages[0].module.state_dict())

    case = with_callback(CASE, on_step_end=average)
    assert_equals_one_process(tp2, case, tmp_path)
    assert_refused(tp2, "cannot be copied under ZeRO-3", train, replace(case, engine=zero3()), tmp_path, 2)


def rescale_rows(step, model):
    with full_weights(model, "lm_head.weight", "*.0.mlp.*") as weights:
        assert len(weights) == 4
        weights["lm_head.weight"][:OLD_TOKENS] *= 0.5
        weights["model.layers.0.mlp.up_proj.weight"] /= weights["model.layers.0.mlp.up_proj.weight"].norm() / 4


@pytest.mark.parametrize("stage", ALL_STAGES)
@pytest.mark.covering("1", "3, offloaded")
def test_full_weights_at_every_stage(tp2xdp2, stage, tmp_path):
    case = with_callback(replace(CASE, engine=ALL_STAGES[stage]), on_train_begin=rescale_rows, on_step_end=rescale_rows)
    assert_equals_one_process(tp2xdp2, with_callback(case, **averaging(full_weights)), tmp_path)


def test_full_weights_of_a_frozen_part_before_training(tp2xdp2, tmp_path):
    case = Case(partial(lora_model, "smol"), engine=zero3(), micro_batch=2)

    def script(folder, tp=None):
        trainer = make_trainer(case, folder, tp)
        with full_weights(trainer.model.get_input_embeddings()) as weights:
            weights["weight"][3::2] *= 2 + rank()  # the first rank's change counts
        return finish(trainer, folder)

    assert_same_run(tp2xdp2.run(script, tmp_path / "ranks", 2), script(tmp_path / "one"), case.model())


def test_full_weights_gives_master_weights_and_names_a_wrong_pattern(tp2, tmp_path):
    def script():
        trainer = make_trainer(replace(CASE, engine={"bf16": True}), tmp_path, 2)
        trainer.train()
        with full_weights(trainer.model, EMBEDDING, write_back=False) as weights:
            pass
        refusals = (refusal_of(lend(trainer.model, "*.wieght").__enter__) for lend in (full_weights, full_gradients))
        return weights[EMBEDDING], *refusals, refusal_of(full_gradients(trainer.model).__enter__)

    weight, *refusals, too_late = tp2.run(script)[1]
    assert (weight.shape, weight.dtype) == ((67, 36), torch.float32)
    assert not torch.equal(weight, weight.bfloat16().float())
    assert all("'*.wieght' matches no weight" in refusal for refusal in refusals)
    assert "Call it in on_pre_optimizer_step" in too_late


def test_what_a_script_makes_of_a_shard_prints_and_is_stored_as_a_plain_tensor(tp2, tmp_path):
    def script():
        model = make_trainer(CASE, tmp_path, 2).model
        weight, file = model.model.layers[0].mlp.up_proj.weight, tmp_path / f"{rank()}.pt"
        said = warnings_of(torch.save, [model.state_dict(), weight], file)
        return said, f"{weight.detach().mul(0).sum():.1f}", repr(weight), type(torch.load(file)[1])

    said, formatted, printed, kind = tp2.run(script)[0]
    assert "stores one rank's part of" in said
    assert (formatted, kind) == ("0.0", torch.nn.Parameter)
    assert printed.startswith("Parameter containing:\ntensor(")


@pytest.mark.parametrize("stage", ["1", "3"])
def test_a_plain_run_looks_for_changed_weights_only_at_its_start(tp2, stage, tmp_path):
    def script():
        case = replace(JOB, engine=ALL_STAGES[stage] | {"bf16": True}, arguments={**JOB.arguments, **EVALUATES})
        with patch.object(ReplicatedWeights, "find_edited", return_value=()) as search:
            train(case, tmp_path, 2)
        return search.call_count

    assert tp2.run(script) == [1, 1]
