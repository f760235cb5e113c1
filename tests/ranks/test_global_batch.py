"""`autotp_keep_global_batch`: a script that moves over keeps the batch that all its processes made."""

from dataclasses import replace

import pytest
import torch
from cases import GLOBAL_BATCH, Case, assert_same_run, make_model, train
from releases import OUR_TRL, needs_our_trl

import hf_autotp

KEEP = {"autotp_keep_global_batch": True}
MICRO_BATCH, ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


@pytest.mark.parametrize("config", [{}, {ACCUMULATION: 2, "train_batch_size": GLOBAL_BATCH}], ids=["flags", "config"])
def test_four_processes_train_with_the_batch_that_they_had(tp2xdp2, config, tmp_path):
    case = Case(engine=KEEP | {"gradient_accumulation_steps": 2, "deepspeed": config or None})  # 1 x 2 x 4 rows
    assert_same_run(tp2xdp2.run(train, case, tmp_path / "ranks", 2), train(Case(), tmp_path / "one"), make_model())


def accumulations(folder):
    def accumulation(args):
        return hf_autotp.Trainer(make_model(), args).args.gradient_accumulation_steps

    plain = hf_autotp.TrainingArguments(folder, autotp_size=2, gradient_accumulation_steps=3)
    kept, late = replace(plain, **KEEP), replace(plain)
    late.autotp_keep_global_batch = True
    auto = hf_autotp.TrainingArguments(folder, autotp_size="auto", autotp_seq_len=8, **KEEP)
    hf_autotp.Trainer(make_model(), auto)
    rows = auto.per_device_train_batch_size * auto.gradient_accumulation_steps
    return list(map(accumulation, (plain, kept, kept, replace(kept), late))), rows


def test_it_is_off_by_default_and_multiplies_once(tp2, tmp_path):
    assert tp2.run(accumulations, tmp_path) == [([3, 6, 6, 6, 6], 16)] * 2


def generation_batches(folder):
    batch = {"autotp_size": 2, "per_device_train_batch_size": 2, "num_generations": 2, "bf16": False}
    sizes = {"gradient_accumulation_steps": 3}, {"steps_per_generation": 5}, {"generation_batch_size": 12}
    return [OUR_TRL.GRPOConfig(folder, **batch, **KEEP, **each).generation_batch_size for each in sizes]


@needs_our_trl
def test_grpo_generates_as_many_rows_as_its_processes_did(tp2, tmp_path):
    assert tp2.run(generation_batches, tmp_path) == [[2 * 2 * 3, 2 * 2 * 5, 12]] * 2


def batch_of_a_loop(config):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    engine, *_ = hf_autotp.initialize(model=model, optimizer=optimizer, config=config, autotp_size=2, **KEEP)
    return engine.train_micro_batch_size_per_gpu(), engine.gradient_accumulation_steps()


@pytest.mark.parametrize(
    ("config", "batch"),
    [
        ({MICRO_BATCH: 3}, (3, 2)),
        ({MICRO_BATCH: 3, ACCUMULATION: 2, "train_batch_size": 12}, (3, 4)),
        ({MICRO_BATCH: 3, "train_batch_size": 12}, (3, 4)),
        ({"train_batch_size": 12}, (6, 2)),
    ],
)
def test_a_loop_keeps_deepspeeds_micro_batch_and_global_batch(tp2, config, batch):
    assert tp2.run(batch_of_a_loop, config) == [batch] * 2


def test_it_must_be_a_boolean(tmp_path):
    with pytest.raises(hf_autotp.RefusalError, match=r"autotp_keep_global_batch is 64. Give True or False"):
        hf_autotp.TrainingArguments(tmp_path, autotp_keep_global_batch=64)
