"""Architectures that are planned from their structure alone, and models that a user has changed."""

from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from io import StringIO

import pytest
import torch
from cases import (
    Case,
    assert_equals_one_process,
    assert_follows,
    assert_same_run,
    lora_model,
    make_model,
    make_rows,
    make_trainer,
    train,
    with_lora,
    zero,
    zero3,
)
from interrupted import JOB, assert_moves, changed

from hf_autotp import load_model
from hf_autotp.sharding.plan import build_plan

ROWS = partial(make_rows, 16, lengths=(7, 12, 3, 9))
MODELS = {
    "Conv1D": partial(make_model, "gpt2"),
    "ALiBi": partial(make_model, "bloom"),
    "ALiBi as a table": partial(make_model, "mpt"),
    "a learnable activation": partial(make_model, "apertus"),
    "norms inside the blocks": partial(make_model, "bitnet"),
    "a state-space mixer": partial(make_model, "jamba"),
    "BART": partial(make_model, "bart", encoder_ffn_dim=18, decoder_ffn_dim=18),
    "BERT": partial(make_model, "bert", "MaskedLM"),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("engine", [zero(1), {**zero3(), "activation_checkpointing": True}], ids=["1", "3"])
@pytest.mark.covering
def test_each_equals_one_process(tp2xdp2, name, engine, tmp_path):
    assert_equals_one_process(tp2xdp2, Case(MODELS[name], ROWS, engine=engine, micro_batch=4), tmp_path)


@pytest.mark.parametrize("name", ["Conv1D", "ALiBi", "ALiBi as a table", "a learnable activation", "BART", "BERT"])
def test_all_blocks_are_split_by_heads_and_features(name):
    plan = build_plan(MODELS[name](), 2)
    assert plan.remarks == []
    assert all(len(stack.blocks) >= 2 * len(stack.layers) for stack in plan.stacks)


@pytest.mark.parametrize(
    ("name", "remark"),
    [
        ("a state-space mixer", "whole on each rank: JambaMambaMixer"),
        ("norms inside the blocks", "split layer by layer: BitNetAttention, BitNetMLP"),
    ],
)
def test_the_summary_says_what_is_split_less(tp2, name, remark, tmp_path):
    def summary():
        with redirect_stdout(StringIO()) as output:
            make_trainer(Case(MODELS[name], arguments={"max_steps": 1}, micro_batch=8), tmp_path, 2).train()
        return output.getvalue()

    assert remark in tp2.run(summary)[0]


@pytest.mark.parametrize("family", ["gpt2", "bitnet", "bart"])
def test_lora(tp2, family, tmp_path):
    model = partial(lora_model, family, fan_in_fan_out=family == "gpt2")
    assert_equals_one_process(tp2, Case(model, ROWS, micro_batch=4), tmp_path)


def test_a_checkpoint_of_transposed_packed_weights_moves(layouts, tmp_path):
    job = replace(changed(JOB, max_steps=3, adam_epsilon=1e-4), model=MODELS["Conv1D"])
    assert_moves(layouts, job, "tp2", "dp2", tmp_path)


def test_a_head_that_takes_other_inputs_is_proven_by_its_backbone(tp2, tmp_path):
    def choices(rows):
        ids = torch.tensor([row["input_ids"] for row in rows])
        return {"input_ids": torch.stack([ids, ids.flip(1)], 1), "labels": ids[:, 0] % 2}

    model = partial(make_model, "bert", "MultipleChoice")
    case = Case(model, micro_batch=4, options=lambda model: {"data_collator": choices})
    assert_equals_one_process(tp2, case, tmp_path)


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "olmo2", "flan-t5"])
def test_bf16_from_files_that_each_rank_reads_in_part(tp2, family, tmp_path):
    make_model(family).bfloat16().float().save_pretrained(tmp_path / "start")
    case = Case(partial(load_model, tmp_path / "start"), ROWS, {"learning_rate": 0.05}, {"bf16": True}, micro_batch=8)
    reference = train(replace(case, model=lambda: make_model(family).bfloat16().float()), tmp_path / "one")
    assert_follows(tp2.run(train, case, tmp_path / "ranks", 2)[0], reference, torch.bfloat16)


class Mixing(torch.nn.Module):
    """An MLP by its names, which mixes its tokens and its features, and reads a weight."""

    def __init__(self):
        super().__init__()
        self.up_proj, self.down_proj = torch.nn.Linear(32, 40), torch.nn.Linear(40, 32)

    def forward(self, hidden):
        return self.down_proj(self.up_proj(hidden).softmax(-1)).cumsum(1) * self.up_proj.weight.norm()


class Halving(torch.nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden) / 2


def with_module(name, make):
    model = make_model()
    model.set_submodule(name, make())
    return model


def with_repeated_layer():
    model = make_model(use_cache=False)
    model.model.layers[1].mlp = model.model.layers[0].mlp
    model._tied_weights_keys = {"model.layers.1.mlp": "model.layers.0.mlp"}
    return model


def with_hook_between_blocks():
    model = make_model("gpt2")
    model.transformer.h[1].mlp.register_forward_hook(lambda _, args, output: output - output.mean(1, keepdim=True))
    return model


CHANGED = {
    "a hook where the activations are whole": with_hook_between_blocks,
    "an MLP of the user's": partial(with_module, "model.layers.1.mlp", Mixing),
    "no MLP": partial(with_module, "model.layers.1.mlp", torch.nn.Identity),
    "a projection of the user's": partial(with_module, "model.layers.0.self_attn.k_proj", partial(Halving, 32, 16)),
    "a head of the user's": partial(with_module, "lm_head", partial(Halving, 32, 67)),
    "a shared MLP": with_repeated_layer,
    "an MLP in modules_to_save": partial(lora_model, target_modules=["q_proj"], modules_to_save=["mlp"]),
    "LoRA on a projection's parameter": lambda: with_lora(
        make_model(), target_modules=["q_proj"], target_parameters=["up_proj.weight"]
    ),
}


@pytest.mark.parametrize("change", CHANGED)
def test_a_changed_model_is_split_as_far_as_is_safe(tp2, change, tmp_path):
    case = Case(CHANGED[change], partial(make_rows, 16), micro_batch=4)
    runs, reference = assert_equals_one_process(tp2, case, tmp_path)
    assert runs[0].held < 0.8 * reference.held


UNCHECKED = {"autotp_check": False}  # and so without sequence parallelism
DROPPING = partial(make_model, "gpt2", n_head=4, attn_pdrop=0.3, resid_pdrop=0.3, embd_pdrop=0.3)


def test_without_split_tokens_ranks_share_a_random_stream_only_outside_the_blocks(tp2, tmp_path):
    def draws():
        case = Case(DROPPING, ROWS, engine=UNCHECKED, micro_batch=8)
        trainer, drawn = make_trainer(case, tmp_path, 2), {"inside": [], "outside": []}
        for layer in trainer.model.transformer.h:
            for place, module in (("inside", layer.mlp.act), ("outside", layer.ln_2)):
                module.register_forward_pre_hook(lambda *_, place=place: drawn[place].append(torch.rand(()).item()))
        trainer.train()
        return drawn

    first, second = tp2.run(draws)
    assert first["outside"] == second["outside"]
    assert len({*first["outside"], *first["inside"], *second["inside"]}) == 3 * 2 * 2  # layers x steps


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("engine", [UNCHECKED, {}], ids=["whole tokens", "split tokens"])
@pytest.mark.covering
def test_checkpointing_replays_the_same_masks(tp2, engine, reentrant, tmp_path):
    case = Case(lambda: with_lora(DROPPING(), lora_dropout=0.3, fan_in_fan_out=True), ROWS, {}, engine, micro_batch=4)
    arguments = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    kept = tp2.run(train, case, tmp_path / "kept", 2)[0]
    assert_same_run(tp2.run(train, replace(case, arguments=arguments), tmp_path / "replayed", 2), kept, case.model())
