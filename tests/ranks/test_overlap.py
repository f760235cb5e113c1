"""Whole runs in which the collectives are hidden as in a large model, and come late."""

import gc
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, wraps
from unittest.mock import patch

import peft
import pytest
import torch
from cases import (
    Case,
    assert_same_run,
    lora_model,
    make_model,
    make_rows,
    make_trainer,
    pad_rows,
    rank,
    train,
    with_lora,
    zero,
    zero3,
)
from operations import Recorder
from overlapping import LINKS, late_collectives, overlapping
from releases import enable_checkpointing
from scripts import ADAMW

from hf_autotp.parallel.matmul import backlog
from hf_autotp.parallel.matmul.ends import Row

# No TP size divides these lengths, and no number of pieces a rank's share of them.
ROWS = partial(make_rows, 16, (23, 37, 29))
QWEN = Case(partial(make_model, "qwen2"), ROWS, micro_batch=2)
LORA = replace(QWEN, model=partial(lora_model, "qwen2"))


def train_overlapped(case, folder, tp, link="slow link"):
    with overlapping(link), late_collectives():
        return train(case, folder, tp)


def assert_equals_one_process(ranks, case, folder, link="slow link"):
    runs = ranks.run(train_overlapped, case, folder / "ranks", ranks.tp, link)
    assert_same_run(runs, train(case, folder / "one"), case.model())


def checkpointed(case, reentrant):
    settings = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    return replace(case, engine=settings)


def partly_frozen():
    model = make_model("qwen2")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.endswith(("0.self_attn.k_proj.weight", "1.mlp.down_proj.weight")))
    return model


CASES = {
    "plain": QWEN,
    "AdamW": replace(QWEN, arguments=ADAMW),
    "uneven shards": replace(QWEN, model=partial(make_model, "smol")),
    "ZeRO-2 during backward": replace(QWEN, engine=zero(2, overlap_comm=True)),
    "ZeRO-2 once a step": replace(QWEN, engine=zero(2)),
    "ZeRO-3": replace(QWEN, engine=zero3()),
    "checkpointing": checkpointed(QWEN, reentrant=False),
    "reentrant checkpointing": checkpointed(QWEN, reentrant=True),
    "partly frozen": replace(QWEN, model=partly_frozen),
    "LoRA": LORA,
    "LoRA with checkpointing": checkpointed(LORA, reentrant=False),
    "LoRA on some layers": replace(QWEN, model=partial(lora_model, target_modules=["q_proj", "v_proj", "up_proj"])),
    "LoRA with two scales": replace(QWEN, model=partial(lora_model, rank_pattern={"k_proj": 5, "down_proj": 2})),
    "norms after the blocks": replace(QWEN, model=partial(make_model, "gemma3")),
    "no gate, and biases": replace(QWEN, model=partial(make_model, "gpt_neox")),
    "a mixer": replace(QWEN, model=partial(make_model, "qwen3.5")),
    "experts": replace(QWEN, model=partial(make_model, "deepseek_v3")),
}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.covering
def test_an_overlapped_run_equals_one_process(ranks, name, link, tmp_path):
    assert_equals_one_process(ranks, CASES[name], tmp_path, link)


def with_setup(case, set_up):
    def trainer(library):
        class SetUp(library.Trainer):
            def train(self):
                set_up(self.model)
                return super().train()

        return SetUp

    return replace(case, trainer=trainer)


@pytest.mark.parametrize("case", [QWEN, LORA], ids=["full", "LoRA"])
def test_hooks_that_one_rank_alone_has_leave_the_ranks_in_step(tp2, case, tmp_path):
    def log(model):
        if rank() == 0:
            for name, module in model.named_modules():
                if name.endswith(("0.self_attn.o_proj", "1.mlp.up_proj", "1.self_attn.q_proj.lora_A.default")):
                    module.register_forward_hook(lambda module, args, output: None)
            for name, weight in model.named_parameters():
                if "0.mlp.gate_proj" in name and weight.requires_grad:
                    weight.register_hook(lambda gradient: None)

    assert_equals_one_process(tp2, with_setup(case, log), tmp_path)


def test_a_gradient_hook_from_a_steps_second_micro_batch_gets_the_full_gradient(tp2, tmp_path):
    def script():
        trainer, shapes = make_trainer(replace(QWEN, arguments={"max_steps": 1}), tmp_path, 2), []
        weight, calls = trainer.model.model.layers[0].mlp.up_proj.weight, iter(range(4))

        def hook_late(model, args):
            if next(calls) == 1:
                weight.register_hook(lambda gradient: shapes.append(tuple(gradient.shape)))

        trainer.model.register_forward_pre_hook(hook_late)
        with overlapping():
            trainer.train()
        return shapes

    assert tp2.run(script) == 2 * [3 * [tuple(QWEN.model().model.layers[0].mlp.up_proj.weight.shape)]]


def test_a_backward_pass_inside_another_leaves_the_weights_gradients_alone(tp2, tmp_path):
    def trainer(library):
        class Inspecting(library.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                embedded = self.model.get_input_embeddings()(inputs["input_ids"])
                saliency = self.model.model(inputs_embeds=embedded).last_hidden_state.sum()

                def inspect(gradient):
                    torch.autograd.grad(saliency, embedded)

                loss = super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
                loss.register_hook(inspect)
                return loss

        return Inspecting

    assert_equals_one_process(tp2, replace(QWEN, trainer=trainer, micro_batch=8), tmp_path)


def schedule(folder):
    """Returns for each collective that backward waits for the weights whose gradients are computed meanwhile."""
    trainer, events = make_trainer(replace(QWEN, arguments={"max_steps": 1}, micro_batch=8), folder, 2), []
    names = {weight: name.split(".")[-2] for name, weight in trainer.model.named_parameters()}

    def work(self, starts_gather=False):
        events.append([])
        original_work(self, starts_gather)
        events[-1] = " ".join(events[-1])

    def accumulate(weights, factors):
        if events and isinstance(events[-1], list):
            events[-1] += [names[weight].removesuffix("_proj") for weight in weights]
        original_accumulate(weights, factors)

    original_work, original_accumulate = backlog.Backlog.work, backlog.accumulate
    with ExitStack() as stack:
        stack.enter_context(overlapping())
        stack.enter_context(patch.object(backlog.Backlog, "work", work))
        stack.enter_context(patch.object(backlog, "accumulate", accumulate))
        trainer.train()
    return events


def test_the_weights_gradients_are_computed_beside_the_collectives(tp2, tmp_path):
    last_layer, first_layer = ["", "down", "", "gate"], ["up", "o q k v", "down", "gate"]
    assert tp2.run(schedule, tmp_path) == 2 * [last_layer + first_layer]


def exchanges_of_a_layer(folder, model, tp=2):
    """Returns how many collectives one more layer adds to a forward and a backward pass."""

    def count(layers):
        trainer = make_trainer(Case(partial(model, layers)), folder, tp)
        with Recorder() as recorder:
            trainer.compute_loss(trainer.model.train(), pad_rows(make_rows(8, (40,)))).backward()
        return recorder.collectives

    return count(3) - count(2)


def full_model(layers, **changes):
    return make_model("mistral", num_hidden_layers=layers, num_key_value_heads=4, **changes)


def adapted_model(layers, **settings):
    return with_lora(full_model(layers), **settings)


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_adapters_add_one_collective_to_each_of_a_frozen_layers_eight(tp2, dropout, tmp_path):
    counts = tp2.run(exchanges_of_a_layer, tmp_path, partial(adapted_model, lora_dropout=dropout))
    assert counts == 2 * [{"allgather": 8, "reduce_scatter": 8}]


def test_short_rows_keep_their_gathered_inputs_and_equal_one_process(tp2xdp2, tmp_path):
    wide = Case(partial(make_model, "qwen2", intermediate_size=200), micro_batch=2)

    def script():
        with patch("hf_autotp.parallel.matmul.pieces.KEPT_FROM", 0):
            counts = [
                exchanges_of_a_layer(tmp_path, partial(full_model, intermediate_size=size)) for size in (2000, 50)
            ]
            return counts, train(wide, tmp_path / "ranks", 2)

    counts, runs = zip(*tp2xdp2.run(script), strict=True)
    assert [each["allgather"] for each in counts[0]] == [4, 6]
    assert_same_run(runs, train(wide, tmp_path / "one"), wide.model())


def test_long_collectives_go_in_pieces(tp4, tmp_path):
    def script():
        with overlapping():
            return exchanges_of_a_layer(tmp_path, full_model, 4)

    for counts in tp4.run(script):
        assert counts["allgather"] > 6
        assert counts["reduce_scatter"] > 4


class Bent(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).tanh()


def with_bent_adapter():
    model = lora_model("qwen2")
    model.get_submodule("base_model.model.model.layers.0.mlp.up_proj.lora_A.default").__class__ = Bent
    return model


def test_an_adapter_with_a_layer_of_the_scripts_own_class_is_called(tp2, tmp_path):
    assert_equals_one_process(tp2, replace(QWEN, model=with_bent_adapter), tmp_path)


def test_a_patch_of_pefts_forward_stays_in_force(tp2, tmp_path):
    def script(folder, tp=None):
        original = peft.tuners.lora.Linear.forward
        doubled = wraps(original)(lambda *args, **kwargs: 2 * original(*args, **kwargs))
        with patch.object(peft.tuners.lora.Linear, "forward", doubled):
            return train(LORA, folder, tp)

    assert_same_run(tp2.run(script, tmp_path / "ranks", 2), script(tmp_path / "one"), LORA.model())


def test_a_norms_output_that_a_hook_changes_in_place_is_not_made_again(tp2, tmp_path):
    def clip(model):
        def hook(module, args, output):
            output.data.clamp_(-0.5, 0.5)

        for layer in model.model.layers:
            layer.input_layernorm.register_forward_hook(hook)

    assert_equals_one_process(tp2, with_setup(QWEN, clip), tmp_path)


@pytest.mark.parametrize("case", [QWEN, LORA], ids=["full", "LoRA"])
def test_a_replayed_layer_is_freed_without_the_garbage_collector(tp2, case, tmp_path):
    def script():
        trainer = make_trainer(case, tmp_path, 2)
        enable_checkpointing(trainer.model)
        gc.collect()
        gc.disable()
        try:
            trainer.compute_loss(trainer.model.train(), pad_rows(make_rows(4))).backward()
            return sum(type(each) is Row for each in gc.get_objects())
        finally:
            gc.enable()

    assert tp2.run(script) == [0, 0]
