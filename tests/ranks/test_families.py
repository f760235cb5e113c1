"""The tested families get everything: split tokens and vocabulary, LoRA, ZeRO-3, resharding, export and generation.

Llama, Mistral, Qwen and GPT-NeoX have these tests in the files of each feature.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from cases import (
    Case,
    assert_equals_one_process,
    lora_model,
    make_model,
    make_rows,
    make_trainer,
    pad_rows,
    zero,
    zero3,
)
from commands import export
from interrupted import JOB, assert_moves, changed
from models import FAMILIES, MODELS, MORE_FAMILIES
from processes import Ranks
from safetensors.torch import load_file

from hf_autotp.sharding import families
from hf_autotp.sharding.plan import build_plan

each_family = pytest.mark.parametrize("family", MORE_FAMILIES)
ROWS = partial(make_rows, 16, lengths=(7, 12, 3, 9))


def test_no_family_skips_the_dry_run_without_these_tests():
    tested = {MODELS[name]["model_type"] for name in (*FAMILIES, *MORE_FAMILIES)}
    assert tested == {name for name, family in families.FAMILIES.items() if family.is_tested}


@pytest.mark.parametrize("family", [*FAMILIES, *MORE_FAMILIES])
def test_tokens_vocabulary_and_every_block_are_split(family):
    model = make_model(family)
    plan = build_plan(model, 4)

    assert plan.capabilities.skips_dry_run
    assert len(plan.stacks) == 1 + model.config.is_encoder_decoder
    assert all(stack.capabilities.sequence_parallel for stack in plan.stacks)
    assert {model.get_input_embeddings(), model.get_output_embeddings()} <= plan.vocabulary.keys()
    assert plan.remarks == []


@each_family
@pytest.mark.covering("gemma3", "phi3", "olmo2", "multi-query falcon", "qwen3_moe", "deepseek_v3", "flan-t5")
def test_more_ranks_than_key_value_heads_with_checkpointed_layers(tp4, family, tmp_path):
    case = Case(partial(make_model, family), ROWS, {"activation_checkpointing": True}, zero(2), micro_batch=4)
    runs, reference = assert_equals_one_process(tp4, case, tmp_path)
    assert max(run.held for run in runs) < 0.37 * reference.held


@each_family
@pytest.mark.covering("mixtral")
def test_zero_3_then_another_layout_then_export(layouts, family, tmp_path):
    # The floor keeps Adam from blowing up the rounding in a gradient that is truly zero, such as a key's bias's.
    job = changed(JOB, max_steps=3, adam_epsilon=1e-4)
    job = replace(job, model=partial(make_model, family), engine=zero3(), micro_batch=4)
    assert_moves(layouts, job, "tp2xdp2", "tp4", tmp_path, engine=zero(1))

    checkpoint = tmp_path / "moved/checkpoint-3"
    saved = load_file(checkpoint / "model.safetensors")
    (checkpoint / "model.safetensors").unlink()
    with pytest.warns(UserWarning, match="Reading the shards"):
        export(checkpoint, tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), saved, rtol=0, atol=0)
    kind = getattr(transformers, type(job.model()).__name__)
    assert not any(kind.from_pretrained(tmp_path / "out", output_loading_info=True)[1].values())


@each_family
@pytest.mark.parametrize(("layout", "engine"), [("tp4", zero(1)), ("tp2xdp2", zero3())], ids=["1", "3"])
@pytest.mark.covering("1-grouped falcon", "1-granite", "3-deepseek_v3")
def test_lora(layouts, layout, engine, family, tmp_path):
    case = Case(partial(lora_model, family), ROWS, engine=engine, micro_batch=4)
    assert_equals_one_process(layouts[layout], case, tmp_path)


@each_family
@pytest.mark.covering("gemma2", "glm4", "falcon with ALiBi", "gpt_oss", "t5")
def test_generation_and_all_outputs(tp4, family, tmp_path):
    batch = pad_rows(make_rows(3, lengths=(3, 7)), side="left")

    @torch.no_grad()
    def script(tp=None):
        model = make_trainer(Case(partial(make_model, family, attn_implementation="eager")), tmp_path, tp).model.eval()
        outputs = model(**batch, output_hidden_states=True, output_attentions=True, use_cache=False)
        options = {"attention_mask": batch["attention_mask"], "max_new_tokens": 5, "use_cache": True}
        return dict(outputs), [model.generate(batch["input_ids"], num_beams=beams, **options) for beams in (1, 2)]

    torch.testing.assert_close(tp4.run(script, 4), [script()] * 4, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
@pytest.mark.covering
def test_the_routers_auxiliary_loss(tp4, family, implementation, tmp_path):
    """It is no mean over rows, so the ranks take the batch in one piece too."""

    def model(**changes):
        model = make_model(family, **changes)
        model.set_experts_implementation(implementation)
        return model

    case = Case(partial(model, output_router_logits=True), partial(make_rows, 14, lengths=(7, 4)), micro_batch=8)
    runs, _ = assert_equals_one_process(tp4, case, tmp_path)
    assert runs[0].series("loss")[0] > model()(**pad_rows(case.data())).loss + 0.3


@pytest.mark.full
def test_the_heads_of_qwen_2_5_7b_on_eight_ranks(tmp_path):
    case = Case(partial(make_model, "qwen2", num_attention_heads=28, num_key_value_heads=4), ROWS, micro_batch=8)
    with Ranks(8) as ranks:
        assert_equals_one_process(ranks, case, tmp_path)
