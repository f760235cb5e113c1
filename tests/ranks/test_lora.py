"""LoRA through PEFT, under TP, ZeRO-3 and both."""

from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
from cases import (
    OFFLOAD_BOTH,
    OFFLOAD_OPTIMIZER,
    Case,
    assert_equals_one_process,
    assert_follows,
    assert_same_run,
    fp16_on_cpu,
    lora_model,
    make_model,
    make_rows,
    make_trainer,
    pad_rows,
    train,
    with_lora,
    zero,
    zero3,
)
from models import FAMILIES

from hf_autotp.parallel import linear

STAGES = {1: zero(1), 2: zero(2), 3: zero3()}
JOB = Case(lora_model, partial(make_rows, 18), micro_batch=2)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("layout", ["dp2", "tp2", "tp2xdp2"])
@pytest.mark.covering
def test_each_adapters_update_equals_one_process(layouts, layout, stage, tmp_path):
    ranks = layouts[layout]
    runs, reference = assert_equals_one_process(ranks, replace(JOB, engine=STAGES[stage]), tmp_path)
    assert len(reference.weights) == 2 * 2 * 7  # A and B, for each linear layer of two decoder layers
    shares = ranks.tp * (ranks.dp if stage == 3 else 1)
    assert runs[0].held < 1.15 * reference.held / shares


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.covering("gpt_neox", "smol")
def test_families_with_copied_heads_and_fused_projections(tp4, family, tmp_path):
    assert_equals_one_process(tp4, replace(JOB, model=partial(lora_model, family), micro_batch=4), tmp_path)


def with_added_adapter():
    model = make_model()
    model.add_adapter(peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False))
    return model


def with_two_adapters():
    model = lora_model(modules_to_save=["lm_head"])
    model.add_adapter("idle", peft.LoraConfig(r=2, modules_to_save=["lm_head"], init_lora_weights=False))
    return model


VARIANTS = {
    "rsLoRA with patterns": partial(
        lora_model, use_rslora=True, rank_pattern={"v_proj": 5}, alpha_pattern={"up_proj": 2}
    ),
    "biases": partial(lora_model, target_modules=["k_proj", "down_proj"], bias="all"),
    "modules_to_save": partial(
        lora_model, "smol", target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head", "norm", "up_proj"]
    ),
    "tied modules_to_save": partial(lora_model, "smol", modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "trainable tokens": partial(lora_model, "smol", trainable_token_indices=list(range(20, 45))),
    "add_adapter": with_added_adapter,
    "two adapters": with_two_adapters,
}


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.covering("rsLoRA with patterns-1", "tied modules_to_save-3", "trainable tokens-1", "two adapters-1")
def test_variants(tp2xdp2, variant, stage, tmp_path):
    case = replace(JOB, model=VARIANTS[variant], engine=STAGES[stage], micro_batch=4)
    assert_equals_one_process(tp2xdp2, case, tmp_path)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("engine", [zero(2, **OFFLOAD_OPTIMIZER), zero3(**OFFLOAD_BOTH)], ids=["2", "3"])
@pytest.mark.covering("3-False")
def test_checkpointed_layers_with_offload(tp2xdp2, engine, reentrant, tmp_path):
    checkpointing = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    assert_equals_one_process(tp2xdp2, replace(JOB, engine={**engine, **checkpointing}), tmp_path)


def test_a_classifier(tp2, tmp_path):
    case = Case(
        lambda: with_lora(make_model(kind="SequenceClassification", num_labels=3), task_type="SEQ_CLS"),
        lambda: [{**row, "labels": index % 3} for index, row in enumerate(make_rows())],
        micro_batch=4,
    )
    assert_equals_one_process(tp2, case, tmp_path)


def test_dora_trains_under_zero_3_without_tp(dp2, tmp_path):
    assert_equals_one_process(dp2, replace(JOB, model=partial(lora_model, use_dora=True), engine=zero3()), tmp_path)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.covering
def test_16_bits(tp2xdp2, precision, stage, tmp_path):
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    config = {**STAGES[stage]["deepspeed"], "fp16": {"initial_scale_power": 8}}
    case = Case(lambda: lora_model().to(dtype).float(), engine={precision: True, "deepspeed": config}, micro_batch=4)

    def script():
        with fp16_on_cpu():
            return train(case, tmp_path, 2)

    assert_follows(tp2xdp2.run(script)[0], train(case, tmp_path / "one"), dtype)


def test_the_loss_holds_no_whole_logits(tp2, tmp_path):
    def script():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(linear, "gather_from_tp_region", None)
            return train(replace(JOB, model=VARIANTS["modules_to_save"]), tmp_path, 2).series("loss")

    assert len(tp2.run(script)[0]) == 3


def test_adapter_dropout_gives_each_token_one_mask(tp2, tmp_path):
    """As in one process, where all output features of a layer see the same dropped inputs."""

    def script():
        model = make_trainer(Case(partial(lora_model, lora_dropout=0.5)), tmp_path, 2).model.train()
        layer, seen = model.get_submodule("base_model.model.model.layers.0.mlp.up_proj"), {}
        layer.lora_dropout.default.register_forward_hook(lambda _, args, output: seen.update(mask=output != 0))
        layer.lora_B.default.register_forward_hook(lambda _, args, output: seen.update(reduced=args[0].detach()))
        model(**pad_rows(make_rows(4)))
        return seen

    first, second = tp2.run(script)
    assert torch.equal(first["reduced"], second["reduced"])
    assert not torch.equal(first["mask"], second["mask"])
    assert torch.cat([first["mask"], second["mask"]]).float().mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("engine", "reentrant"), [(zero(1), False), (zero(1), True), (zero3(), False)], ids="1r3")
def test_adapter_dropout_is_replayed_in_checkpointed_layers(tp2xdp2, engine, reentrant, tmp_path):
    case = replace(JOB, model=partial(lora_model, lora_dropout=0.3), engine=engine)
    plain = tp2xdp2.run(train, case, tmp_path / "plain", 2)
    checkpointing = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    replayed = replace(case, engine=engine | checkpointing)
    assert_same_run(tp2xdp2.run(train, replayed, tmp_path / "replayed", 2), plain[0], case.model())
    assert plain[0].series("loss") != pytest.approx(train(JOB, tmp_path / "one").series("loss"), rel=1e-4)


def test_a_disabled_adapter_gives_the_base_model(tp2, tmp_path):
    batch = pad_rows(make_rows(2))

    @torch.no_grad()
    def script():
        model = make_trainer(replace(JOB, model=VARIANTS["modules_to_save"]), tmp_path, 2).model
        with model.disable_adapter():
            return model(**batch).logits

    torch.testing.assert_close(tp2.run(script)[0], make_model("smol")(**batch).logits, rtol=1e-4, atol=1e-5)
