"""Mixtures of experts, dealt to the ranks or split by features."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from cases import (
    Case,
    assert_equals_one_process,
    assert_same_run,
    finish,
    make_model,
    make_rows,
    make_trainer,
    train,
    with_lora,
    zero,
    zero3,
)
from interrupted import ADAMW, JOB, resume
from loops import Loop, start
from mixtures import LATENT, MIXTURES, assert_dealt, experts_held, to_one_expert, with_adapted_experts
from operations import Recorder, nodes_behind
from releases import needs

from hf_autotp.errors import RefusalError
from hf_autotp.parallel.layer import shardings_of

BY_FEATURES = {"autotp_deal_experts": False}
QWEN, GPT_OSS = MIXTURES["qwen3_moe"], MIXTURES["gpt_oss"]
RAGGED = partial(make_rows, lengths=(11, 6, 9))


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.covering
def test_dealt_experts_equal_one_process(ranks, family, tmp_path):
    case = Case(MIXTURES[family], RAGGED, micro_batch=2)
    assert_equals_one_process(ranks, case, tmp_path)
    assert_dealt(ranks, case, tmp_path)


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize("expert", [0, -1])
@pytest.mark.covering
def test_all_tokens_may_go_to_one_expert(ranks, family, expert, tmp_path):
    """With AdamW's decay, which would leave out the experts of a rank that had no gradient."""
    case = Case(partial(to_one_expert, MIXTURES[family], expert), arguments={**ADAMW, "adam_epsilon": 1e-4})
    runs, _ = assert_equals_one_process(ranks, replace(case, micro_batch=2), tmp_path)
    assert runs[0].series("expert_imbalance") == pytest.approx([ranks.tp] * 3)


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.covering
def test_experts_that_are_split_by_features_equal_one_process(ranks, family, tmp_path):
    case = Case(MIXTURES[family], RAGGED, engine=BY_FEATURES, micro_batch=2)
    runs, _ = assert_equals_one_process(ranks, case, tmp_path)
    assert not runs[0].series("expert_imbalance")
    assert {shape[0] for shape in ranks.run(experts_held, case, tmp_path, ranks.tp)} <= {8, 9, 10}


def with_own_forward():
    """As a kernel library gives it, once the model has been sharded."""
    model = QWEN(experts_implementation="eager")
    model.register_forward_pre_hook(_replace_forwards)
    return model


def _replace_forwards(model, args):
    for layer in model.model.layers:
        experts = layer.mlp.experts
        experts.forward = partial(getattr(experts, "original_class", type(experts)).forward, experts)


EAGER = partial(GPT_OSS, experts_implementation="eager")
CHECKPOINTED = {"activation_checkpointing": True}
EVALUATED = Case(QWEN, arguments={"eval_strategy": "epoch"}, options=lambda model: {"eval_dataset": make_rows(4)})
VARIANTS = {
    "ZeRO-2": Case(QWEN, engine=zero(2)),
    "ZeRO-3": Case(GPT_OSS, engine=zero3()),
    "ZeRO-3, one expert": Case(partial(to_one_expert, QWEN, 0), engine=zero3() | CHECKPOINTED),
    "checkpointed": Case(MIXTURES["deepseek_v3"], arguments=CHECKPOINTED),
    "reentrant": Case(QWEN, arguments={**CHECKPOINTED, "activation_checkpointing_kwargs": {"use_reentrant": True}}),
    "LoRA": Case(partial(with_adapted_experts, QWEN)),
    "LoRA, transposed": Case(partial(with_adapted_experts, GPT_OSS), arguments=CHECKPOINTED),
    "LoRA, ZeRO-3": Case(partial(with_adapted_experts, QWEN), engine=zero3()),
    "frozen experts": Case(lambda: with_lora(QWEN(), target_modules=["q_proj"])),
    "no gate": Case(LATENT, engine=zero3()),
    "eager": Case(EAGER),
    "eager, one expert": Case(partial(to_one_expert, EAGER, -1), arguments=CHECKPOINTED),
    "own forward": Case(with_own_forward),
    "evaluated": EVALUATED,
    "compiled": Case(QWEN, engine={"torch_compile": True, "torch_compile_backend": "aot_eager"}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_dealt_experts_work_with_the_rest(tp2xdp2, variant, tmp_path):
    case = replace(VARIANTS[variant], micro_batch=2)
    runs, _ = assert_equals_one_process(tp2xdp2, case, tmp_path)
    assert all(1 <= each <= 2 for each in runs[0].series("expert_imbalance") or [0])


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "qwen3.5_moe", "gpt_oss"])
@pytest.mark.covering("qwen3_moe")
def test_the_auxiliary_loss_counts_all_tokens_and_no_padding(tp4, family, tmp_path):
    case = Case(partial(MIXTURES[family], output_router_logits=True), RAGGED, micro_batch=8)
    assert_equals_one_process(tp4, case, tmp_path)


def _hooked_hybrid():
    model = MIXTURES["qwen3.5_moe"]()
    model.model.layers[0].register_forward_hook(lambda *_: None)
    return model


def _plan_of(case, folder, tp):
    plan = make_trainer(case, folder, tp)._autotp.sharded.plan
    return plan.capabilities.sequence_parallel, plan.deals_experts


def test_experts_are_dealt_without_sequence_parallelism_too(tp4, tmp_path):
    case = Case(_hooked_hybrid, micro_batch=4)
    assert_equals_one_process(tp4, case, tmp_path)
    assert tp4.run(_plan_of, case, tmp_path, 4)[0] == (False, True)


def test_an_untried_family_is_not_dealt(tp2, tmp_path):
    case = Case(MIXTURES["qwen3.5_moe"], engine={"autotp_check": False})
    assert tp2.run(_plan_of, case, tmp_path, 2)[0] == (False, False)


def _generate(folder, tp):
    model = make_trainer(Case(GPT_OSS), folder, tp).model.eval()
    return model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6, do_sample=False).tolist()


def test_generation_gives_the_tokens_of_one_process(tp4, tmp_path):
    """Each pass has one token, so three of the ranks have only padding."""
    assert tp4.run(_generate, tmp_path, 4) == [_generate(tmp_path, None)] * 4


def _one_pass(engine, folder):
    model, ids = make_trainer(Case(QWEN, engine=engine), folder, 4).model.train(), torch.arange(64).view(2, 32)
    with Recorder() as recorder:
        nodes = nodes_behind(loss := model(input_ids=ids, labels=ids).loss)
        loss.backward()
    copied = max(shape[0] for shape in recorder.stored if shape[1:] == (32,))
    return copied, recorder.operations["alltoall_base_"], nodes["_GroupedExpertsBackward"]


def test_a_rank_copies_only_the_rows_of_its_own_experts(tp4, tmp_path):
    pairs, layers = 64 * 3, 2
    assert tp4.run(_one_pass, BY_FEATURES, tmp_path) == [(pairs, 0, layers)] * 4
    for copied, exchanges, nodes in tp4.run(_one_pass, {}, tmp_path):
        assert (copied < 0.6 * pairs, exchanges, nodes) == (True, 4 * layers, layers)


@pytest.mark.parametrize(("first", "second"), [({}, BY_FEATURES), (BY_FEATURES, {})], ids=["dealt", "by features"])
@pytest.mark.parametrize("model", [GPT_OSS, partial(with_adapted_experts, QWEN)], ids=["full", "LoRA"])
@pytest.mark.parametrize("stage", [zero(1), zero3()], ids=["1", "3"])
@pytest.mark.covering
def test_a_checkpoint_resumes_with_the_other_split(tp2xdp2, first, second, model, stage, tmp_path):
    job = replace(JOB, model=model, arguments={**JOB.arguments, "adam_epsilon": 1e-4})
    tp2xdp2.run(train, replace(job, engine=stage | first), tmp_path / "first", 2)
    checkpoint = tmp_path / "first/checkpoint-2"
    runs = tp2xdp2.run(resume, replace(job, engine=stage | second), tmp_path / "second", 2, checkpoint)
    assert runs[0].first_step == 2
    assert_same_run(runs, train(job, tmp_path / "one"), model())


def _experts_in_a_loop(**options):
    engine, *_ = start(Loop(QWEN), 2, **options)
    return len(engine.module.model.layers[0].mlp.experts.down_proj)


def test_a_loop_takes_the_setting(tp2):
    assert tp2.run(_experts_in_a_loop) == [4, 4]
    assert tp2.run(partial(_experts_in_a_loop, **BY_FEATURES)) == [8, 8]


def _refuse_text(folder):
    with pytest.raises(RefusalError, match=r"autotp_deal_experts is 'false'\. Give True or False"):
        make_trainer(Case(QWEN, engine={"autotp_deal_experts": "false"}), folder, 2)
    with pytest.raises(RefusalError, match=r"autotp_keep_attention is 'false'\. Give True or False"):
        _experts_in_a_loop(autotp_keep_attention="false")


def test_a_setting_that_is_text_is_refused(tp2, tmp_path):
    tp2.run(_refuse_text, tmp_path)


def _train_and_list(case, folder, tp):
    """Returns the run, and the names of the layers whose matrices stay whole."""
    trainer = make_trainer(case, folder, tp)
    sharded, weights = shardings_of(trainer.model), trainer.model.named_parameters()
    whole = {name.split(".")[-2] for name, weight in weights if weight.ndim > 1 and weight not in sharded}
    return finish(trainer, folder), whole


# The routers, and the projections whose output all heads read.
_LATENTS = {"gate", "q_a_proj", "kv_a_proj_with_mqa", "wk"}
LEFT_WHOLE = {"dbrx": {"layer"}, "jetmoe": {"layer"}, "deepseek_v32": _LATENTS, "glm_moe_dsa": _LATENTS}
SPLITS_INDEXERS = needs("transformers", "5.27", "hands an indexer's scores to no function that could sum them")
INDEXED = [pytest.param(family, marks=SPLITS_INDEXERS) for family in ("deepseek_v32", "glm_moe_dsa")]


@pytest.mark.parametrize("family", ["dbrx", "jetmoe", *INDEXED])
@pytest.mark.covering
def test_unusual_experts_and_indexers_are_split(ranks, family, tmp_path):
    case = Case(partial(make_model, family), micro_batch=2)
    runs, whole = zip(*ranks.run(_train_and_list, case, tmp_path / "ranks", ranks.tp), strict=True)
    assert_same_run(runs, train(case, tmp_path / "one"), case.model())
    assert whole[0] == LEFT_WHOLE[family]
