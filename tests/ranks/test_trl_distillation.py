"""Each kind of divergence and of teacher."""

from dataclasses import replace
from unittest.mock import patch

import pytest
from cases import OFFLOAD_BOTH, lora_model, make_model, zero3
from scripts import assert_refused
from trl_cases import assert_equals_trl, make_trainer
from trl_data import prompts, routed, store
from trl_jobs import JOBS, lora, two_teachers

from hf_autotp.deferred import Values
from hf_autotp.engine.zero3 import held_values
from hf_autotp.parallel import linear

JOB = JOBS["Distillation"]
GREEDY = replace(JOB, trainer=lambda base: base).having(top_k=1)  # the model itself generates


def taught_by(name):
    return lambda: {"teacher_model": make_model(name, seed=5)}


def streamed(count=19, seed=0):
    return prompts(count, seed).to_iterable_dataset()


VARIANTS = {
    "forward KL": JOB.having(beta=0),
    "Jensen-Shannon, of a capped and a scaled head": replace(JOB, family="gemma2", needs=taught_by("granite")).having(
        beta=0.3
    ),
    "a capped teacher": replace(JOB, family="granite", needs=taught_by("gemma2")),
    "two teachers": replace(JOB, needs=two_teachers, data=routed),
    "two teachers under ZeRO-3": replace(JOB, needs=two_teachers, data=routed, engine=zero3()),
    "a teacher with an adapter": replace(JOB, needs=lambda: {"teacher_model": lora_model()}),
    "a saved head": replace(JOB, options=lora(modules_to_save=["lm_head"]), engine=zero3()),
    "a stream": replace(JOB, data=streamed, held_out=4).having(max_steps=2),
    "its own completions": GREEDY.having(activation_checkpointing=True),
    "its own completions under ZeRO-3": replace(GREEDY, engine=zero3()),
    "its own completions, offloaded": replace(GREEDY, engine=zero3(**OFFLOAD_BOTH)).having(eval_on_start=True),
    "its own completions from mixers": replace(GREEDY, family="qwen3_next"),
    "its own completions with LoRA": replace(GREEDY, options=lora()),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.covering("two teachers", "its own completions")
def test_variants(tp2xdp2, variant, tmp_path):
    assert_equals_trl(tp2xdp2, VARIANTS[variant], tmp_path)


@pytest.mark.full
def test_a_named_teacher_under_zero_3(tp2xdp2, tmp_path):
    teacher = store(tmp_path / "teacher", seed=5)
    assert_equals_trl(tp2xdp2, replace(JOB, needs=lambda: {"teacher_model": teacher}, engine=zero3()), tmp_path)


def test_a_named_teacher_is_split_and_no_logits_are_whole(tp2, tmp_path):
    def script(model):
        with patch.object(linear, "gather_from_tp_region", None), patch.object(Values, "load", None):
            trainer = make_trainer(replace(JOB, needs=lambda: {"teacher_model": model}), model, tmp_path, 2)
            trainer.train()
        models = trainer.model, *trainer.teacher_models.values()
        return [[held_values(weight).shape for weight in each.parameters()] for each in models]

    for student, teacher in tp2.run(script, store(tmp_path / "model")):
        assert teacher == student != [parameter.shape for parameter in make_model().parameters()]


def test_a_teacher_whose_head_has_trained_tokens_is_refused(tp2, tmp_path):
    job = replace(JOB, needs=lambda: {"teacher_model": lora_model("smol", trainable_token_indices=[3])})
    assert_refused(tp2, "Merge its adapter first", make_trainer, job, store(tmp_path / "model"), tmp_path, 2)
