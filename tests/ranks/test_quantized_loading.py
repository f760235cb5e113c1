"""Quantized checkpoints: what each rank reads and keeps of them."""

import json
from copy import deepcopy
from dataclasses import replace
from functools import partial

import bitsandbytes
import four_bit
import peft
import pytest
import torch
import transformers
from cases import Case, assert_same_run, make_model, make_rows, make_trainer, pad_rows, train, with_lora, zero, zero3
from four_bit import SETTINGS, WIDE, load, store_in_4_bits
from models import MODELS
from quantized_files import quantize_files
from releases import marking, needs, needs_narrow_4_bit_rows
from scripts import assert_refused, warnings_of
from trl_data import store

import hf_autotp
from hf_autotp import load_model
from hf_autotp.compressed import Compressed
from hf_autotp.deferred import Deferred, is_unread
from hf_autotp.parallel.layer import shardings_of

from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
BATCH = pad_rows(make_rows(2))


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("is_stored_in_4_bits", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", ["wide", "smol", "gpt_neox", "odd"])
@pytest.mark.covering
def test_each_shard_is_its_part_of_the_whole_quantized_weight(
    tp4, shape, dtype, is_stored_in_4_bits, settings, tmp_path
):
    """Only the first has rows of whole blocks. The last has matrices with an odd number of values."""
    family, changes = {"wide": ("llama", WIDE), "odd": ("gpt_neox", {"intermediate_size": 51})}.get(shape, (shape, {}))
    folder = store(tmp_path / "model", family, **changes)
    whole = load(folder, settings, dtype=dtype)
    if is_stored_in_4_bits:
        whole.save_pretrained(folder := tmp_path / "4-bit")
    expected = {
        name: bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
        for name, weight in whole.named_parameters()
        if isinstance(weight, bitsandbytes.nn.Params4bit)
    }

    def check():
        source = partial(load, folder, None if is_stored_in_4_bits else settings, load_model, dtype=dtype)
        model = make_trainer(Case(lambda: with_lora(source())), tmp_path, 4).model.get_base_model()
        shardings, rank = shardings_of(model), torch.distributed.get_rank()
        for name, full in expected.items():
            shard = model.get_parameter(name.replace(".weight", ".base_layer.weight"))
            assert torch.equal(shard, shardings[shard].spec.cut(full, rank)), name
            assert len(shard.packed.codes) == (shard.numel() + 1) // 2
        return sorted({each.packed.block for each in model.parameters() if isinstance(each, Compressed)})

    blocks = tp4.run(check)[0]
    assert (blocks == [16, 32, 64]) if shape == "wide" else (max(blocks) < 64)


@pytest.mark.parametrize("loader", [load_model, from_pretrained])
@pytest.mark.parametrize("source", ["llama", "mixtral", "stored in 4 bits"])
@pytest.mark.covering
def test_no_4_bit_weight_is_read_before_it_is_sharded(tp2, source, loader, tmp_path):
    is_stored = source == "stored in 4 bits"
    folder = store_in_4_bits(tmp_path) if is_stored else store(tmp_path / "model", source)

    def script():
        args = hf_autotp.TrainingArguments(tmp_path, autotp_size=2)
        base = load(folder, None if is_stored else "nf4", loader, dtype=torch.bfloat16)
        weights = list(base.parameters())
        model = with_lora(peft.prepare_model_for_kbit_training(base), target_modules=["q_proj"])
        peft.get_peft_model_state_dict(model)
        assert all(map(is_unread, weights))
        assert {weight.dtype for weight in weights} == {torch.uint8, torch.float32}
        return warnings_of(hf_autotp.Trainer, model, args)

    assert not any("Each rank held" in said for said in tp2.run(script))


@pytest.mark.parametrize(
    ("use", "is_stored_in_4_bits"), [("run", False), ("copy", False), ("save", False), ("run", True), ("copy", True)]
)
def test_a_deferred_4_bit_model_is_an_ordinary_one_to_a_script(use, is_stored_in_4_bits, tmp_path):
    source = (store_in_4_bits(tmp_path), None) if is_stored_in_4_bits else (store(tmp_path / "model"), "nf4, twice")
    model, expected = load(*source, load_model), load(*source)
    assert model.num_parameters() == expected.num_parameters()
    if use == "save":
        model.save_pretrained(tmp_path / "saved")
        model = load(tmp_path / "saved", None)
    model = deepcopy(model) if use == "copy" else model
    assert torch.equal(model(**BATCH).logits, expected(**BATCH).logits)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("storage", [torch.uint8, torch.float32])
@needs_narrow_4_bit_rows
def test_random_weights_in_4_bits_do_not_depend_on_the_layout(tp2, storage, tmp_path):
    def model():
        torch.manual_seed(0)
        config, settings = transformers.AutoConfig.for_model(**MODELS["llama"]), {"bnb_4bit_quant_storage": storage}
        return with_lora(load_model(config, quantization_config=four_bit.config(**settings)))

    case = Case(model, micro_batch=4)
    assert_same_run(tp2.run(train, case, tmp_path / "ranks", 2), train(case, tmp_path / "one"), model())


def test_a_second_trainer_may_take_the_model_in_another_type(tp2, tmp_path):
    folder = store(tmp_path / "model", **WIDE)

    def losses():
        model = with_lora(load(folder))
        trainers = (make_trainer(Case(lambda: model, engine={"bf16": each}), tmp_path, 2) for each in (False, True))
        return [trainer.evaluate(make_rows(4))["eval_loss"] for trainer in trainers]

    exact, rounded = tp2.run(losses)[0]
    assert exact != rounded == pytest.approx(exact, rel=1e-2)


CHECKPOINTS = {
    "FP8": ("qwen3", "fp8", {"intermediate_size": 48}),
    "FP8 experts": ("qwen3_moe", "fp8", {}),
    "MXFP4": ("gpt_oss", "mxfp4", {"intermediate_size": 64}),
}
DEQUANTIZED = {"fp8": transformers.FineGrainedFP8Config, "mxfp4": transformers.Mxfp4Config}


def quantized_checkpoint(folder, kind):
    family, method, changes = CHECKPOINTS[kind]
    make_model(family, router_aux_loss_coef=0.0, **changes).save_pretrained(folder, max_shard_size="20KB")
    quantize_files(folder, method, block=8)
    return partial(from_pretrained, folder, quantization_config=DEQUANTIZED[method](dequantize=True))


LOADS_FP8 = needs("transformers", "5.19", "fails on an FP8 checkpoint by itself")


@pytest.mark.parametrize("kind", marking("FP8", LOADS_FP8, CHECKPOINTS))
@pytest.mark.parametrize("training", ["full", "LoRA"])
@pytest.mark.parametrize(("loader", "stage"), [("load_model", 1), ("from_pretrained", 2), ("load_model", 3)])
@pytest.mark.covering
def test_fp8_and_mxfp4_checkpoints_train_dequantized(tp2, kind, training, loader, stage, tmp_path):
    plainly = quantized_checkpoint(tmp_path / "model", kind)
    adapt = partial(with_lora, target_modules=["q_proj"]) if training == "LoRA" else lambda model: model

    def unread():
        model = plainly() if loader == "from_pretrained" else load_model(tmp_path / "model")
        assert all(type(weight) is Deferred and is_unread(weight) for weight in model.parameters())
        return adapt(model)

    def whole():
        model = plainly()
        if kind == "MXFP4":  # transformers 5.16 gives the experts bf16, and saves them under its patterns' names
            model.float()._weight_conversions = None
        return adapt(model)

    case = Case(whole, micro_batch=4, engine=zero3() if stage == 3 else zero(stage))
    runs = tp2.run(train, replace(case, model=unread), tmp_path / "ranks", 2)
    assert_same_run(runs, train(case, tmp_path / "one"), case.model())
    if training == "full":
        assert "quantization_config" not in json.loads((runs[0].folder / "config.json").read_text())


@pytest.mark.parametrize(
    "settings", [{"quant_method": "gptq", "bits": 4}, {"quant_method": "bitsandbytes", "load_in_8bit": True}]
)
def test_another_quantization_is_refused_with_what_works(tp2, settings, tmp_path):
    folder = store(tmp_path / "model")
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))
    text = f"({settings['quant_method']}) cannot be split with autotp_size above 1. What works is LoRA on BitsAndBytes"
    assert_refused(tp2, text, train, Case(lambda: folder), tmp_path, 2)


def test_an_8_bit_model_from_from_pretrained_is_refused(tp2, tmp_path):
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_8bit=True)}
    folder = store(tmp_path / "model")
    case = Case(lambda: with_lora(from_pretrained(folder, **options)))
    assert_refused(tp2, "Mxfp4Config(dequantize=True)", train, case, tmp_path, 2)
