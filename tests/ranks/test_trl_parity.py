"""Our trainers beside TRL's own in one process."""

from dataclasses import replace

import pytest
from cases import zero, zero3
from trl_cases import JOBS, assert_equals_trl, lora

LAYOUTS = {"tp2": ("tp2", zero(1)), "tp2xdp2": ("tp2xdp2", zero(2)), "zero3": ("tp2xdp2", zero3())}


def adapter(method, tuning):
    return lora(task_type="SEQ_CLS" if method == "Reward" else "CAUSAL_LM") if tuning == "lora" else dict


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
    job = replace(JOBS[method], family=family, engine=engine, options=adapter(method, tuning))
    runs, reference = assert_equals_trl(layouts[name], job, tmp_path)
    assert runs[0].held < (0.35 if layout == "zero3" else 0.65) * reference.held
    assert all(any(reference.series(figure)) for figure in job.figures)


@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.parametrize("method", JOBS)
@pytest.mark.covering("SFT-full", "DPO-lora", "Distillation-lora")
def test_zero_3_without_tp(dp2, method, tuning, tmp_path):
    job = replace(JOBS[method], engine=zero3(), options=adapter(method, tuning))
    assert_equals_trl(dp2, job, tmp_path)
