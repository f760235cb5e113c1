"""What a vLLM server gets from the trainers, beside what it gets from TRL's own in one process."""

from dataclasses import replace
from functools import partial

import four_bit
import pytest
import tool_chats
import torch
from cases import OFFLOAD_BOTH, finish, zero, zero3
from scripts import assert_refused
from stand_in_vllm import Server, installed
from trl_cases import assert_same_logs, assert_same_training, make_trainer
from trl_data import store
from trl_jobs import JOBS, length, lora


def served(job, url):
    return replace(job, trainer=lambda base: base).having(use_vllm=True, vllm_mode="server", vllm_server_base_url=url)


def train_with(version, url, job, model, folder, tp=None):
    with installed(version, url):
        trainer = make_trainer(served(job, url), model, folder, tp)
        four_bit.without_repacking(trainer.model)
        return finish(trainer, folder)


def assert_served_as_by_trl(ranks, job, model, folder, version="0.35", **server):
    with Server(model, **server) as ours, Server(model, **server) as theirs:
        theirs.config["lora_config"] = None  # or TRL would send the adapter alone
        runs = ranks.run(train_with, version, ours.url, job, model, folder / "ranks", ranks.tp)
        reference = train_with(version, theirs.url, job, model, folder / "one")
    assert_same_logs(runs, reference, job.figures)
    start = make_trainer(job, model, folder / "start").model
    assert_same_training(job, runs, reference, start)
    assert len(ours.syncs) == len(theirs.syncs) > 1
    for sent, expected in zip(ours.syncs, theirs.syncs, strict=True):
        assert [name for name, _ in sent] == [name for name, _ in expected]
        torch.testing.assert_close(dict(sent), dict(expected), rtol=1e-4, atol=1e-5)
    return ours, theirs, reference


def qlora():
    return lora()() | {"quantization_config": four_bit.config()}


GRPO = replace(JOBS["GRPO"], figures=("reward", "sampling/importance_sampling_ratio/min"))
VARIANTS = {
    "GRPO": GRPO,
    "LoRA under ZeRO-3": replace(GRPO, options=lora(modules_to_save=["lm_head"]), engine=zero3()),
    "full under ZeRO-3, tied": replace(GRPO, engine=zero3(), family="smol"),
    "LoRA on fused layers": replace(GRPO, options=lora(), family="phi3"),
    "experts": replace(GRPO, family="qwen3_moe").having(router_aux_loss_coef=0),
    "LoRA on experts": replace(GRPO, family="qwen3_moe", options=lora()).having(router_aux_loss_coef=0),
    "LoRA on mixers": replace(GRPO, family="qwen3_next", options=lora()).having(router_aux_loss_coef=0),
    "before training, offloaded": replace(GRPO, engine=zero3(**OFFLOAD_BOTH)).having(eval_on_start=True),
    "QLoRA": replace(GRPO, options=qlora),
    "ratios by token": GRPO.having(vllm_importance_sampling_mode="token_mask", vllm_importance_sampling_clip_max=1.07),
    "RLOO": replace(JOBS["RLOO"], options=lora(), engine=zero(2)),
    "distillation": replace(JOBS["Distillation"], held_out=4),
}


@pytest.mark.parametrize("version", ["0.32", "0.35"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.covering("GRPO-0.32", "LoRA under ZeRO-3-0.35")
def test_it_gets_whole_merged_weights_and_each_prompt_once(tp2xdp2, variant, version, tmp_path):
    job = VARIANTS[variant]
    model = store(tmp_path / "model", job.family, **four_bit.WIDE if variant == "QLoRA" else {})
    ours, theirs, _ = assert_served_as_by_trl(tp2xdp2, job, model, tmp_path, version)
    assert ours.prompts == theirs.prompts


@pytest.mark.full
def test_heads_that_several_ranks_hold_are_sent_once(tp4, tmp_path):
    assert_served_as_by_trl(tp4, replace(GRPO, options=lora()), store(tmp_path / "model"), tmp_path)


@pytest.mark.full
def test_replicas_take_their_own_numbers_of_turns_under_zero_3(tp2xdp2, tmp_path):
    def double(number: int) -> int:
        """Doubles.

        Args:
            number: Any.
        """
        return tool_chats.doubled(number)

    job = replace(GRPO, data=tool_chats.questions, needs=lambda: {"reward_funcs": length, "tools": [double]})
    job = replace(job, engine=zero3()).having(max_completion_length=200, vllm_importance_sampling_mode="token_truncate")
    model = tool_chats.store(tmp_path / "model")
    *_, reference = assert_served_as_by_trl(
        tp2xdp2, job, model, tmp_path, complete=lambda prompt, number, _: tool_chats.completion_for(prompt, number)
    )
    assert reference.series("tools/call_frequency")[0] == 0.5


def test_colocation_is_refused(tp2, tmp_path):
    assert_refused(tp2, 'set vllm_mode="server"', make_trainer, GRPO.having(use_vllm=True), "no/model", tmp_path, 2)


def test_a_sampling_mask_is_refused(tp2, tmp_path):
    with Server(model := store(tmp_path / "model"), return_sampling_mask=True) as server:
        script = partial(train_with, "0.35", server.url, GRPO.having(top_k=5), model, tmp_path, 2)
        assert_refused(tp2, "returns a sampling mask", script)
