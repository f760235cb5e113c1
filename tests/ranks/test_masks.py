"""A forward pass asks the device nothing about rows that the host knows to be plain, and treats all others as ever."""

from functools import partial

import pytest
from cases import Case, assert_equals_one_process, make_rows, make_trainer, pad_rows
from operations import Calls
from transformers import masking_utils


def readings_in_forward(folder, lengths, has_mask):
    """Counts the reads of a tensor's truth value, which on a GPU waits for all kernels before it."""
    trainer = make_trainer(Case(data=partial(make_rows, lengths=lengths), micro_batch=8), folder, 2)
    batch, before = next(iter(trainer.get_train_dataloader())), masking_utils.find_packed_sequence_indices
    with Calls() as calls:
        trainer.model(batch["input_ids"], attention_mask=batch["attention_mask"] if has_mask else None, use_cache=False)
    assert masking_utils.find_packed_sequence_indices is before
    return calls.counts["__bool__"]


@pytest.mark.parametrize("has_mask", [False, True])
def test_plain_rows_need_no_wait(tp2, has_mask, tmp_path):
    assert tp2.run(readings_in_forward, tmp_path, (11,), has_mask) == [0, 0]


def test_padded_rows_are_left_to_transformers(tp2, tmp_path):
    assert min(tp2.run(readings_in_forward, tmp_path, (11, 7), True)) > 0


def test_a_mask_that_is_changed_after_loading_takes_effect(tp2, tmp_path):
    def trainer(library):
        class Masking(library.Trainer):
            def compute_loss(self, model, inputs, *args, **kwargs):
                inputs["attention_mask"][:, 3] = 0
                return super().compute_loss(model, inputs, *args, **kwargs)

        return Masking

    assert_equals_one_process(tp2, Case(trainer=trainer, micro_batch=4), tmp_path)


def restart_positions(rows, has_mask):
    batch = pad_rows(rows)
    mask = batch["attention_mask"] if has_mask else batch.pop("attention_mask")
    return {**batch, "position_ids": (mask.cumsum(1) - 1) % 6}


@pytest.mark.parametrize("has_mask", [False, True])
def test_positions_that_restart_mean_packed_rows_only_without_a_mask(tp2, has_mask, tmp_path):
    options = {"data_collator": partial(restart_positions, has_mask=has_mask)}
    assert_equals_one_process(tp2, Case(options=lambda model: options, micro_batch=4), tmp_path)
