"""`autotp_fp8`, against one process that emulates rowwise FP8.

A last bit of fp32 can tip a value to FP8's next, 6% away. So runs are compared over one layer and few steps.
"""

from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
import trl_cases
import trl_data
import trl_jobs
from cases import (
    Case,
    assert_same_run,
    finish,
    make_model,
    make_rows,
    make_trainer,
    on,
    pad_rows,
    stored_weights,
    train,
    with_lora,
    zero,
    zero3,
)
from emulated_fp8 import at_any_width, emulating
from long_rows import CHECKPOINTED, as_long_rows
from overlapping import overlapping
from releases import needs_fp8_on_cpu, needs_our_trl
from scripts import assert_refused, warnings_of

import hf_autotp
from hf_autotp import _upstream, hardware
from hf_autotp.parallel.matmul import fp8
from hf_autotp.run import low_precision

FP8 = {"autotp_fp8": True}


def one_layer(name="qwen2", **changes):
    return make_model(name, num_hidden_layers=1, **changes)


JOB = Case(one_layer, partial(make_rows, 8), micro_batch=2)


def train_in_fp8(case, folder, tp, link=None):
    with at_any_width(), ExitStack() as stack:
        if link is not None:
            stack.enter_context(overlapping(link))
        return train(replace(case, engine=case.engine | FP8), folder, tp)


def assert_equals_emulation(ranks, case, folder, link=None):
    runs = ranks.run(train_in_fp8, case, folder / "ranks", ranks.tp, link)
    reference = train(replace(case, model=lambda: emulating(case.model())), folder / "one")
    assert_same_run(runs, reference, case.model())
    return runs


@pytest.mark.parametrize("link", [None, "fast link", "slow link"])
@pytest.mark.parametrize(("layout", "stage"), [("alone", 1), ("tp2", 1), ("tp4", 2), ("tp2xdp2", 2), ("tp2xdp2", 3)])
@pytest.mark.covering
@needs_fp8_on_cpu
def test_a_layer_is_the_same_on_each_layout(layouts, layout, stage, link, tmp_path):
    case = replace(JOB, engine=zero3() if stage == 3 else zero(stage))
    runs = assert_equals_emulation(layouts[layout], case, tmp_path, link)
    with pytest.raises(AssertionError):
        assert_same_run(runs, train(case, tmp_path / "exact"), case.model(), tolerance=1e-2)


VARIANTS = {
    "biases": replace(JOB, model=partial(one_layer, "llama")),
    "widths that need no padding": replace(JOB, model=partial(one_layer, "qwen3", intermediate_size=64)),
    "copied heads": replace(JOB, model=partial(one_layer, "smol")),
    "an MLP with no gate": replace(JOB, model=partial(one_layer, "gpt_neox")),
    "norms around the blocks": replace(JOB, model=partial(one_layer, "gemma3", layer_types=["full_attention"])),
    "LoRA": replace(JOB, model=lambda: with_lora(one_layer())),
    "checkpointing": replace(JOB, arguments={"activation_checkpointing": True}),
    "without sequence parallelism": replace(
        JOB, model=partial(one_layer, "qwen2", model_type="olmo"), engine={"autotp_check": False}
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.covering("widths that need no padding", "LoRA", "checkpointing")
@needs_fp8_on_cpu
def test_variants(tp4, variant, tmp_path):
    assert_equals_emulation(tp4, VARIANTS[variant], tmp_path, "slow link")


@needs_fp8_on_cpu
def test_each_weight_is_cast_once_a_step_and_activations_travel_in_fp8(tp2, tmp_path):
    def counts():
        with (
            patch.object(fp8, "cast_weight", wraps=fp8.cast_weight) as cast,
            patch.object(_upstream, "group_all_gather", wraps=_upstream.group_all_gather) as gather,
        ):
            train_in_fp8(replace(JOB, data=partial(make_rows, 16)), tmp_path, 2)
        return cast.call_count, sum(call.args[1].dtype == torch.uint8 for call in gather.call_args_list)

    steps, micro_batches, packs, gathers = 2, 4, 4, 6
    assert tp2.run(counts) == [(steps * packs, steps * micro_batches * gathers)] * 2


@pytest.mark.parametrize("edit", ["a step", "in place", "through .data"])
@needs_fp8_on_cpu
def test_a_changed_weight_is_cast_anew(tp2, edit, tmp_path):
    def options(model):
        @torch.no_grad()
        def double():
            weight = model.model.layers[0].mlp.up_proj.weight
            (weight.data if edit == "through .data" else weight).mul_(2)

        return {"callbacks": [] if edit == "a step" else [on("on_substep_end", double)]}

    case = replace(JOB, data=partial(make_rows, 16), options=options, micro_batch=4)
    runs = tp2.run(train_in_fp8, case, tmp_path / "ranks", 2)
    halves = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    reference = train(replace(case, model=lambda: emulating(one_layer()), arguments=halves), tmp_path / "one")
    assert_same_run(runs, reference, case.model())


@pytest.mark.parametrize("starts_in_fp8", [False, True])
@needs_fp8_on_cpu
def test_a_resume_may_switch_it(tp2, tp4, starts_in_fp8, tmp_path):
    case = replace(JOB, data=partial(make_rows, 16), arguments={"save_strategy": "steps", "save_steps": 1})
    checkpoint = str(tmp_path / "first/checkpoint-1")

    def run(is_fp8, folder, tp, **options):
        with at_any_width():
            return finish(make_trainer(replace(case, engine={"autotp_fp8": is_fp8}), folder, tp), folder, **options)

    def switching(model):
        def switch(is_fp8):
            for layer in model.modules():
                vars(layer).pop("forward", None)
            return emulating(model) if is_fp8 else model

        switch(starts_in_fp8)
        return {"callbacks": [on("on_step_end", partial(switch, not starts_in_fp8))]}

    tp2.run(run, starts_in_fp8, tmp_path / "first", 2)
    runs = tp4.run(run, not starts_in_fp8, tmp_path / "second", 4, resume_from_checkpoint=checkpoint)
    assert_same_run(runs, train(replace(case, options=switching, arguments={}), tmp_path / "one"), case.model())


@needs_our_trl
@pytest.mark.parametrize("method", trl_jobs.JOBS)
@pytest.mark.covering("SFT")
def test_trls_trainers_train_in_fp8_and_evaluate_the_weights_as_they_are(tp2, method, tmp_path):
    folder = trl_data.store(tmp_path / "model", "qwen2", num_hidden_layers=1)
    job = replace(trl_jobs.JOBS[method], engine=FP8).having(max_steps=1)
    job = replace(job, options=lambda: {"processing_class": trl_data.make_tokenizer()})  # and not Qwen2's class

    def run():
        with at_any_width():
            return trl_cases.train(job, folder, tmp_path / "ranks", 2)

    trainer = trl_cases.make_trainer(job, folder, tmp_path / "one")
    start = deepcopy(stored_weights(trainer.model))
    emulating(trainer.model)
    trl_cases.assert_same_training(job, tp2.run(run), finish(trainer, tmp_path / "one"), start)


@needs_fp8_on_cpu
def test_a_hand_written_loop_takes_it(tp2, tmp_path):
    batch = pad_rows(make_rows(8))

    def loss():
        model, config = one_layer(), {"train_micro_batch_size_per_gpu": 8}
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        with at_any_width():
            engine, *_ = hf_autotp.initialize(model=model, optimizer=optimizer, config=config, autotp_size=2, **FP8)
        return engine(**batch).loss.item()

    expected = emulating(one_layer())(**batch).loss.item()
    assert tp2.run(loss) == pytest.approx([expected] * 2, rel=1e-5)
    assert expected != pytest.approx(one_layer()(**batch).loss.item(), rel=1e-4)


def test_a_narrow_model_is_left_as_it_is_with_a_warning(tp2, tmp_path):
    case = replace(JOB, engine=FP8)
    assert "autotp_fp8 changes nothing" in tp2.run(warnings_of, train, case, tmp_path, 2)[0]
    assert_same_run(tp2.run(train, case, tmp_path / "ranks", 2), train(case, tmp_path / "one"), case.model())


def test_one_ranks_old_gpu_is_refused_on_all(tp2, tmp_path):
    def script():
        with (
            patch.object(low_precision, "lacks_fp8", return_value=torch.distributed.get_rank() == 1),
            patch.object(torch.cuda, "get_device_name", return_value="NVIDIA A100"),
        ):
            make_trainer(replace(JOB, engine=FP8), tmp_path, 2)

    assert_refused(tp2, "NVIDIA A100). Leave autotp_fp8 out", script)


@pytest.mark.parametrize(("capability", "lacks"), [((8, 0), True), ((8, 6), True), ((8, 9), False), ((9, 0), False)])
def test_the_gpus_that_lack_it(capability, lacks):
    with patch.object(torch.cuda, "get_device_capability", return_value=capability):
        assert hardware.lacks_fp8(torch.device("cuda")) == lacks


@pytest.mark.parametrize(("value", "message"), [(True, "Set autotp_size too"), ("false", "Give True or False")])
def test_a_setting_that_would_be_misread_is_refused(value, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        hf_autotp.TrainingArguments(tmp_path, autotp_fp8=value)


def train_long_rows_in_fp8(case, folder, tp):
    with as_long_rows(8):
        return train_in_fp8(case, folder, tp)


@needs_fp8_on_cpu
def test_long_rows_in_pieces_are_rounded_alike(tp2, tmp_path):
    runs = tp2.run(train_long_rows_in_fp8, replace(JOB, engine=CHECKPOINTED), tmp_path / "ranks", 2)
    assert_same_run(runs, train(replace(JOB, model=lambda: emulating(one_layer())), tmp_path / "one"), one_layer())
