"""KTO, whose KL term is that of the global batch on every layout."""

from dataclasses import replace

import pytest
from cases import make_model, zero, zero3
from trl_cases import assert_equals_trl
from trl_data import preferences
from trl_jobs import JOBS, lora

JOB = JOBS["KTO"]
PRECOMPUTED = JOB.having(precompute_ref_log_probs=True, precompute_ref_batch_size=3)

VARIANTS = {
    "a reference of another family": replace(JOB, options=lambda: {"ref_model": make_model("qwen2", seed=5)}),
    "precomputed": replace(PRECOMPUTED, engine=zero3()),
    "precomputed without the adapter": replace(PRECOMPUTED, options=lora()),
    "synced": replace(JOB, engine=zero(3)).having(sync_ref_model=True, ref_model_sync_steps=2),
    "checkpointed LoRA": replace(JOB, options=lora()).having(activation_checkpointing=True),
    "pairs": replace(JOB, data=preferences),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.covering("precomputed")
def test_variants(tp2xdp2, variant, tmp_path):
    _, reference = assert_equals_trl(tp2xdp2, VARIANTS[variant], tmp_path)
    assert max(reference.series("kl")) > 0.01


@pytest.mark.full
@pytest.mark.parametrize("job", [JOB, PRECOMPUTED], ids=["with a reference", "precomputed"])
def test_a_loss_without_the_kl_term(tp2xdp2, job, tmp_path):
    assert_equals_trl(tp2xdp2, job.having(loss_type="apo_zero_unpaired"), tmp_path)
