"""What is cast to 16 bits, what stays in fp32, and copies that rounding must not part."""

from dataclasses import replace
from functools import partial
from math import log

import peft
import pytest
import torch
import transformers
import trl_cases
import trl_data
import trl_jobs
from cases import (
    OFFLOAD_BOTH,
    Case,
    fp16_on_cpu,
    make_model,
    make_rows,
    make_trainer,
    rounded,
    train,
    zero,
    zero3,
)
from commands import export
from interrupted import assert_identical, resume
from loops import Loop, start, train_on
from releases import needs_our_trl
from safetensors.torch import load_file
from scripts import (
    ADAMW,
    ALL_STAGES,
    LORA_AT_DP_3,
    assert_copies_are_equal,
    assert_refused,
    copies_after_training,
    llava_case,
    subclass,
    warnings_of,
    with_callback,
)

from hf_autotp import full_gradients, load_model

BF16 = {"bf16": True}


@needs_our_trl
def test_dpo_reads_precomputed_references_with_all_their_digits(tp2, tmp_path):
    arguments = {"precompute_ref_log_probs": True, "learning_rate": 0.0, "eval_strategy": "no", "bf16": True}
    job = replace(trl_jobs.JOBS["DPO"], arguments=arguments | {"precompute_ref_batch_size": 1}, micro_batch=1)
    run = tp2.run(trl_cases.train, job, trl_data.store(tmp_path / "model"), tmp_path, 2)[0]
    assert run.series("loss") == pytest.approx([log(2)] * 3, abs=1e-4)


def test_only_what_enters_the_model_is_cast(tp2, tmp_path):
    def script():
        seen = set()

        def compute_loss(self, inherited, model, inputs, **options):
            seen.add(("extra", inputs.pop("extra").item()))
            return inherited(model, inputs, **options)

        case = llava_case(range(8), rows=8, engine=BF16, trainer=subclass(compute_loss=compute_loss))
        collate = case.options(None)["data_collator"]
        extra = {"data_collator": lambda rows: collate(rows) | {"extra": torch.tensor(1001.0)}}
        trainer = make_trainer(replace(case, options=lambda model: extra), tmp_path, 2)
        trainer.model.model.register_forward_pre_hook(
            lambda module, args, kwargs: seen.add(("pixels", kwargs["pixel_values"].dtype)), with_kwargs=True
        )
        trainer.train()
        return seen, trainer.model.model.multi_modal_projector.linear_1(torch.ones(1, 16)).dtype

    assert tp2.run(script)[0] == ({("extra", 1001.0), ("pixels", torch.bfloat16)}, torch.bfloat16)


@pytest.mark.parametrize("stage", ["1", "2", "2, offloaded", "3"])
@pytest.mark.covering("1", "3")
def test_copies_are_bit_equal_on_three_replicas(layouts, stage, tmp_path):
    case = replace(LORA_AT_DP_3, engine=ALL_STAGES[stage])
    assert_copies_are_equal(layouts["tp2xdp3"].run(copies_after_training, case, tmp_path, 2), 2)


@pytest.mark.parametrize("stage", ["1", "3"])
def test_copies_are_bit_equal_whatever_their_gradients(tp4, stage, tmp_path):
    def with_noise(step, model):
        noise = 1e-3 * torch.distributed.get_rank()
        for name, weight in model.named_parameters():
            if "k_proj" in name or "norm" in name:  # a hook of ours comes after the sum over the copies
                hook = lambda gradient: gradient + noise  # noqa: E731
                hook.__module__ = "hf_autotp.rounding"
                weight.register_hook(hook)

    case = Case(partial(make_model, "smol"), arguments=ADAMW, engine=ALL_STAGES[stage], micro_batch=8)
    assert_copies_are_equal(
        tp4.run(copies_after_training, with_callback(case, on_train_begin=with_noise), tmp_path, 4), 4
    )


def gradient_after(accumulation, config, folder, tp=None):
    gradients = {}

    def note(step, model):
        with full_gradients(model, "lm_head.weight", write_back=False) as lent:
            gradients.update(lent)

    engine = {**BF16, "gradient_accumulation_steps": accumulation, "deepspeed": config}
    arguments = {"max_grad_norm": 0} | ({} if tp else {"per_device_train_batch_size": accumulation})
    case = Case(partial(rounded, torch.bfloat16), lambda: make_rows(1, (4,)) * accumulation, arguments, engine)
    said = warnings_of(lambda: make_trainer(with_callback(case, on_pre_optimizer_step=note), folder, tp).train())
    return gradients["lm_head.weight"], said


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.covering("1")
def test_a_long_accumulation_in_bf16_is_warned_of_with_a_key_that_mends_it(layouts, stage, tmp_path):
    plain = zero(stage)["deepspeed"]
    wide = plain | {"data_types": {"grad_accum_dtype": "fp32"}}
    ((once, quiet),), ((narrow, warning),), ((exact, mended),) = (
        layouts["alone"].run(gradient_after, count, config, tmp_path, 1)
        for count, config in ((1, plain), (128, plain), (128, wide))
    )
    assert ['"grad_accum_dtype": "fp32"' in said for said in (quiet, warning, mended)] == [False, True, False]
    assert (exact - once).norm() < 1e-3 * once.norm() < 0.1 * (narrow - once).norm()


def t5_with_large_outputs():
    """As in the released checkpoints, the feed-forward layers write more than fp16 can hold."""
    model = make_model("t5").half().float()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(".wo.weight"):
                weight.mul_(2**18).add_(0.123)
    return model


def t5_case(stage, **arguments):
    config = ALL_STAGES[stage]["deepspeed"] | {"fp16": {"initial_scale_power": 4}}
    return Case(t5_with_large_outputs, arguments=arguments, engine={"fp16": True, "deepspeed": config}, micro_batch=2)


def in_fp16(function, *args):
    with fp16_on_cpu():
        return function(*args)


@pytest.mark.parametrize("stage", ALL_STAGES)
@pytest.mark.covering("1", "2, overlapped", "3")
def test_t5_keeps_wo_in_fp32_under_fp16(tp2xdp2, stage, tmp_path):
    case = t5_case(stage, learning_rate=0.05)
    run, reference = tp2xdp2.run(in_fp16, train, case, tmp_path / "ranks", 2)[0], train(case, tmp_path / "one")
    for key in ("loss", "grad_norm"):
        assert run.series(key) == pytest.approx(reference.series(key), rel=1e-2)
    for name, weight in run.weights.items():
        assert weight.dtype == (torch.float32 if ".wo." in name else torch.float16), name
        torch.testing.assert_close(weight.float(), reference.weights[name], rtol=2e-3, atol=1e-3)


def test_weights_in_fp32_resume_in_the_same_precision_and_in_another(tp2, dp2, tmp_path):
    job = t5_case("1", **ADAMW, save_strategy="steps", save_steps=1)
    unbroken = tp2.run(in_fp16, train, job, tmp_path / "unbroken", 2)[0]
    checkpoint = tmp_path / "unbroken/checkpoint-1"
    assert_identical(tp2.run(in_fp16, resume, job, tmp_path / "same", 2, checkpoint)[0], unbroken)

    in_fp32 = dp2.run(resume, replace(job, engine=zero3()), tmp_path / "fp32", 1, checkpoint)[0]
    back = tp2.run(in_fp16, resume, job, tmp_path / "back", 2, tmp_path / "fp32/checkpoint-2")[0]
    for run in (in_fp32, back):
        assert run.series("learning_rate") == unbroken.series("learning_rate")
        assert run.series("loss") == pytest.approx(unbroken.series("loss"), rel=1e-2)


def test_parameter_offload_cannot_keep_fp32_and_says_so(tp2, tmp_path):
    case = replace(t5_case("1"), engine={"fp16": True, **zero3(**OFFLOAD_BOTH)})
    assert_refused(tp2, '"keep_in_fp32_modules": []', in_fp16, train, case, tmp_path, 2)


def deepseek_with_bias():
    model = make_model("deepseek_v3")
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(10 + 0.001 * torch.arange(4))
    return model


@pytest.mark.parametrize("stage", ["1", "3"])
@pytest.mark.covering("3")
def test_deepseeks_routing_bias_is_not_rounded(tp2, stage, tmp_path):
    case = Case(
        deepseek_with_bias, arguments={"save_strategy": "epoch"}, engine=ALL_STAGES[stage] | BF16, micro_batch=8
    )
    run = tp2.run(train, case, tmp_path, 2)[0]
    export(tmp_path / "checkpoint-3", tmp_path / "exported")
    for weights in (run.weights, load_file(tmp_path / "exported/model.safetensors")):
        assert torch.equal(weights["model.layers.1.mlp.gate.e_score_correction_bias"], 10 + 0.001 * torch.arange(4))


@pytest.mark.parametrize("stage", ["1", "3"])
@pytest.mark.covering("3")
def test_saving_after_a_full_evaluation_in_bf16(tp2xdp2, stage, tmp_path):
    case = Case(arguments={"bf16_full_eval": True, "use_cpu": True}, engine=ALL_STAGES[stage], micro_batch=2)

    def script(folder, tp=None):
        trainer = make_trainer(case, folder, tp)
        trainer.train()
        loss = trainer.evaluate(make_rows(4))["eval_loss"]
        trainer.save_model(folder)
        return loss, load_file(folder / "model.safetensors")

    (loss, weights), (true_loss, true_weights) = tp2xdp2.run(script, tmp_path / "ranks", 2)[0], script(tmp_path / "one")
    assert loss == pytest.approx(true_loss, rel=1e-2)
    torch.testing.assert_close(weights, true_weights)


def test_a_4_bit_model_from_load_model_trains_as_from_pretrained_does(dp2, tmp_path):
    pytest.importorskip("bitsandbytes")
    make_model(hidden_size=64, intermediate_size=64, head_dim=8).save_pretrained(tmp_path / "model")

    def case(load):
        def model():
            options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
            return peft.get_peft_model(load(tmp_path / "model", **options), lora())

        return Case(model, partial(make_rows, 16), micro_batch=4)

    def lora():
        torch.manual_seed(0)
        return trl_jobs.lora()()["peft_config"]

    run = dp2.run(train, case(load_model), tmp_path / "ranks", 1)[0]
    reference = train(case(transformers.AutoModelForCausalLM.from_pretrained), tmp_path / "one")
    for key in ("loss", "grad_norm"):
        assert run.series(key) == pytest.approx(reference.series(key), rel=1e-3)


def with_nan():
    model = make_model()
    model.model.norm.weight.data[0] = torch.nan
    return model


@pytest.mark.parametrize("stage", ["1", "3"])
@pytest.mark.covering("1")
def test_a_run_whose_steps_are_all_skipped_is_no_success(tp2, stage, tmp_path):
    def loop():
        engine, _, loader, _ = start(Loop(with_nan, engine=ALL_STAGES[stage]), 2)
        for batch in loader:
            train_on(batch, engine, [])
        engine.save_model(tmp_path)

    assert_refused(
        tp2, "All 3 steps of this run were skipped", train, Case(with_nan, engine=ALL_STAGES[stage]), tmp_path, 2
    )
    assert_refused(tp2, "All 3 steps of this run were skipped", loop)
