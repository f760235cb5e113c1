"""Our trainers beside TRL's own in one process."""

from dataclasses import replace

import pytest
from cases import assert_same_run, zero, zero3
from trl_cases import assert_equals_trl, assert_follows_trl_in_bf16, assert_same_logs, make_trainer, train
from trl_jobs import JOBS, lora_for

LAYOUTS = {"tp2": ("tp2", zero(1)), "tp2xdp2": ("tp2xdp2", zero(2)), "zero3": ("tp2xdp2", zero3())}


@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.parametrize("family", ["llama", "smol"], ids=["untied", "tied"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", JOBS)
@pytest.mark.covering(
    "SFT-tp2xdp2-untied-full",
    "SFT-zero3-tied-lora",
    "DPO-tp2-tied-full",
    "KTO-tp2xdp2-untied-full",
    "Reward-tp2xdp2-tied-lora",
    "GRPO-zero3-untied-full",
    "RLOO-tp2xdp2-tied-lora",
    "Distillation-zero3-tied-full",
)
def test_equals_trl(layouts, method, layout, family, tuning, tmp_path):
    name, engine = LAYOUTS[layout]
    job = replace(JOBS[method], family=family, engine=engine, options=lora_for(method) if tuning == "lora" else dict)
    runs, reference = assert_equals_trl(layouts[name], job, tmp_path)
    assert runs[0].held < (0.35 if layout == "zero3" else 0.65) * reference.held
    assert min(runs[0].series("tokens_per_second_per_gpu")) > 0
    assert all(any(reference.series(figure)) for figure in job.figures)


@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.parametrize("method", JOBS)
@pytest.mark.covering("SFT-full", "DPO-lora", "Distillation-lora")
def test_zero_3_without_tp(dp2, method, tuning, tmp_path):
    job = replace(JOBS[method], engine=zero3(), options=lora_for(method) if tuning == "lora" else dict)
    assert_equals_trl(dp2, job, tmp_path)


@pytest.mark.parametrize("method", ["KTO", "Reward", "Distillation"])  # the others' are in their own files
@pytest.mark.covering("KTO")
def test_a_run_resumes_on_another_layout(tp2xdp2, tp4, method, tmp_path):
    job = JOBS[method]
    saving = replace(job, engine=zero3() | {"save_strategy": "steps", "save_steps": 1})
    _, reference = assert_equals_trl(tp2xdp2, saving, tmp_path)
    model, checkpoint = str(tmp_path / "model"), str(tmp_path / "ranks/checkpoint-1")
    resumed = tp4.run(train, job, model, tmp_path / "second", 4, resume_from_checkpoint=checkpoint)
    assert_same_logs(resumed, reference, job.figures, are_resumed=True)
    assert_same_run(resumed, reference, make_trainer(job, model, tmp_path / "start").model)


@pytest.mark.parametrize("method", JOBS)
@pytest.mark.covering("Distillation")
def test_bf16_follows_trl(tp2xdp2, method, tmp_path):
    assert_follows_trl_in_bf16(tp2xdp2, lambda function, *args: function(*args), JOBS[method], tmp_path)
