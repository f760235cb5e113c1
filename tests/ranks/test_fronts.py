"""One table of cases through both fronts: the Trainer and the hand-written loop each equal one process."""

from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import transformers
from cases import (
    Case,
    Stream,
    assert_equals_one_process,
    lora_model,
    make_model,
    make_rows,
    make_trainer,
    pad_rows,
    zero,
    zero3,
)
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from loops import Loop, assert_equals_plain_loop, start, train_on

ROWS = partial(make_rows, 19, lengths=(11, 3, 9, 2))  # two full steps and a short one


class Script(NamedTuple):
    model: object = make_model
    data: object = ROWS
    collate: object = pad_rows
    engine: dict = zero(1)


def with_shift_labels(rows):
    """Keeps other targets than `labels` has, so that counting those would show."""
    batch = pad_rows(rows)
    shifted = torch.nn.functional.pad(batch["input_ids"][:, 1:], (0, 1))
    return {**batch, "shift_labels": shifted.masked_fill(shifted < 30, -100)}


class OwnModel(transformers.LlamaForCausalLM):
    """Its name does not tell transformers which loss it has."""


def own_model():
    torch.manual_seed(0)
    return OwnModel(make_model().config)


def by_class():
    return [{**row, "labels": index % 3} for index, row in enumerate(ROWS())]


SCRIPTS = {
    "GPT-2": Script(partial(make_model, "gpt2")),
    "shift_labels": Script(collate=with_shift_labels, engine=zero(2)),
    "a model's subclass": Script(own_model),
    "a decoder that does not shift its labels": Script(partial(make_model, "bart", "CausalLM")),
    "an encoder-decoder": Script(partial(make_model, "t5")),
    "a masked language model": Script(partial(make_model, "bert", "MaskedLM")),
    "a classifier": Script(partial(make_model, kind="SequenceClassification", num_labels=3), by_class),
    "LoRA under ZeRO-3": Script(lora_model, engine=zero3()),
    "a stream": Script(data=lambda: Stream(ROWS())),
    "a replica with no rows in the last step": Script(data=partial(make_rows, 9), engine=zero(2)),
}


def through_trainer(ranks, script, folder):
    arguments = {"max_steps": 3} if isinstance(script.data(), Stream) else {}
    case = Case(
        script.model, script.data, arguments, script.engine, 2, options=lambda _: {"data_collator": script.collate}
    )
    assert_equals_one_process(ranks, case, folder)


def through_loop(ranks, script, folder):
    assert_equals_plain_loop(ranks, Loop(script.model, script.data, script.engine, collate=script.collate), folder)


@pytest.mark.parametrize("front", [through_trainer, through_loop])
@pytest.mark.parametrize("name", SCRIPTS)
def test_each_front_equals_one_process(tp2xdp2, name, front, tmp_path):
    front(tp2xdp2, SCRIPTS[name], tmp_path)


def reductions_in_a_step(folder, engine):
    """Counts them under the Trainer and in the loop, for a step of two micro-batches a replica."""
    rows = partial(make_rows, 8)
    with patch.object(DeepSpeedZeroOptimizer, "average_tensor", autospec=True) as by_trainer:
        make_trainer(Case(data=rows, engine=engine, micro_batch=2), folder, 2).train()
    loop, _, loader, _ = start(Loop(make_model, rows, engine), 2)
    with patch.object(DeepSpeedZeroOptimizer, "average_tensor", autospec=True) as by_loop:
        for batch in loader:
            train_on(batch, loop, [])
    return by_trainer.call_count, by_loop.call_count


@pytest.mark.parametrize(("overlap", "reductions"), [(False, 1), (True, 2)])
def test_zero_2_on_two_replicas_reduces_once_a_step_unless_told_to_overlap(tp2xdp2, overlap, reductions, tmp_path):
    counts = tp2xdp2.run(reductions_in_a_step, tmp_path, zero(2, overlap_comm=overlap))
    assert counts == [(reductions, reductions)] * 4
