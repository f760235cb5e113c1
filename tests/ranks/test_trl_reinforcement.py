"""GRPO and RLOO: their options, their sampling, and a generation batch across a resume."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pandas as pd
import pytest
import torch
from cases import GLOBAL_BATCH, OFFLOAD_BOTH, lora_model, make_model, rank, zero, zero3
from scripts import assert_refused
from trl.trainer.utils import permute_sequence_dict
from trl_cases import (
    assert_equals_trl,
    assert_groups_agree_and_replicas_differ,
    assert_same_logs,
    assert_same_training,
    make_trainer,
    sampled,
    train,
)
from trl_data import make_tokenizer, prompts, store
from trl_jobs import JOBS, length, lora

import hf_autotp.trl
from hf_autotp.deferred import Values
from hf_autotp.engine.zero3 import held_values
from hf_autotp.parallel import linear

GRPO, RLOO = JOBS["GRPO"], JOBS["RLOO"]
TWICE = GRPO.having(num_iterations=2, epsilon=0.02)  # so that the second pass clips


def with_reward_model():
    model = make_model("qwen2", "SequenceClassification", seed=5, num_labels=1)
    return {"reward_funcs": [length, model], "reward_processing_classes": [None, make_tokenizer()]}


def trained_adapter():
    return {"model": lora_model(), "processing_class": make_tokenizer()}


def streamed(count=3, seed=0):
    return prompts(count, seed).to_iterable_dataset()


def as_one_round(job):
    """For a loss that is a statistic of all replicas' micro-batches."""
    return replace(job, micro_batch=GLOBAL_BATCH // 2)


VARIANTS = {
    **{kind: TWICE.having(loss_type=kind) for kind in ("dapo", "grpo", "dr_grpo", "cispo", "sapo", "vespo")},
    "by sequence": TWICE.having(loss_type="luspo", importance_sampling_level="sequence"),
    "whole groups in a replica": replace(GRPO, data=prompts).having(num_generations=2),
    "truncated ones masked": TWICE.having(mask_truncated_completions=True, scale_rewards="batch"),
    "high-entropy tokens": as_one_round(GRPO.having(top_entropy_quantile=0.4)),
    "a stream": replace(GRPO, data=streamed).having(max_steps=3, eval_strategy="no"),
    "a reward model": replace(GRPO, options=with_reward_model),
    "a reward model under ZeRO-3": replace(RLOO, options=with_reward_model, engine=zero3()),
    "synced": GRPO.having(sync_ref_model=True, ref_model_sync_steps=1),
    "a capped head": replace(GRPO, family="gemma2"),
    "a scaled head": replace(GRPO, family="granite"),
    "checkpointed": replace(TWICE, options=lora(), engine=zero3()).having(activation_checkpointing=True),
    "offloaded": replace(GRPO, engine=zero3(**OFFLOAD_BOTH)),
    "a trained adapter as its own reference": replace(GRPO, options=trained_adapter),
    "experts": replace(GRPO, family="qwen3_moe").having(router_aux_loss_coef=0),
    "normalised RLOO": RLOO.having(normalize_advantages=True, epsilon=0.02),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.covering("dapo", "a reward model", "a capped head")
def test_variants(tp2xdp2, variant, tmp_path):
    _, reference = assert_equals_trl(tp2xdp2, replace(VARIANTS[variant], figures=("reward", "kl")), tmp_path)
    if variant in ("dapo", "by sequence"):
        assert any(reference.series("clip_ratio/region_mean"))


@pytest.mark.full
def test_three_replicas(layouts, tmp_path):
    job = GRPO.having(num_generations=6, per_device_train_batch_size=6, per_device_eval_batch_size=2)
    job = replace(job, engine={"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2})
    assert_equals_trl(layouts["tp2xdp3"], job, tmp_path)  # whose evaluation ends with two padding batches


@pytest.mark.full
def test_the_adaptive_entropy_bonus_follows_all_replicas_and_resumes(tp2, tp2xdp2, tmp_path):
    def equally_long(base):  # since the bonus is a mean over a micro-batch's tokens
        class EquallyLong(GRPO.trainer(base)):
            def _generate_single_turn(self, *args):
                return [(4 * ids)[:4] for ids in super()._generate_single_turn(*args)[0]], None, None

        return EquallyLong

    job = GRPO.having(use_adaptive_entropy=True, entropy_target=10, entropy_coef_delta=0.1, loss_type="grpo")
    job = replace(job, trainer=equally_long, engine={"save_strategy": "steps", "save_steps": 2})
    _, reference = assert_equals_trl(tp2xdp2, job, tmp_path)
    assert reference.series("entropy_coef") == pytest.approx([0.1, 0.2, 0.3])
    checkpoint = str(tmp_path / "ranks/checkpoint-2")
    resumed = tp2.run(train, job, str(tmp_path / "model"), tmp_path / "second", 2, resume_from_checkpoint=checkpoint)
    assert_same_logs(resumed, reference, job.figures, are_resumed=True)


def dealing_by_step(job):
    """Has TRL's shuffle give each step the same rows on all layouts, as its draws would not."""

    def trainer(base):
        class Dealing(job.trainer(base)):
            def _prepare_inputs(self, batch):
                def shuffle(rows):
                    steps = self.args.generation_batch_size // GLOBAL_BATCH
                    return permute_sequence_dict(rows, torch.arange(len(batch)).view(-1, steps).T.flatten())

                with patch(f"trl.trainer.{job.method.lower()}_trainer.shuffle_sequence_dict", shuffle):
                    return super()._prepare_inputs(batch)

        return Dealing

    return replace(job, trainer=trainer).having(generation_batch_size=2 * GLOBAL_BATCH, num_iterations=2)


@pytest.mark.parametrize("step", [1, 3, 4], ids=["in the first pass", "in the second", "between two"])
@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
@pytest.mark.covering("GRPO-in the first pass")
def test_a_resume_within_a_generation_batch_equals_an_unbroken_run(tp2, tp2xdp2, method, step, tmp_path):
    job = replace(dealing_by_step(JOBS[method]), data=lambda count=4, seed=0: prompts(count, seed))
    saving = replace(job, engine={"save_strategy": "steps", "save_steps": step})
    _, reference = assert_equals_trl(tp2xdp2, saving, tmp_path)
    assert len(reference.series("loss")) == 8

    model, checkpoint = str(tmp_path / "model"), str(tmp_path / f"ranks/checkpoint-{step}")
    resume = partial(train, replace(job, micro_batch=4, engine=zero(2)), model, resume_from_checkpoint=checkpoint)
    resumed = tp2.run(resume, tmp_path / "second", 2)
    assert_same_logs(resumed, reference, job.figures, are_resumed=True)
    assert_same_training(job, resumed, reference, make_model())

    other = partial(train, job.having(generation_batch_size=4 * GLOBAL_BATCH), resume_from_checkpoint=checkpoint)
    assert_refused(tp2, "checkpoint has generation_batch_size=16", other, model, tmp_path / "third", 2)


@pytest.mark.parametrize(
    "engine", [zero(1), zero3(), zero3() | {"ds3_gather_for_generation": False}], ids=["1", "3", "3, partitioned"]
)
@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
@pytest.mark.covering("GRPO-1", "RLOO-3")
def test_a_group_samples_alike_and_replicas_differ(tp2xdp2, method, engine, tmp_path):
    assert_groups_agree_and_replicas_differ(tp2xdp2, replace(JOBS[method], engine=engine), tmp_path)


@pytest.mark.full
def test_a_resumed_run_samples_what_an_unbroken_one_does(tp2xdp2, tmp_path):
    job = replace(RLOO, engine={"save_strategy": "steps", "save_steps": 3}).having(eval_strategy="no")
    model, checkpoint = store(tmp_path / "model"), str(tmp_path / "first/checkpoint-3")
    drawn, trained = tp2xdp2.run(sampled, job, model, tmp_path / "first")[2]
    resumed = tp2xdp2.run(sampled, job, model, tmp_path / "second", resume_from_checkpoint=checkpoint)[2]
    assert resumed == (drawn[2:], trained[6:])


def test_a_last_evaluation_batch_may_be_short_or_padding(tp2, tp2xdp2, tmp_path):
    def script(model, tp=None):
        job = replace(GRPO, held_out=5).having(per_device_eval_batch_size=4)
        figures = make_trainer(job, model, tmp_path, tp).evaluate()
        return {name: value for name, value in figures.items() if not name.endswith(("time", "per_second"))}

    expected = script(model := store(tmp_path / "model"))
    del expected["eval_loss"]  # in which one process weighs the last batch by the prompts that are left over
    on_one, on_two = tp2.run(script, model, 2)[0], tp2xdp2.run(script, model, 2)[3]
    assert on_two == pytest.approx(on_one, abs=1e-6)
    assert {name: on_two[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_the_other_models_are_split_and_no_logits_are_whole(tp2, tmp_path):
    make_model(kind="SequenceClassification", num_labels=1).save_pretrained(tmp_path / "judge")
    make_tokenizer().save_pretrained(tmp_path / "judge")

    def script(model):
        with patch.object(linear, "gather_from_tp_region", None), patch.object(Values, "load", None):
            job = replace(GRPO, needs=lambda: {"reward_funcs": str(tmp_path / "judge")})
            trainer = make_trainer(job, model, tmp_path, 2)
            trainer.train()
        models = trainer.model, trainer.ref_model, *trainer.reward_funcs
        return [[held_values(each).shape for each in model.model.parameters()] for model in models]

    for policy, reference, judge in tp2.run(script, store(tmp_path / "model")):
        assert policy == reference == judge != [each.shape for each in make_model().model.parameters()]


@pytest.mark.full
def test_the_logged_completions_are_those_of_all_replicas(tp2xdp2, tmp_path):
    assert_equals_trl(tp2xdp2, replace(GRPO, figures=()).having(log_completions=True, eval_strategy="no"), tmp_path)
    ours, theirs = (
        pd.read_parquet(tmp_path / each / "completions/completions_00002.parquet") for each in ("ranks", "one")
    )
    assert len(ours) == GLOBAL_BATCH
    pd.testing.assert_frame_equal(ours, theirs)


def test_the_accelerator_takes_a_replica_for_a_process(tp2xdp2, tmp_path):
    def script(model):
        job = GRPO.having(num_generations_eval=4, per_device_eval_batch_size=2)  # whose groups span the replicas
        trainer = make_trainer(job, model, tmp_path, 2)
        view, index = trainer.accelerator, trainer.accelerator.process_index
        assert (view.num_processes, index, view.is_main_process) == (2, rank() // 2, rank() == 0)
        assert view.gather({"index": torch.tensor(index)})["index"].tolist() == view.gather_object([index]) == [0, 1]
        assert view.reduce(torch.tensor(index + 1.0), "mean", scale=2) == 3
        padded = view.pad_across_processes(torch.ones(1, index + 1), dim=1, pad_index=7, pad_first=True)
        assert view.gather(padded).tolist() == [[7, 1], [1, 1]]
        return trainer.args.per_device_eval_batch_size, trainer.evaluate()["eval_reward_std"] > 0

    assert tp2xdp2.run(script, store(tmp_path / "model")) == [(4, True)] * 4


def test_the_config_counts_replicas(tp2xdp2, tmp_path):
    def script():
        options = {"per_device_train_batch_size": 3, "num_generations": 4, "bf16": False, "autotp_size": 2}
        derived = hf_autotp.trl.GRPOConfig(tmp_path, gradient_accumulation_steps=2, **options)
        given = hf_autotp.trl.RLOOConfig(tmp_path, generation_batch_size=24, **options)
        return derived.generation_batch_size, given.steps_per_generation, derived.world_size

    assert tp2xdp2.run(script) == [(12, 4, 4)] * 4


def test_a_generation_batch_that_the_replicas_do_not_fill_is_refused(tp2, tmp_path):
    def script(model):
        args = hf_autotp.trl.GRPOConfig(tmp_path, bf16=False, autotp_size=2)
        args.generation_batch_size *= 2  # as TRL's own config, which counts ranks, would have it
        hf_autotp.trl.GRPOTrainer(model, length, args, prompts())

    assert_refused(tp2, "Import the config from hf_autotp.trl", script, store(tmp_path / "model"))
