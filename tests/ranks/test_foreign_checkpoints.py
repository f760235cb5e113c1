"""Checkpoints that were copied, shared, crafted, or written by a run with other settings."""

import os
import shutil
import time
from argparse import Namespace
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import lora_model, make_model, make_trainer, on, train, with_lora, zero3
from commands import export
from interrupted import EVALUATES, JOB, assert_identical, changed, checkpoints, resume
from loops import Loop, start, train_on
from processes import TIME_LIMIT, Ranks
from safetensors.torch import load_file
from scripts import assert_refused, warnings_of

from hf_autotp.checkpoint.manifest import read_manifest
from hf_autotp.durable import FileRecord


@pytest.fixture(scope="module")
def finished(layouts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, layouts["tp2"].run(train, JOB, folder, 2)[0]


def test_a_checkpoint_is_what_its_manifest_lists(tp2, finished, tmp_path):
    folder, unbroken = finished
    tp2.run(train, replace(JOB, engine=zero3()), tmp_path / "zero3", 2)
    for source in (folder / "checkpoint-4", tmp_path / "zero3/checkpoint-2", folder / "checkpoint-2"):
        shutil.copytree(source, tmp_path / "mixed", dirs_exist_ok=True)
    (tmp_path / "mixed/adapter_config.json").write_text("{}")

    resumed = tp2.run(resume, JOB, tmp_path / "resumed", 2, tmp_path / "mixed")[0]
    assert resumed.first_step == 2
    assert_identical(resumed, unbroken)
    export(tmp_path / "mixed", tmp_path / "exported", "--dtype", "float32")
    torch.testing.assert_close(
        *(load_file(each / "model.safetensors") for each in (tmp_path / "exported", folder / "checkpoint-2"))
    )
    assert not (tmp_path / "exported/adapter_config.json").exists()


def test_a_second_job_in_one_folder_is_refused_until_the_first_is_killed(tp2, tmp_path):
    def pause():
        (tmp_path / "paused").touch()
        time.sleep(TIME_LIMIT)

    first_job, out = changed(JOB, lambda: [on("on_step_end", pause, 3)], dataloader_num_workers=1), tmp_path / "out"
    with Ranks(1) as first, ThreadPoolExecutor() as pool:
        running = pool.submit(first.outcomes, train, first_job, out, 1)
        while not ((tmp_path / "paused").exists() or running.done()):
            time.sleep(0.1)
        try:
            assert_refused(tp2, "another job is saving into it", train, JOB, out, 2)
        finally:
            first.kill()
    assert tp2.run(resume, JOB, out, 2)[0].first_step == 2


def test_a_job_without_a_lock_shows_by_its_checkpoint(layouts, finished, tmp_path):
    copy = partial(shutil.copytree, finished[0] / "checkpoint-4", tmp_path / "checkpoint-4")
    job = changed(JOB, lambda: [on("on_step_end", copy, 3)])
    assert_refused(layouts["alone"], "another job has saved checkpoint-4", train, job, tmp_path, 1)
    assert read_manifest(tmp_path / "checkpoint-4").layout.tp_size == 2


def test_a_resume_makes_up_the_rotation_that_a_failed_evaluation_prevented(tp2, tmp_path):
    def fail():
        raise SystemExit

    job = changed(JOB, **EVALUATES, save_total_limit=1)
    tp2.errors(train, changed(job, lambda: [on("on_prediction_step", fail, 4)]), tmp_path, 2)
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-4"]

    def script():
        found = []
        resume(changed(job, lambda: [on("on_step_end", lambda: found.append(checkpoints(tmp_path)), 5)]), tmp_path, 2)
        return found

    assert tp2.run(script)[0] == [["checkpoint-4"]]


def rewritten(checkpoint, copy, change):
    """A copy in which `change` has edited files, with a manifest that fits them."""
    shutil.copytree(checkpoint, copy)
    manifest = read_manifest(copy)
    manifest.files |= {name: FileRecord.of(copy / name) for name in change(copy)}
    manifest.write(copy)
    return copy


@pytest.mark.parametrize("name", ["a/../../../secret.txt", "absolute"])
def test_a_manifest_that_names_a_file_outside_is_refused(finished, name, tmp_path):
    (secret := tmp_path / "in/secret.txt").parent.mkdir()
    secret.write_text("mine")

    def change(copy):
        (copy / "a").mkdir()
        return [str(secret) if name == "absolute" else name]

    copy = rewritten(finished[0] / "checkpoint-2", tmp_path / "in/run/checkpoint-2", change)
    assert "is outside its folder" in " ".join(export(copy, tmp_path / "out/model", code=1).split())
    assert not (tmp_path / "out").exists()


def test_an_index_that_names_a_file_outside_is_refused(tmp_path):
    make_model().save_pretrained(tmp_path / "model", max_shard_size="20KB")
    index = tmp_path / "model/model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"../model/model-'))
    assert "is outside its folder" in " ".join(export(tmp_path / "model", tmp_path / "out", code=1).split())


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_shard_that_would_run_code_is_refused(tp2, finished, tmp_path):
    def change(copy):
        name = "global_step2/mp_rank_00_model_states.pt"
        torch.save(torch.load(copy / name, weights_only=False) | {"extra": MakesAFolder(tmp_path / "ran")}, copy / name)
        return [name]

    copy = rewritten(finished[0] / "checkpoint-2", tmp_path / "checkpoint-2", change)
    assert_refused(tp2, "posix.mkdir", resume, JOB, tmp_path / "out", 2, copy)
    assert "posix.mkdir" in export(copy, tmp_path / "exported", "--dtype", "float32", code=1)
    assert not (tmp_path / "ran").exists()


@dataclass
class Best:
    loss: float


def test_a_loops_client_state_opens_with_the_usual_kinds_of_data(tp2, tmp_path):
    state = {
        "args": Namespace(data=Path("rows.jsonl"), steps=range(3)),
        "losses": defaultdict(list, train=[np.float32(0.5)]),
        "recent": deque([1, 2], 5),
        "seen": {b"a", 1j},
        "best": Best(0.25),
        "arrays": (np.ones(1), torch.ones(1, dtype=torch.bfloat16), torch.float16),
    }

    def script():
        engine, _, loader, _ = start(Loop(), 2)
        for batch in loader:
            train_on(batch, engine, [])
        engine.save_checkpoint(tmp_path, client_state=state)
        return engine.load_checkpoint(tmp_path)[1]

    assert tp2.run(script) == [state] * 2


LORA_JOB = replace(JOB, model=partial(lora_model, "smol"))
CHANGES = {
    "seed was 42, and is 7": (JOB, changed(JOB, seed=7)),
    "learning rate was 0.01, and is 0.02": (JOB, changed(JOB, learning_rate=0.02)),
    "num_key_value_heads was 3, and is 6": (
        JOB,
        replace(JOB, model=partial(make_model, "smol", num_attention_heads=18, num_key_value_heads=6, head_dim=2)),
    ),
    "lora_alpha was 8, and is 32": (LORA_JOB, replace(JOB, model=partial(lora_model, "smol", lora_alpha=32))),
    "adapter's base in torch.float32 was": (
        LORA_JOB,
        replace(JOB, model=lambda: with_lora(make_model("smol", seed=1))),
    ),
}


@pytest.mark.parametrize("job", [JOB, LORA_JOB], ids=["full", "LoRA"])
def test_a_resume_with_other_settings_is_warned_of_with_both_values(tp2, dp2, job, tmp_path):
    def said(job, tp):
        trainer = make_trainer(changed(job, save_strategy="no"), tmp_path / "resumed", tp)
        return warnings_of(trainer.train, tmp_path / "checkpoint-6")

    tp2.run(train, job, tmp_path, 2)
    assert "differs" not in dp2.run(said, replace(job, engine=zero3()), 1)[0]
    for text, (before, after) in CHANGES.items():
        if before is job:
            assert text in tp2.run(said, after, 2)[0]
