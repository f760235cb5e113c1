"""Whatever goes wrong during or after a save, a resumed run ends with the weights of an unbroken one."""

import json
import os
import re
import resource
import shutil
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import commands
import pytest
from background_saves import ASYNC, MODES, assert_whole, catching_up, in_mode, slowest_disk, slowly
from cases import make_trainer, on, rank, train
from commands import ROOT, output_of, torchrun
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
from loops import ADAMW, Loop, start, train_on
from processes import TIME_LIMIT, Raised, Ranks

from hf_autotp.checkpoint.background import background

JOB = changed(DROPPING_JOB, **EVALUATES)
KEEPS_ONE = changed(JOB, save_total_limit=1)
SHARD = "global_step4/zero_pp_rank_0_mp_rank_01_optim_states.pt"


@pytest.fixture(scope="module")
def unbroken(layouts, tmp_path_factory):
    return layouts["tp2"].run(train, JOB, tmp_path_factory.mktemp("unbroken"), 2)[0]


@pytest.fixture(scope="module")
def written(layouts, unbroken, tmp_path_factory):
    """An unbroken run in each mode."""
    in_background = layouts["tp2"].run(slowly, train, in_mode(JOB), tmp_path_factory.mktemp("background"), 2)[0]
    return {"foreground": unbroken, "background": in_background}


@pytest.fixture
def mode():
    """For the tests that do not take each in turn."""
    return "foreground"


@pytest.fixture
def four_steps(written, mode, tmp_path):
    for name in ("checkpoint-2", "checkpoint-4"):
        shutil.copytree(written[mode].folder.with_name(name), tmp_path / name)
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
        arming = on("on_step_end", lambda: rank() == watcher and kill_before(operation, processes[victim]), step)
        return [catching_up(), arming]

    with Ranks(2) as doomed:
        processes = doomed.run(os.getpid)
        outcomes = doomed.outcomes(lambda: make_trainer(changed(case, callbacks), folder, 2).train(**options))
    assert outcomes[victim].message == "the process ended"
    assert all(isinstance(outcome, Raised) for outcome in outcomes)


# The rank at work, its next file operation, and the newest checkpoint after rank 0 or rank 1 is killed there.
STAGES = {
    "finding the disks": (0, r"^os.remove \S+/_disk-", 2, 2),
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
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.covering(
    "foreground-writing rank 0's shard-1",
    "foreground-naming the checkpoint-1",
    "foreground-adding the evaluation-0",
    "foreground-rotating-0",
    "background-writing rank 1's shard-0",
    "background-adding the evaluation-1",
)
def test_a_rank_killed_at_each_stage_of_a_save(tp2, unbroken, mode, stage, victim, tmp_path):
    watcher, operation, *newest = STAGES[stage]
    if (mode, stage) == ("background", "writing the weights"):
        operation = r"^open \S+model.safetensors w"  # a snapshot's file is opened only once
    crash(in_mode(KEEPS_ONE, mode), tmp_path, 4, watcher, operation, victim)
    run = tp2.run(resume, in_mode(KEEPS_ONE, mode), tmp_path, 2)[0]

    assert (run.first_step, run.skipped) == (newest[victim], [])
    assert_identical(run, unbroken)
    assert checkpoints(tmp_path) == ["checkpoint-6"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.covering("foreground")
def test_a_kill_while_a_checkpoint_is_replaced_keeps_the_old_one(tp2, unbroken, mode, four_steps):
    naming = STAGES["naming the checkpoint"][1].replace(r"\S+/checkpoint-4 ", r"\S+_staging/checkpoint-4 ")
    crash(in_mode(JOB, mode), four_steps, 4, 0, naming, 0, resume_from_checkpoint=four_steps / "checkpoint-2")
    assert not (four_steps / "checkpoint-4").exists()

    run = tp2.run(resume, JOB, four_steps, 2)[0]
    assert run.first_step == 4
    assert_identical(run, unbroken)


@pytest.mark.parametrize("damage", [truncate, overwrite, Path.unlink])
@pytest.mark.parametrize("file", [SHARD, "model.safetensors", "manifest.json"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.covering
def test_a_damaged_checkpoint_is_skipped_with_the_reason(tp2, unbroken, mode, four_steps, file, damage):
    damage(four_steps / "checkpoint-4" / file)
    run = tp2.run(resume, in_mode(KEEPS_ONE, mode), four_steps, 2)[0]

    (warning,) = run.skipped
    assert f"checkpoint-4, which is damaged: {file}" in warning
    assert run.first_step == 2
    assert_identical(run, unbroken)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.covering("background")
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


def fill_the_disk(full):
    if rank() == full:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))


@pytest.mark.parametrize("full", [0, 1], ids=["weights", "shard"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.covering("foreground-shard", "background-weights")
def test_a_failed_write_on_one_rank_is_an_error_on_all(tp2, unbroken, mode, full, tmp_path):
    def filling():
        return [catching_up(), on("on_step_end", lambda: fill_the_disk(full), 4)]

    for message in tp2.errors(train, changed(in_mode(KEEPS_ONE, mode), filling), tmp_path, 2):
        assert re.search(f"checkpoint-4 could not be saved.*on rank {full}.*File too large.*are intact", message)
    assert checkpoints(tmp_path) == ["checkpoint-2"]
    assert_identical(tp2.run(resume, KEEPS_ONE, tmp_path, 2)[0], unbroken)


def in_a_trainer(folder, after_step):
    job = changed(in_mode(KEEPS_ONE), save_steps=4, max_steps=20, eval_strategy="no")
    trainer = make_trainer(job, folder, 2)
    trainer.add_callback(on("on_step_end", lambda: after_step(trainer.state.global_step)))
    trainer.train()


def in_a_loop(folder, after_step):
    engine, _, loader, _ = start(Loop(optimizer=ADAMW), 2, **ASYNC)
    for batch in (batch for _ in range(7) for batch in loader):
        if train_on(batch, engine, []):
            after_step(engine.global_steps)
            if engine.global_steps % 4 == 0:
                engine.save_checkpoint(folder, keep=1)


def fail_beside_a_slow_rank(front, folder):
    def after_step(step):
        steps.append(step)
        if step in (7, 8):
            background.wait()
        if step == 8 and rank() == 0:
            pace.enter_context(slowest_disk())
        if step == 8:
            fill_the_disk(1)
        if step == 9 and rank() == 1 and background.is_busy:
            assert background.has_failed.wait(TIME_LIMIT / 4)

    steps = []
    with ExitStack() as pace:
        try:
            front(folder, after_step)
        except OSError as error:
            raise OSError(f"after step {steps[-1]}: {error}") from None


@pytest.mark.parametrize("front", [in_a_trainer, in_a_loop])
def test_a_failed_write_is_heard_at_the_next_step_while_another_rank_is_still_writing(tp2, front, tmp_path):
    for message in tp2.errors(fail_beside_a_slow_rank, front, tmp_path):
        assert re.match("after step [89]: checkpoint-8 could not be saved.*on rank 1.*File too large", message)
    assert checkpoints(tmp_path) == ["checkpoint-4"]
    assert_whole(tmp_path / "checkpoint-4")


@pytest.mark.parametrize("failing_rank", [0, 1])
@pytest.mark.parametrize("event", ["on_prediction_step", "on_pre_optimizer_step"])
@pytest.mark.covering("on_pre_optimizer_step-1")
def test_an_error_on_one_rank_waits_for_the_save_in_the_background(tp2, unbroken, event, failing_rank, tmp_path):
    """The other rank is in a collective by then. The failing one's disk is the slower."""

    def script():
        failing = changed(in_mode(KEEPS_ONE), lambda: [on(event, lambda: 1 / (rank() - failing_rank), 4)])
        if rank() != failing_rank:
            train(failing, tmp_path, 2)
        with pytest.raises(ZeroDivisionError):
            slowly(train, failing, tmp_path, 2)
        assert_whole(tmp_path / "checkpoint-4")
        raise SystemExit("after the save")

    assert tp2.errors(script)[failing_rank] == "after the save"
    run = tp2.run(resume, in_mode(KEEPS_ONE), tmp_path, 2)[0]
    assert run.first_step == 4
    assert_identical(run, unbroken)


def test_an_error_is_not_hidden_by_a_save_that_fails_too(tp2, tmp_path):
    def callbacks():
        return [on("on_step_end", lambda: fill_the_disk(1), 2), on("on_step_begin", lambda: 1 / 0, 2)]

    for raised in tp2.outcomes(slowly, train, changed(in_mode(JOB), callbacks), tmp_path, 2):
        assert raised.message == "division by zero"
        assert re.search("has failed too: checkpoint-2 could not be saved.*File too large", raised.trace)


ENDS_AT_ONCE = """
import resource, sys, threading, time
import torch.distributed as dist
from loops import Loop, start
from hf_autotp.checkpoint.snapshot import Snapshot

def write_after_the_end(*args, write=Snapshot.write):
    has_ended.wait()
    time.sleep(1)  # until Python starts no more work on other threads
    if sys.argv[2] == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    return write(*args)

Snapshot.write, has_ended = write_after_the_end, threading.Event()
start(Loop(), 2, autotp_async_save=True)[0].save_checkpoint(sys.argv[1], keep=1)
dist.destroy_process_group()
has_ended.set()
"""


@pytest.mark.parametrize("disk", ["roomy", "full"])
@pytest.mark.covering("roomy")
def test_a_loop_that_ends_at_once_completes_its_save_or_fails(disk, tmp_path):
    (script := tmp_path / "script.py").write_text(ENDS_AT_ONCE)
    path = os.pathsep.join([str(ROOT / "tests/support"), os.environ["PYTHONPATH"]])
    launched = commands.start([*torchrun(2), script, tmp_path, disk], PYTHONPATH=path)
    output = output_of(launched, succeeds=disk == "roomy")
    if disk == "roomy":
        assert_whole(tmp_path / "checkpoint-0")
    else:
        assert "checkpoint-0 could not be saved" in output
        assert checkpoints(tmp_path) == []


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
