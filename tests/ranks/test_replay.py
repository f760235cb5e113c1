"""Checkpointed layers that keep attention's output, or keep their activations on the host."""

import copy
import gc
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
from cases import Case, assert_equals_one_process, lora_model, make_model, train, zero3
from interrupted import assert_identical
from long_rows import CHECKPOINTED, KEPT, OFFLOADED
from loops import Loop, start
from operations import Recorder
from releases import enable_checkpointing
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import hf_autotp
from hf_autotp._upstream import CHECKPOINTING
from hf_autotp.errors import RefusalError

SETTINGS = {"offloaded": OFFLOADED, "kept": KEPT, "both": OFFLOADED | KEPT}
JOBS = {"full": Case(), "LoRA": Case(lora_model), "ZeRO-3": Case(engine=zero3())}


@pytest.mark.parametrize("layout", ["tp2", "tp2xdp2", "dp2"])
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.covering
def test_it_equals_one_process(layouts, layout, settings, job, tmp_path):
    case = replace(JOBS[job], engine=JOBS[job].engine | SETTINGS[settings], micro_batch=2)
    assert_equals_one_process(layouts[layout], case, tmp_path)


def test_dropout_is_drawn_as_under_plain_checkpointing(tp2, tmp_path):
    case = Case(partial(lora_model, lora_dropout=0.3), engine=CHECKPOINTED, micro_batch=4)
    plain = tp2.run(train, case, tmp_path / "plain", 2)[0]
    assert_identical(tp2.run(train, replace(case, engine=SETTINGS["both"]), tmp_path / "ours", 2)[0], plain)


IDS = torch.arange(48).view(2, 24)


def _one_pass(settings, model=None):
    """Returns how often attention ran, and how many of the layers' inputs stayed on the device."""
    engine, *_ = start(Loop(lambda: model or make_model("qwen2", num_hidden_layers=3)), 2, **settings)
    model, inputs = engine.module, []
    getattr(model, f"{CHECKPOINTING}_disable")()  # as TRL does while it generates
    enable_checkpointing(model, {"use_reentrant": False})

    def note(layer, args, output):
        inputs.append(weakref.ref(output.untyped_storage()))

    handles = [layer.register_forward_hook(note) for layer in model.model.layers[:-1]]
    with Recorder() as recorder:
        loss = model(input_ids=IDS, labels=IDS).loss
        gc.collect()
        held = sum(each() is not None for each in inputs)
        loss.backward(retain_graph=True)
        loss.backward()
    for handle in handles:
        handle.remove()
    return recorder.operations["_scaled_dot_product_flash_attention_for_cpu"], held


@pytest.mark.parametrize(("settings", "expected"), [({}, (9, 2)), (KEPT, (3, 2)), (OFFLOADED, (9, 0))], ids=str)
def test_attention_runs_once_and_inputs_leave_the_device(tp2, settings, expected):
    assert tp2.run(_one_pass, settings) == [expected] * 2


def _with_and_then_without():
    model = make_model("qwen2", num_hidden_layers=3)
    first = _one_pass(SETTINGS["both"], model)
    copy.deepcopy(model.model.layers[0]._gradient_checkpointing_func)
    return first, _one_pass({}, model)


def test_a_later_engine_has_its_own_settings(tp2):
    assert tp2.run(_with_and_then_without) == [((3, 0), (9, 2))] * 2


def without_checkpointing():
    model = make_model()
    model.supports_gradient_checkpointing = False
    return model


REENTRANT = {**CHECKPOINTED, "activation_checkpointing_kwargs": {"use_reentrant": True}}


def _keeping_attention():
    return create_selective_checkpoint_contexts([torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default])


SELECTIVE = {
    **CHECKPOINTED,
    "activation_checkpointing_kwargs": {"use_reentrant": False, "context_fn": _keeping_attention},
}


def test_offload_works_with_selective_checkpointing(tp2, tmp_path):
    assert_equals_one_process(tp2, Case(engine=OFFLOADED | SELECTIVE, micro_batch=4), tmp_path)


REFUSED = {
    'autotp_keep_attention needs attn_implementation="sdpa"': Case(
        partial(make_model, attn_implementation="eager"), engine=KEPT
    ),
    "autotp_keep_attention does not work with use_reentrant=True": Case(engine=KEPT | REENTRANT),
    "autotp_keep_attention does not work with selective checkpointing": Case(engine=KEPT | SELECTIVE),
    "autotp_offload_activations needs activation checkpointing": Case(without_checkpointing, engine=OFFLOADED),
}


def _refused(message, folder):
    with pytest.raises(RefusalError, match=message):
        train(REFUSED[message], folder, 2)


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_work_is_refused(tp2, message, tmp_path):
    tp2.run(_refused, message, tmp_path)


@pytest.mark.parametrize("name", [*OFFLOADED, *KEPT])
def test_it_needs_the_engine(name, tmp_path):
    with pytest.raises(RefusalError, match=f"{name} needs the engine"):
        hf_autotp.TrainingArguments(str(tmp_path), **{name: True})
