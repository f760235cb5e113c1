"""Whatever goes wrong during or after a save, a resumed run ends with the weights of an unbroken one."""

import json
import os
import re
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
from cases import make_trainer, on, rank, train
from interrupted import (
    DROPPING_JOB,
    EVALUATES,
    assert_identical,
    changed,
    checkpoints,
    overwrite,
    resume,
    truncate,
)
from processes import Raised, Ranks

JOB = changed(DROPPING_JOB, **EVALUATES)
KEEPS_ONE = changed(JOB, save_total_limit=1)
SHARD = "global_step4/zero_pp_rank_0_mp_rank_01_optim_states.pt"


@pytest.fixture(scope="module")
def unbroken(layouts, tmp_path_factory):
    return layouts["tp2"].run(train, JOB, tmp_path_factory.mktemp("unbroken"), 2)[0]


@pytest.fixture
def four_steps(unbroken, tmp_path):
    for name in ("checkpoint-2", "checkpoint-4"):
        shutil.copytree(unbroken.folder.with_name(name), tmp_path / name)
    return tmp_path


def kill_before(operation, victim):
    """From now on, SIGKILL `victim` as this rank is about to do a file operation that matches."""

    targets = [victim]

    def watch(event, arguments):
        is_file_operation = event.startswith(("open", "os.r"))
        if targets and is_file_operation and re.search(operation, " ".join([event, *map(str, arguments[:2])])):
            os.kill(targets.pop(), signal.SIGKILL)

    sys.addaudithook(watch)


def crash(case, folder, step, watcher, operation, victim, **options):
    def callbacks():
        return [on("on_step_end", lambda: rank() == watcher and kill_before(operation, processes[victim]), step)]

    with Ranks(2) as doomed:
        processes = doomed.run(os.getpid)
        outcomes = doomed.outcomes(lambda: make_trainer(changed(case, callbacks), folder, 2).train(**options))
    assert outcomes[victim].message == "the process ended"
    assert all(isinstance(outcome, Raised) for outcome in outcomes)


# The rank at work, its next file operation, and the newest checkpoint after rank 0 or rank 1 is killed there.
STAGES = {
    "writing the weights": (0, r"^open \S+model.safetensors r\+?b?", 2, 2),
    "writing rank 0's shard": (0, r"^open \S+optim_states.pt w", 2, 2),
    "writing rank 1's shard": (1, r"^open \S+optim_states.pt w", 2, 2),
    "syncing": (1, r"^open \S+optim_states.pt None", 2, 2),
    "writing the manifest": (0, r"^open \S+manifest.json w", 2, 2),
    "naming the checkpoint": (0, r"^os.rename \S+/checkpoint-4 \S+/checkpoint-4$", 2, 4),
    "drafting the evaluation": (0, r"^open \S+_amendment/manifest.json w", 4, 4),
    "adding the evaluation": (0, r"^os.rename \S+_amendment/trainer_state.json", 4, 4),
    "rotating": (0, r"^os.rename \S+/checkpoint-2 ", 4, 4),
    "deleting the old one": (0, r"^os.remove \S*optim_states.pt", 4, 4),
}


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.covering("writing rank 0's shard-1", "naming the checkpoint-1", "adding the evaluation-0", "rotating-0")
def test_a_rank_killed_at_each_stage_of_a_save(tp2, unbroken, stage, victim, tmp_path):
    watcher, operation, *newest = STAGES[stage]
    crash(KEEPS_ONE, tmp_path, 4, watcher, operation, victim)
    run = tp2.run(resume, KEEPS_ONE, tmp_path, 2)[0]

    assert (run.first_step, run.skipped) == (newest[victim], [])
    assert_identical(run, unbroken)
    assert checkpoints(tmp_path) == ["checkpoint-6"]


def test_a_kill_while_a_checkpoint_is_replaced_keeps_the_old_one(tp2, unbroken, four_steps):
    naming = STAGES["naming the checkpoint"][1].replace(r"\S+/checkpoint-4 ", r"\S+_staging/checkpoint-4 ")
    crash(JOB, four_steps, 4, 0, naming, 0, resume_from_checkpoint=four_steps / "checkpoint-2")
    assert not (four_steps / "checkpoint-4").exists()

    run = tp2.run(resume, JOB, four_steps, 2)[0]
    assert run.first_step == 4
    assert_identical(run, unbroken)


@pytest.mark.parametrize("damage", [truncate, overwrite, Path.unlink])
@pytest.mark.parametrize("file", [SHARD, "model.safetensors", "manifest.json"])
@pytest.mark.covering
def test_a_damaged_checkpoint_is_skipped_with_the_reason(tp2, unbroken, four_steps, file, damage):
    damage(four_steps / "checkpoint-4" / file)
    run = tp2.run(resume, KEEPS_ONE, four_steps, 2)[0]

    (warning,) = run.skipped
    assert f"checkpoint-4, which is damaged: {file}" in warning
    assert run.first_step == 2
    assert_identical(run, unbroken)


def test_damage_to_any_file_of_a_named_checkpoint_is_refused_with_the_files_name(tp2, four_steps):
    checkpoint = four_steps / "checkpoint-4"

    def refusal():
        with pytest.raises(ValueError, match="resume_from_checkpoint=True") as caught:
            resume(JOB, four_steps, 2, checkpoint)
        return str(caught.value)

    for file in [path for path in checkpoint.rglob("*") if path.is_file()]:
        content = file.read_bytes()
        overwrite(file)
        for message in tp2.run(refusal):
            assert f"is damaged: {file.relative_to(checkpoint)}" in message
        file.write_bytes(content)


def test_with_no_whole_checkpoint_each_is_named(tp2, four_steps):
    truncate(four_steps / "checkpoint-4" / SHARD)
    (four_steps / "checkpoint-2/scheduler.pt").unlink()
    (four_steps / "checkpoint-9").mkdir()
    for message in tp2.errors(resume, JOB, four_steps, 2):
        assert re.search("No valid.*-9 is damaged.*-4 is damaged.*were written.*-2 is damaged: scheduler.pt", message)


def test_an_edited_checkpoint_resumes_once_its_manifest_is_given_up(tp2, unbroken, four_steps):
    state = four_steps / "checkpoint-4/trainer_state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"save_steps": 1}))
    for name in ("manifest.json", "random_state.pt"):
        state.with_name(name).unlink()

    assert_identical(tp2.run(resume, JOB, four_steps, 2)[0], unbroken)
    assert "checkpoint-5" in checkpoints(four_steps)


@pytest.mark.parametrize("named", [False, True])
def test_a_newer_format_is_refused_and_never_skipped(tp2, four_steps, named):
    (four_steps / "checkpoint-4/manifest.json").write_text(json.dumps({"format_version": 2}))
    for message in tp2.errors(resume, JOB, four_steps, 2, four_steps / "checkpoint-4" if named else True):
        assert re.search("format version 2.*Upgrade hf_autotp", message)


@pytest.mark.parametrize("full", [0, 1], ids=["weights", "shard"])
@pytest.mark.covering("shard")
def test_a_failed_write_on_one_rank_is_an_error_on_all(tp2, unbroken, full, tmp_path):
    def fill_the_disk():
        if rank() == full:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))

    failing = changed(KEEPS_ONE, lambda: [on("on_step_end", fill_the_disk, 4)])
    for message in tp2.errors(train, failing, tmp_path, 2):
        assert re.search(f"checkpoint-4 could not be saved.*on rank {full}.*File too large.*are intact", message)
    assert checkpoints(tmp_path) == ["checkpoint-2"]
    assert_identical(tp2.run(resume, KEEPS_ONE, tmp_path, 2)[0], unbroken)


@pytest.mark.parametrize("blocked", [0, 1])
def test_an_output_folder_that_cannot_be_written_is_reported_before_the_first_step(tp2, blocked, tmp_path):
    (tmp_path / f"node{blocked}").touch()
    stepping = changed(JOB, lambda: [on("on_step_begin", lambda: sys.exit("a step began"))])
    for message in tp2.errors(lambda: train(stepping, tmp_path / f"node{rank()}/out", 2)):
        assert re.search(f"output_dir .* cannot be written: on rank {blocked}", message)


@pytest.mark.parametrize("step", [4, 6])
@pytest.mark.parametrize("failing_rank", [0, 1])
@pytest.mark.covering("1-4")
def test_an_evaluation_that_raises_loses_neither_the_step_nor_the_evaluation(
    tp2, unbroken, step, failing_rank, tmp_path
):
    failing = changed(KEEPS_ONE, lambda: [on("on_prediction_step", lambda: 1 / (rank() - failing_rank), step)])
    assert tp2.errors(train, failing, tmp_path, 2)[failing_rank] == "division by zero"

    run = tp2.run(resume, KEEPS_ONE, tmp_path, 2)[0]
    assert run.first_step == step
    assert_identical(run, unbroken)
    assert checkpoints(tmp_path) == ["checkpoint-6"]
