"""TRL's trainers on CUDA and NCCL."""

from dataclasses import replace

import pytest
from cases import zero3
from gpus import needs_gpu
from trl_cases import (
    ON_ANY_DEVICE,
    assert_follows_trl_in_bf16,
    assert_groups_agree_and_replicas_differ,
    assert_same_logs,
    assert_same_training,
    make_trainer,
    train,
)
from trl_data import routed, store
from trl_jobs import JOBS, two_teachers

pytestmark = needs_gpu


# On a GPU TRL hands the head only the tokens that count, which in some of these micro-batches are none.
WITHOUT_TOKENS = {
    "two teachers": replace(JOBS["Distillation"], needs=two_teachers, data=routed, engine=zero3()),
    "truncated": replace(JOBS["GRPO"], micro_batch=1).having(mask_truncated_completions=True),
}


@pytest.mark.parametrize("job", (JOBS | WITHOUT_TOKENS).values(), ids=JOBS | WITHOUT_TOKENS)
def test_fp32_equals_one_process(two_by_two, one, job, tmp_path):
    model = store(tmp_path / "model")
    job = job.having(**ON_ANY_DEVICE)
    runs = two_by_two.run(train, job, model, tmp_path / "ranks", 2)
    (reference,) = one.run(train, job, model, tmp_path / "one")
    # DPO's first margins are zero but for rounding, which on a GPU varies with a weight's place in ZeRO's buffer.
    for run in (*runs, reference):
        run.logs[0].pop("rewards/accuracies", None)
    assert_same_logs(runs, reference, job.figures)
    assert_same_training(job, runs, reference, make_trainer(job, model, tmp_path / "start").model)


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_bf16_follows_one_process(two_by_two, one, job, tmp_path):
    assert_follows_trl_in_bf16(two_by_two, lambda *call: one.run(*call)[0], job, tmp_path)


def test_distillation_in_bf16_under_zero_3(two_by_two, one, tmp_path):
    job = replace(JOBS["Distillation"], engine=zero3())
    assert_follows_trl_in_bf16(two_by_two, lambda *call: one.run(*call)[0], job, tmp_path)


@pytest.mark.parametrize("engine", [{}, zero3(), {"autotp_fp8": True}], ids=["1", "3", "fp8"])
def test_in_bf16_a_group_samples_alike_and_replicas_differ(two_by_two, engine, tmp_path):
    assert_groups_agree_and_replicas_differ(two_by_two, replace(JOBS["GRPO"], engine=engine | {"bf16": True}), tmp_path)
