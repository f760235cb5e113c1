"""Training on ranks gives the losses, gradient norms and weights of one process."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from cases import Case, assert_equals_one_process, assert_same_run, make_model, make_rows, pad_rows, rank, train, zero
from models import FAMILIES
from processes import Ranks


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.covering
def test_each_family_equals_one_process_and_is_really_split(ranks, family, stage, tmp_path):
    case = Case(partial(make_model, family), engine=zero(stage), micro_batch=stage)
    runs, reference = assert_equals_one_process(ranks, case, tmp_path)

    # Above 1/TP by the norms, by copied key-value heads, and by a third of SmolLM2's heads.
    share = 1 / ranks.tp + 0.07
    if family == "gpt_neox" and ranks.tp == 4:  # a rank has two of its five heads, which hold half of its weights
        share += (2 / 5 - 1 / 4) / 2
    assert max(run.held for run in runs) < reference.held * share


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "smol"])
@pytest.mark.covering("tp2xdp2-qwen3-False", "tp4-smol-True")
def test_gradient_checkpointing_with_rows_of_many_lengths(ranks, family, reentrant, tmp_path):
    arguments = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    case = Case(partial(make_model, family), partial(make_rows, lengths=(2, 7, 12, 3, 9)), arguments, zero(2))
    assert_equals_one_process(ranks, case, tmp_path)


def test_fewer_tokens_than_ranks(tp4, tmp_path):
    assert_equals_one_process(tp4, Case(data=partial(make_rows, lengths=(2, 3))), tmp_path)


def other_data_on_followers(rows, tp):
    if rank() % tp:
        rows = make_rows(len(rows) + 1, lengths=(5 + rank(),), seed=rank())
    return pad_rows(rows)


@pytest.mark.covering("tp2xdp2")
def test_a_followers_collator_is_never_used(ranks, tmp_path):
    collator = partial(other_data_on_followers, tp=ranks.tp)
    assert_equals_one_process(ranks, Case(options=lambda model: {"data_collator": collator}), tmp_path)


@pytest.mark.covering("tp2xdp2")
def test_ranks_that_drew_other_weights_get_those_of_the_first(ranks, tmp_path):
    assert_equals_one_process(ranks, Case(lambda: make_model(seed=rank())), tmp_path)


@pytest.mark.covering("tp4")
def test_eager_attention_with_uneven_heads(ranks, tmp_path):
    assert_equals_one_process(ranks, Case(partial(make_model, "smol", attn_implementation="eager")), tmp_path)


def test_one_key_value_head(tp4, tmp_path):
    assert_equals_one_process(tp4, Case(partial(make_model, "qwen3", num_key_value_heads=1)), tmp_path)


def partly_frozen():
    model = make_model()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in ("embed", "layers.0", "k_proj", "lm_head")))
    return model


def test_frozen_weights_stay_frozen(tp2xdp2, tmp_path):
    runs, _ = assert_equals_one_process(tp2xdp2, Case(partly_frozen), tmp_path)
    assert torch.equal(runs[0].weights["lm_head.weight"], partly_frozen().lm_head.weight)


def test_adamw_with_weight_decay(tp2xdp2, tmp_path):
    arguments = {"optim": "adamw_torch", "learning_rate": 1e-2, "weight_decay": 0.5, "adam_epsilon": 1e-4}
    assert_equals_one_process(tp2xdp2, Case(partial(make_model, "qwen3"), arguments=arguments), tmp_path)


def test_zero_2_on_three_replicas(tmp_path):
    """Above DP 2, gradients are reduced after each micro-batch. The last replica ends on a filler."""
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    case = Case(data=partial(make_rows, 22), engine={**zero(2), **batches})
    with Ranks(2, 3) as ranks:
        runs = ranks.run(train, case, tmp_path / "ranks", 2)
    reference = train(replace(case, arguments={"per_device_train_batch_size": 12}), tmp_path / "one")
    assert_same_run(runs, reference, case.model())


def test_autotp_size_1_keeps_the_engine_and_splits_nothing(dp2, tmp_path):
    runs, reference = assert_equals_one_process(dp2, Case(), tmp_path)
    assert runs[0].held == reference.held
