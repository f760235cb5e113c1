"""Each kind of reference that DPO can have."""

from dataclasses import replace

import pytest
import torch
from cases import assert_same_run, lora_model, make_model, zero, zero3
from datasets import load_from_disk
from trl_cases import assert_equals_trl, assert_same_logs, make_trainer, train
from trl_data import make_tokenizer, preferences, store
from trl_jobs import JOBS, lora

from hf_autotp.deferred import Values
from hf_autotp.engine.zero3 import held_values
from hf_autotp.parallel import linear

JOB = JOBS["DPO"]
PRECOMPUTED = {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 3}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}


def another_reference():
    return {"ref_model": make_model("qwen2", seed=5)}


def counting_rows(prediction):
    return {"rows": len(prediction.predictions)}


VARIANTS = {
    "a reference of another family": replace(JOB, options=another_reference),
    "precomputed by the policy": replace(JOB, arguments=PRECOMPUTED, engine=zero3()),
    "precomputed by a reference": replace(JOB, arguments=PRECOMPUTED, options=another_reference),
    "precomputed without the adapter": replace(JOB, arguments=PRECOMPUTED, options=lora()),
    "synced": replace(JOB, arguments=SYNCED),
    "synced under ZeRO-3": replace(JOB, arguments=SYNCED, engine=zero(3)),
    "weighted losses": replace(JOB, arguments={"loss_type": ["ipo", "hinge"], "use_weighting": True, "ld_alpha": 0.5}),
    "checkpointed LoRA with a saved head": replace(
        JOB, options=lora(modules_to_save=["lm_head"]), arguments={"activation_checkpointing": True}
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.covering("precomputed by a reference", "synced", "weighted losses")
def test_variants(tp2xdp2, variant, tmp_path):
    _, reference = assert_equals_trl(tp2xdp2, VARIANTS[variant], tmp_path)
    assert any(reference.series("rewards/margins"))


def test_compute_metrics_gets_both_rows_of_each_pair(tp2xdp2, tmp_path):
    def script(model):
        job = replace(JOB, options=lambda: {"compute_metrics": counting_rows})
        return make_trainer(job, model, tmp_path, 2).evaluate(preferences(6))["eval_rows"]

    assert tp2xdp2.run(script, store(tmp_path / "model")) == [12] * 4


def test_a_trained_adapter_is_its_own_reference_and_resumes(tp2, tp2xdp2, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2}
    job = replace(JOB, engine=saving, options=lambda: {"processing_class": make_tokenizer()})
    reference = train(job, lora_model(), tmp_path / "one")
    runs = tp2.run(train, job, lora_model(), tmp_path / "first", 2)
    assert_same_logs(runs, reference)
    assert reference.series("rewards/margins")[0] == 0

    checkpoint = str(tmp_path / "first/checkpoint-2")
    resumed = tp2xdp2.run(train, job, lora_model(), tmp_path / "second", 2, resume_from_checkpoint=checkpoint)
    assert_same_run(resumed, reference, lora_model())


def test_the_reference_is_split_and_never_whole(tp2, tmp_path):
    def script(model):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(linear, "gather_from_tp_region", None)
            patch.setattr(Values, "load", None)
            trainer = make_trainer(JOB, model, tmp_path, 2)
            trainer.train()
        assert all(weight.requires_grad for weight in trainer.ref_model.parameters())  # as TRL leaves them
        return [[held_values(p).shape for p in each.parameters()] for each in (trainer.model, trainer.ref_model)]

    for policy, reference in tp2.run(script, store(tmp_path / "model")):
        assert reference == policy != [parameter.shape for parameter in make_model().parameters()]


def test_precomputed_figures_are_reused_only_for_the_same_weights(tp2, tmp_path):
    preferences().save_to_disk(tmp_path / "data")
    job = replace(JOB, data=lambda *_, **__: load_from_disk(tmp_path / "data"), arguments=PRECOMPUTED)
    changed = make_model()
    with torch.no_grad():
        changed.lm_head.weight[-1] += 1  # a row that only the second rank holds

    def script(model):
        calls = []

        def counting(base):
            def compute_ref_log_probs(self, *args):
                calls.append(args)
                return base.compute_ref_log_probs(self, *args)

            return type("Counting", (base,), {"compute_ref_log_probs": compute_ref_log_probs})

        options = {"processing_class": make_tokenizer(), "eval_dataset": None}
        counted = replace(job, trainer=counting, options=lambda: options, engine={"eval_strategy": "no"})
        return list(make_trainer(counted, model, tmp_path, 2).train_dataset["ref_chosen_logps"]), len(calls)

    first, again, other = (tp2.run(script, model)[1] for model in (make_model(), make_model(), changed))
    assert (first[1], again[1], other[1]) == (7, 0, 7)
    assert first[0] == again[0] != other[0]
