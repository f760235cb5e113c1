"""LoRA on a 4-bit base under TP, against PEFT with bitsandbytes in one process."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import four_bit
import peft
import pytest
import torch
import transformers
import trl_cases
import trl_jobs
from cases import Case, assert_same_run, finish, make_rows, make_trainer, pad_rows, train, with_lora, zero, zero3
from commands import export
from four_bit import SETTINGS, WIDE, load, store_in_4_bits, with_the_rest_rounded
from long_rows import KEPT, OFFLOADED, train_in_pieces
from mixtures import experts_held
from releases import needs, needs_narrow_4_bit_rows, needs_our_trl
from scripts import ADAMW, assert_refused, warnings_of
from trl_data import store

from hf_autotp import full_weights, initialize, load_model
from hf_autotp.compressed import Compressed
from hf_autotp.deferred import is_unread
from hf_autotp.four_bit.packing import Packed
from hf_autotp.planner.sizes import measure_shards
from hf_autotp.planner.terms import LowPrecision
from hf_autotp.sharding.plan import build_plan

BATCH = pad_rows(make_rows(2))
EVALUATED = {"options": lambda model: {"eval_dataset": make_rows(5, seed=2)}, "arguments": {"eval_strategy": "epoch"}}


def qlora(folder, settings="nf4, twice", prepare=lambda model: model, lora=None, **options):
    def model():
        return with_lora(prepare(load(folder, settings, **options)), **lora or {})

    return Case(model, partial(make_rows, 18), micro_batch=2, **EVALUATED)


def assert_equal(ranks, case, one_process, folder):
    runs = ranks.run(train, case, folder / "ranks", ranks.tp)
    assert_same_run(runs, train(one_process, folder / "one"), one_process.model())


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("loader", [load_model, transformers.AutoModelForCausalLM.from_pretrained])
@pytest.mark.parametrize("is_stored_in_4_bits", [False, True])
@pytest.mark.parametrize(("layout", "stage"), [("tp2", 1), ("tp4", 1), ("tp2xdp2", 2), ("dp2", 1)])
@pytest.mark.covering
def test_it_equals_one_process(layouts, layout, stage, is_stored_in_4_bits, loader, settings, tmp_path):
    source = (store_in_4_bits(tmp_path, settings, **WIDE), None) if is_stored_in_4_bits else None
    source = source or (store(tmp_path / "model", **WIDE), settings)
    assert_equal(layouts[layout], replace(qlora(*source, loader=loader), engine=zero(stage)), qlora(*source), tmp_path)


def test_a_model_that_is_loaded_before_the_arguments_equals_one_process(tp2, tmp_path):
    case = qlora(store(tmp_path / "model", "smol"))

    def script():
        with patch("hf_autotp.weights.deferring._our_configs", []):
            model = case.model()
        assert model.get_base_model().model.layers[0].mlp.up_proj.weight.quant_state.nested
        return train(replace(case, model=lambda: model), tmp_path / "ranks", 2)

    assert_same_run(tp2.run(script), train(case, tmp_path / "one"), case.model())


VARIANTS = {
    "prepared for k-bit training": ("qwen2", {"prepare": peft.prepare_model_for_kbit_training}),
    "some layers adapted": ("llama", {"lora": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}}),
    "copied heads": ("smol", {}),
    "fused projections": ("gpt_neox", {}),
    "packed projections": ("phi3", {}),
    "Conv1D": ("gpt2", {}),
    "a mixer": ("qwen3.5", {}),
    "Falcon": ("grouped falcon", {}),
    "experts": ("qwen3_moe", {"lora": {"target_modules": ["q_proj", "o_proj"]}}),
    "adapted experts": (
        "mixtral",
        {"lora": {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}},
    ),
    "transposed experts": ("gpt_oss", {"lora": {"target_modules": ["q_proj"]}}),
    "latent attention": ("deepseek_v3", {"lora": {"target_modules": ["q_a_proj", "kv_b_proj"]}}),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.covering("prepared for k-bit training", "Falcon", "adapted experts")
@needs_narrow_4_bit_rows
def test_variants(tp2, tp4, variant, tmp_path):
    family, options = VARIANTS[variant]
    folder, prepare = store(tmp_path / "model", family), options.get("prepare", lambda model: model)
    one_process = qlora(folder, **options | {"prepare": lambda model: prepare(with_the_rest_rounded(model))})
    ranks = tp2 if family == "gpt2" else tp4  # it has three heads
    assert_equal(ranks, qlora(folder, loader=load_model, **options), one_process, tmp_path)


@pytest.mark.parametrize("is_stored_in_4_bits", [False, True])
@pytest.mark.parametrize("method", trl_jobs.JOBS)
@pytest.mark.covering("SFT-False", "DPO-True", "GRPO-False")
@needs_our_trl
def test_trls_trainers_take_it_by_name(tp2, method, is_stored_in_4_bits, tmp_path):
    folder = store(tmp_path / "model", **WIDE)
    if is_stored_in_4_bits:
        load(folder).save_pretrained(folder)

    def options():
        return trl_jobs.lora_for(method)() | ({} if is_stored_in_4_bits else {"quantization_config": four_bit.config()})

    job = replace(trl_jobs.JOBS[method], options=options).having(activation_checkpointing=True)
    runs = tp2.run(trl_cases.train, job, folder, tmp_path / "ranks", 2)
    trainer, start = (trl_cases.make_trainer(job, folder, tmp_path / name) for name in ("one", "start"))
    four_bit.without_repacking(trainer.model)
    reference = finish(trainer, tmp_path / "one")
    trl_cases.assert_same_logs(runs, reference, job.figures)
    trl_cases.assert_same_training(job, runs, reference, start.model)


@pytest.mark.parametrize(("first", "second"), [("tp2", "tp4"), ("tp2xdp2", "dp2"), ("dp2", "tp2")])
@pytest.mark.covering("tp2-tp4", "dp2-tp2")
def test_it_resumes_on_another_layout(layouts, first, second, tmp_path):
    folder, arguments = store(tmp_path / "model", **WIDE), ADAMW | {"save_strategy": "steps", "save_steps": 1}
    case = replace(qlora(folder, loader=load_model), arguments=arguments)
    layouts[first].run(train, case, tmp_path / "first", layouts[first].tp)

    def resume(tp):
        trainer = make_trainer(case, tmp_path / "second", tp)
        return finish(trainer, tmp_path / "second", resume_from_checkpoint=str(tmp_path / "first/checkpoint-1"))

    one_process = replace(qlora(folder), arguments=ADAMW)
    runs = layouts[second].run(resume, layouts[second].tp)
    assert_same_run(runs, train(one_process, tmp_path / "one"), one_process.model())


@needs_narrow_4_bit_rows
def test_a_saved_adapter_goes_on_by_name_on_a_base_that_is_stored_in_4_bits(tp2, tmp_path):
    case = qlora(store_in_4_bits(tmp_path), None)
    case.model().save_pretrained(tmp_path / "adapter")
    assert all(is_unread(each) for each in load_model(tmp_path / "adapter").parameters() if not each.requires_grad)
    assert_equal(tp2, replace(case, model=lambda: str(tmp_path / "adapter")), case, tmp_path)


@pytest.mark.parametrize("settings", ["nf4", "nf4, twice"])
def test_a_model_that_has_been_evaluated_on_a_cpu_keeps_its_values(tp2, settings, tmp_path):
    """There bitsandbytes repacks its weights, if the CPU has bf16 instructions, and rounds their scales to bf16."""
    folder = store(tmp_path / "model", **WIDE)

    def weight_after(prepare):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=four_bit.config(settings))
        with torch.no_grad():
            prepare(model)(**BATCH)
        adapted = make_trainer(Case(partial(with_lora, model)), tmp_path, 2).model
        return adapted.get_base_model().model.layers[0].mlp.down_proj.base_layer.weight.clone()

    repacked, expected = (tp2.run(weight_after, each) for each in (lambda model: model, four_bit.without_repacking))
    torch.testing.assert_close(repacked, expected, rtol=2 * torch.finfo(torch.bfloat16).eps, atol=0)


def test_a_resume_on_another_quantization_is_warned_of(tp2, tmp_path):
    folder = store(tmp_path / "model")
    tp2.run(train, replace(qlora(folder), arguments={"save_strategy": "epoch"}), tmp_path / "first", 2)

    def resume():
        make_trainer(qlora(folder, "fp4"), tmp_path / "second", 2).train(str(tmp_path / "first/checkpoint-3"))

    assert "was 'NF4 with double quantization', and is 'FP4'" in tp2.run(warnings_of, resume)[0]


def test_it_generates_what_one_process_does(tp2, tmp_path):
    case = qlora(store(tmp_path / "model", **WIDE))

    def generate(tp=None):
        model = make_trainer(case, tmp_path, tp).model.eval()
        return model.generate(input_ids=BATCH["input_ids"], max_new_tokens=8, do_sample=False).tolist()

    assert tp2.run(generate, 2) == [generate()] * 2


@pytest.mark.parametrize(
    ("family", "lora"), [("llama", {}), ("gpt2", {}), ("mixtral", VARIANTS["adapted experts"][1]["lora"])]
)
@pytest.mark.covering("mixtral-lora2")
@needs("peft", "0.22", "adds an adapter to experts in a way that expands them")
def test_backward_keeps_only_the_packed_weights(tp2, family, lora, tmp_path):
    case = qlora(store(tmp_path / "model", family), lora=lora)

    def expansions_alive():
        model, made, dequantized = make_trainer(case, tmp_path, 2).model.train(), [], Packed.dequantized

        def noting(packed, dtype):
            values = dequantized(packed, dtype)
            made.append(torch.multiprocessing.reductions.StorageWeakRef(values.untyped_storage()))
            return values

        shapes = {weight.shape for weight in model.parameters() if isinstance(weight, Compressed) and weight.ndim == 3}
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda same: same):
            model(**BATCH)
        whole = [each for each in saved if each.ndim == 3 and {each.shape, each.mT.shape} & shapes]
        assert bool(whole) == bool(shapes)
        assert all(isinstance(each, Compressed) for each in whole)  # with their adapters added
        for weight in model.parameters():
            if isinstance(weight, Compressed):
                weight.decompress = partial(noting, weight.packed, weight.dtype)
        loss = model(**BATCH).loss
        return loss.requires_grad, len(made) > 0, sum(not each.expired() for each in made)

    assert tp2.run(expansions_alive) == [(True, True, 0)] * 2


@pytest.mark.parametrize("source", ["llama", "stored in 4 bits", "gpt2", "mixtral", "grouped falcon"])
@pytest.mark.covering("stored in 4 bits", "mixtral")
def test_a_merge_gives_the_model_that_was_trained(tp2, source, tmp_path):
    is_stored = source == "stored in 4 bits"
    case = qlora(store_in_4_bits(tmp_path), None) if is_stored else qlora(store(tmp_path / "model", source))

    def train_and_predict():
        trainer = make_trainer(case, tmp_path / "run", 2)
        finish(trainer, tmp_path / "run")
        with torch.no_grad():
            return trainer.model.eval()(input_ids=BATCH["input_ids"]).logits

    logits = tp2.run(train_and_predict)[0]
    assert "in 4 bits (nf4), dequantized" in export(tmp_path / "run/export", tmp_path / "merged", "--merge")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert not hasattr(merged.config, "quantization_config")
    torch.testing.assert_close(merged(BATCH["input_ids"]).logits, logits, rtol=1e-4, atol=1e-4)


def test_a_merge_into_the_original_base_is_pefts(tp2, tmp_path):
    stored = store_in_4_bits(tmp_path)
    adapter = tp2.run(train, qlora(stored, None), tmp_path / "run", 2)[0].folder
    refusal = export(adapter, tmp_path / "merged", "--merge", "--unquantized", code=1)
    assert "is stored in 4 bits. Name the right one with --base" in refusal

    said = export(adapter, tmp_path / "merged", "--merge", "--unquantized", "--base", tmp_path / "original")
    assert "original, unquantized" in said
    base, merged = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / each) for each in ("original", "merged")
    )
    expected = peft.PeftModel.from_pretrained(base, adapter).merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), expected.state_dict())


def test_an_adapter_on_a_plain_base_replaces_the_record_of_a_4_bit_one(tp2, tmp_path):
    folder = store(tmp_path / "model")
    for settings in "nf4", None:
        adapter = tp2.run(train, qlora(folder, settings), tmp_path / "run", 2)[0].folder
        assert (adapter / "adapter_quantization.json").exists() == (settings is not None)


def test_experts_that_stay_in_16_bits_without_tp_are_warned_of(dp2, tmp_path):
    case = qlora(store(tmp_path / "model", "mixtral"), lora={"target_modules": ["q_proj"]})
    assert "does not quantize a MixtralExperts" in dp2.run(warnings_of, make_trainer, case, tmp_path, 1)[0]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_planner_counts_the_bytes_that_a_rank_holds(tp2, family, tmp_path):
    case = qlora(store(tmp_path / "model", family, **WIDE), lora={"target_modules": ["q_proj"]})

    def predicted_and_held():
        model = case.model()
        sizes = measure_shards(model, build_plan(model, 2), LowPrecision(four_bit=True))
        make_trainer(replace(case, model=lambda: model), tmp_path, 2)
        packed = [weight.packed for weight in model.parameters() if isinstance(weight, Compressed)]
        return sizes.packed_bytes, sum(each.codes.nbytes + each.scales.nbytes for each in packed)

    predicted, held = tp2.run(predicted_and_held)[0]
    assert predicted == held > 0


def test_a_hand_written_loop_and_the_planners_layout_take_it(tp2, tmp_path):
    folder = store(tmp_path / "model", **WIDE)
    reference = train(replace(qlora(folder), data=make_rows), tmp_path / "one")

    def loop():
        model, config = qlora(folder, loader=load_model).model(), {"train_micro_batch_size_per_gpu": 8}
        optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.5)
        engine, *_ = initialize(model=model, optimizer=optimizer, config=config, autotp_size=2)
        return engine(**pad_rows(make_rows())).loss.item()

    expected = qlora(folder).model()(**pad_rows(make_rows())).loss.item()
    assert tp2.run(loop) == pytest.approx([expected] * 2, rel=1e-5)
    automatic = replace(qlora(folder), data=make_rows, engine={"autotp_size": "auto", "gradient_accumulation_steps": 2})
    assert_same_run(tp2.run(train, automatic, tmp_path / "auto", 2), reference, qlora(folder).model())


def test_what_cannot_work_is_refused(tp2, tmp_path):
    case = qlora(store(tmp_path / "model"))

    def with_model(action):
        trainer = make_trainer(case, tmp_path, 2)
        action(trainer.model)
        trainer.train()

    def change(model):
        with full_weights(model) as weights:
            next(each for name, each in weights.items() if "up_proj.base_layer.weight" in name)[-1] += 1

    def read(model):
        with full_weights(model):
            pass

    tp2.run(with_model, read)
    for action in change, lambda model: model.requires_grad_():
        assert_refused(tp2, "4-bit weight cannot be changed or trained", with_model, action)
    assert_refused(tp2, "export --merge", with_model, lambda model: model.get_base_model().save_pretrained(tmp_path))
    refusals = {
        "cannot be partitioned by ZeRO-3. Use stage 1 or 2": replace(case, engine=zero3()),
        "autotp_fp8 does not work on a quantized model": replace(case, engine={"autotp_fp8": True}),
        "DoRA": qlora(tmp_path / "model", lora={"use_dora": True}),
    }
    for message, refused in refusals.items():
        assert_refused(tp2, message, train, refused, tmp_path, 2)


@pytest.mark.parametrize(
    "lora", [VARIANTS[name][1]["lora"] for name in ("experts", "adapted experts")], ids=["q", "all"]
)
@needs_narrow_4_bit_rows
def test_dealt_experts(tp4, lora, tmp_path):
    folder = store(tmp_path / "model", "mixtral", num_local_experts=9)
    case = qlora(folder, loader=load_model, lora=lora)
    assert_equal(tp4, case, qlora(folder, lora=lora, prepare=with_the_rest_rounded), tmp_path)
    assert tp4.run(experts_held, case, tmp_path, 4) == [(3, 32, 48), *[(2, 32, 48)] * 3]


def test_long_rows(tp2, tmp_path):
    folder = store(tmp_path / "model", "qwen2", **WIDE)
    case = replace(qlora(folder, loader=load_model), engine=OFFLOADED | KEPT, micro_batch=4)
    runs = tp2.run(train_in_pieces, case, tmp_path / "ranks", 2)
    assert_same_run(runs, train(qlora(folder), tmp_path / "one"), qlora(folder).model())
