"""Saves in the background from CUDA, through pinned buffers, beside NCCL."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import deepspeed
import pytest
import torch
from background_saves import assert_saves_as_in_the_foreground, assert_whole, in_mode, slowly
from cases import OFFLOAD_OPTIMIZER, lora_model, make_trainer, on, rank, train, zero, zero3
from gpus import needs_gpu
from interrupted import DROPPING_JOB, assert_identical, changed, partly_frozen, resume
from overlapping import DELAY

from hf_autotp.checkpoint.snapshot import Snapshot

pytestmark = needs_gpu

JOB = changed(replace(DROPPING_JOB, micro_batch=4), bf16=True, optim="adamw_torch_fused")
VARIANTS = {
    "plain": JOB,
    "optimizer offload": replace(JOB, model=partly_frozen, engine=zero(2, **OFFLOAD_OPTIMIZER)),
    "zero3": replace(JOB, engine=zero3()),
    "lora": replace(JOB, model=partial(lora_model, "smol")),
}


def train_with_late_copies(job, folder, tp):
    """A buffer that is written before its copy has ended then holds something else."""
    put = Snapshot.put

    def late(snapshot, path, offset, values):
        torch.cuda._sleep(DELAY)
        put(snapshot, path, offset, values)
        assert snapshot._chunks[0].is_pinned()

    with patch.object(Snapshot, "put", late), patch.object(deepspeed.zero.Init, "param_id", 0):
        return train(job, folder, tp)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_files_are_those_of_a_save_in_the_foreground(two_by_two, variant, tmp_path):
    assert_saves_as_in_the_foreground(two_by_two, VARIANTS[variant], tmp_path, train_with_late_copies)


def test_a_write_that_starts_at_once_resumes_exactly(two_by_two, tmp_path):
    unbroken = two_by_two.run(train_with_late_copies, in_mode(JOB), tmp_path / "first", 2)[0]
    resumed = two_by_two.run(resume, in_mode(JOB), tmp_path / "second", 2, tmp_path / "first/checkpoint-2")[0]
    assert_identical(resumed, unbroken)


def test_an_error_on_one_rank_completes_the_save_while_the_others_wait_in_nccl(two_by_two, tmp_path):
    def script():
        trainer = make_trainer(in_mode(JOB), tmp_path, 2)
        layer = trainer.model.model.layers[1]
        trainer.add_callback(on("on_step_begin", lambda: layer.register_forward_pre_hook(fail_on_rank_1), 2))
        if rank() != 1:
            trainer.train()
        with pytest.raises(ZeroDivisionError):
            slowly(trainer.train)
        raise SystemExit("after the save")

    def fail_on_rank_1(*arguments):
        if rank() == 1:
            raise ZeroDivisionError

    with pytest.raises(AssertionError, match="after the save"):  # which ends the other ranks, as a launcher would
        two_by_two.run(script)
    assert_whole(tmp_path / "checkpoint-2")
