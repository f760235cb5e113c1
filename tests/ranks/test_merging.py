"""`hf-autotp export --merge`, against PEFT's own merge."""

import re
import shutil
from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
import transformers
from cases import make_model, make_rows, pad_rows, train, with_lora, zero3
from commands import export
from interrupted import JOB, changed, snapshot, truncate
from models import VOCABULARY
from safetensors.torch import load_file

BATCH = pad_rows(make_rows(2))


def saved_base(folder, name="llama", kind="CausalLM", **options):
    make_model(name, "Seq2SeqLM" if kind == "Seq2SeqLM" else "CausalLM").save_pretrained(folder / "base")
    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder / "base", **options)


def resized(model):
    model.resize_token_embeddings(VOCABULARY + 5)
    return model


ADAPTERS = {
    "all-linear": lambda base: with_lora(base()),
    "tied weights": lambda base: with_lora(base("smol"), use_rslora=True),
    "one of two tied layers": lambda base: with_lora(base("smol"), target_modules=["embed_tokens"]),
    "modules_to_save": lambda base: with_lora(base("smol"), modules_to_save=["lm_head", "norm"]),
    "biases": lambda base: with_lora(base(), bias="all"),
    "new tokens": lambda base: with_lora(resized(base()), modules_to_save=["embed_tokens", "lm_head"]),
    "trainable tokens": lambda base: with_lora(base(), trainable_token_indices=[4, 5, 6]),
    "DoRA": lambda base: with_lora(base(), use_dora=True),
    "Conv1D": lambda base: with_lora(base("gpt2"), fan_in_fan_out=True),
    "fused projections": lambda base: with_lora(base("gpt_neox")),
    "experts": lambda base: with_lora(
        base("mixtral"), target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"]
    ),
    "an encoder-decoder": lambda base: with_lora(base("t5", "Seq2SeqLM"), task_type="SEQ_2_SEQ_LM"),
    "a classifier": lambda base: with_lora(base(kind="SequenceClassification", num_labels=3), task_type="SEQ_CLS"),
    "IA3": lambda base: peft.get_peft_model(base(), peft.IA3Config(task_type="CAUSAL_LM")),
}


@pytest.mark.parametrize("kind", ADAPTERS)
@torch.no_grad()
def test_the_merged_model_computes_what_the_adapted_one_did(kind, tmp_path):
    adapted = ADAPTERS[kind](partial(saved_base, tmp_path)).eval()
    for parameter in adapted.parameters():
        parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad  # as training would
    adapted.save_pretrained(tmp_path / "adapter")

    export("--merge", tmp_path / "adapter", tmp_path / "out")

    merged, report = type(adapted.get_base_model()).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert not hasattr(merged, "peft_config")
    inputs = {"input_ids": BATCH["input_ids"]}
    inputs |= {"decoder_input_ids": BATCH["input_ids"]} if merged.config.is_encoder_decoder else {}
    torch.testing.assert_close(merged(**inputs).logits, adapted(**inputs).logits, rtol=1e-4, atol=1e-4)


def test_a_split_runs_checkpoint_merges_as_plain_peft_merges_it(tp2xdp2, tmp_path):
    saved_base(tmp_path)
    job = replace(
        changed(JOB, max_steps=2),
        model=lambda: with_lora(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")),
        engine=zero3(),
        options=lambda model: {"processing_class": transformers.ByT5Tokenizer()},
    )
    tp2xdp2.run(train, job, tmp_path, 2)

    export("--merge", tmp_path / "checkpoint-2", tmp_path / "out")

    expected = peft.PeftModel.from_pretrained(make_model(), tmp_path / "checkpoint-2").merge_and_unload()
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), expected.state_dict())
    assert (tmp_path / "out/tokenizer_config.json").exists()


@pytest.fixture
def adapter(tmp_path):
    with_lora(saved_base(tmp_path), target_modules=["up_proj"]).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize(("options", "dtype"), [([], torch.bfloat16), (["--dtype", "float16"], torch.float16)])
def test_the_sum_is_rounded_once_to_the_bases_type_or_the_chosen_one(adapter, options, dtype, tmp_path):
    make_model().bfloat16().save_pretrained(tmp_path / "other")
    export("--merge", adapter, tmp_path / "out", "--base", tmp_path / "other", *options)

    expected = peft.PeftModel.from_pretrained(make_model().bfloat16().to(dtype).float(), adapter).merge_and_unload()
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(merged.state_dict(), expected.to(dtype).state_dict(), rtol=0, atol=0)


def replace_base(folder, **changes):
    make_model(**changes).save_pretrained(folder / "base")


def tune_a_prompt(folder):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(saved_base(folder), config).save_pretrained(folder / "adapter")


OBSTACLES = {
    "holds no PEFT adapter": lambda folder: (folder / "adapter/adapter_config.json").unlink(),
    "--base": lambda folder: shutil.rmtree(folder / "base"),
    "does not fit.*--base": partial(replace_base, intermediate_size=20),
    "does not fit.*layers.1.*--base": partial(replace_base, num_hidden_layers=1),
    "does not fit.*layers.2.*--base": partial(replace_base, num_hidden_layers=3),
    "adapter_model.safetensors": lambda folder: truncate(folder / "adapter/adapter_model.safetensors"),
    "apply a second time": lambda folder: shutil.copytree(folder / "adapter", folder / "out"),
    "PROMPT_TUNING changes no weights": tune_a_prompt,
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_obstacle_is_named_and_nothing_is_written(adapter, reason, tmp_path):
    OBSTACLES[reason](tmp_path)
    before = snapshot(tmp_path)
    assert re.search(reason, export("--merge", adapter, tmp_path / "out", code=1))
    assert snapshot(tmp_path) == before


def test_base_needs_merge(adapter, tmp_path):
    assert "only with --merge" in export(adapter, tmp_path / "out", "--base", "other", code=2)
