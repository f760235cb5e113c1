"""Vision-language models, on batches with pictures of several sizes and with rows that have none."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from cases import (
    Case,
    assert_equals_one_process,
    make_model,
    make_rows,
    make_trainer,
    stored_weights,
    with_lora,
    zero,
    zero3,
)
from interrupted import JOB, assert_moves, changed
from models import VISION_LANGUAGE
from pictures import with_pictures

from hf_autotp.sharding.plan import build_plan

each_model = pytest.mark.parametrize("name", VISION_LANGUAGE)
ROWS = partial(make_rows, 16, lengths=(7, 12, 4, 9))


def case_of(name, model=None, **settings):
    def options(model):
        return {"data_collator": partial(with_pictures, name)}

    return Case(model or partial(make_model, name), ROWS, options=options, **{"micro_batch": 2, **settings})


def plan_in_force(case, folder, tp):
    plan = make_trainer(case, folder, tp)._autotp.sharded.plan
    return plan.capabilities, len(plan.towers), plan.remarks


@each_model
def test_it_equals_one_process_with_a_split_tower_and_split_tokens(tp2xdp2, name, tmp_path):
    runs, reference = assert_equals_one_process(tp2xdp2, case_of(name), tmp_path)

    start = stored_weights(make_model(name))
    assert any(not torch.equal(start[key], weight) for key, weight in reference.weights.items() if "vis" in key)
    assert runs[0].held < 0.72 * reference.held  # the projector and the patches' embedding are whole
    for capabilities, towers, remarks in tp2xdp2.run(plan_in_force, case_of(name), tmp_path, 2):
        assert (capabilities.sequence_parallel, capabilities.chunked_loss, towers) == (True, True, 1), remarks


@each_model
@pytest.mark.parametrize("engine", [zero(2), zero3()], ids="23")
@pytest.mark.covering("2-gemma4 with pictures", "3-qwen3_vl")
def test_checkpointed_layers_on_four_ranks(tp4, name, engine, tmp_path):
    case = case_of(name, arguments={"activation_checkpointing": True}, engine=engine, micro_batch=4)
    assert_equals_one_process(tp4, case, tmp_path)


@each_model
@pytest.mark.covering("qwen3.5 with pictures")
def test_lora_on_the_tower_and_the_language_model(tp2, name, tmp_path):
    assert_equals_one_process(tp2, case_of(name, lambda: with_lora(make_model(name), lora_alpha=1)), tmp_path)


@each_model
@pytest.mark.covering("gemma4 with pictures", "qwen3_vl")
def test_generation(tp2, name, tmp_path):
    batch = with_pictures(name, [{"input_ids": [5, 6, 7, 8], "labels": [0] * 4}])
    del batch["labels"]

    def script(tp=None):
        model = make_trainer(case_of(name), tmp_path, tp).model.eval()
        outputs = model.generate(
            **batch, max_new_tokens=4, use_cache=True, return_dict_in_generate=True, output_logits=True
        )
        return outputs.sequences, outputs.logits

    torch.testing.assert_close(tp2.run(script, 2), [script()] * 2, rtol=1e-3, atol=1e-4)


def test_a_checkpoint_moves_to_a_layout_without_tp(layouts, tmp_path):
    case = case_of("qwen3_vl", micro_batch=4)
    job = replace(changed(JOB, max_steps=3, adam_epsilon=1e-4), model=case.model, options=case.options, micro_batch=4)
    assert_moves(layouts, job, "tp2", "dp2", tmp_path)


def test_what_the_dry_run_cannot_reach_with_pictures_is_left_whole(tp2, tmp_path):
    def script():
        with patch("hf_autotp.verify.tiny_model.with_pictures", lambda model, inputs: inputs):
            return plan_in_force(case_of("qwen3_vl"), tmp_path, 2)

    for capabilities, towers, remarks in tp2.run(script):
        assert (capabilities.sequence_parallel, capabilities.chunked_loss, towers) == (False, True, 0)
        assert "without sequence parallelism: no input gives Qwen3VLTextModel its deepstack_visual_embeds" in remarks


def with_hooked_tower():
    model = make_model("llava")
    model.model.vision_tower.encoder.layers[0].mlp.fc1.register_forward_hook(lambda _, args, output: output.softmax(-1))
    return model


def test_a_tower_with_a_hook_or_too_few_heads_stays_whole(tp2, tmp_path):
    assert_equals_one_process(tp2, case_of("llava", with_hooked_tower), tmp_path)
    for plan in build_plan(with_hooked_tower(), 2), build_plan(make_model("llava"), 8):
        assert plan.remarks == ["whole on each rank: CLIPVisionModel"]
