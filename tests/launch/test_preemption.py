"""A signal to any one rank ends in a checkpoint and a non-zero exit on all."""

import json
import os
import signal
import threading
import time
from dataclasses import replace

import psutil
import pytest
import transformers
from background_saves import MODES, assert_whole, in_mode, slowly
from cases import Case, Stream, make_rows, make_trainer, on, rank, train
from commands import ROOT, output_of, start, torchrun
from interrupted import DROPPING_JOB, EVALUATES, assert_identical, changed, checkpoints, resume
from processes import TIME_LIMIT
from stock import stock_config, stock_stack

from hf_autotp.callbacks import Preempted, PreemptionCallback


def notice(step, number=signal.SIGTERM, to=1):
    """The signal comes while that step runs."""
    return on("on_step_begin", lambda: rank() == to and os.kill(os.getpid(), number), step - 1)


def exit_code(case, folder, tp):
    with pytest.raises(Preempted) as caught:
        train(case, folder, tp)
    return caught.value.code


@pytest.mark.parametrize(
    ("number", "to", "step", "arguments"),
    [
        (signal.SIGTERM, 3, 1, {"save_strategy": "no"}),
        (signal.SIGUSR1, 0, 4, {**EVALUATES, "save_total_limit": 1}),
        (signal.SIGTERM, 1, 3, {"eval_strategy": "epoch", "save_strategy": "epoch", "enable_jit_checkpoint": True}),
        (signal.SIGUSR1, 2, 2, {**EVALUATES, "save_strategy": "best", "metric_for_best_model": "loss"}),
        (signal.SIGTERM, 1, 3, {**EVALUATES, "save_total_limit": 1}),  # a step after a save
    ],
)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.covering("foreground-10-0-4-arguments1", "background-15-1-3-arguments4")
def test_a_signal_to_one_rank_saves_and_ends_all(tp2xdp2, mode, number, to, step, arguments, tmp_path):
    job = changed(DROPPING_JOB, **arguments)
    signalled = changed(in_mode(job, mode), lambda: [notice(step, number, to)])
    codes = tp2xdp2.run(slowly, exit_code, signalled, tmp_path / "broken", 2)
    assert codes == [128 + number] * 4
    assert checkpoints(tmp_path / "broken") == [f"checkpoint-{step}"]

    run = tp2xdp2.run(resume, job, tmp_path / "broken", 2)[0]
    assert_identical(run, tp2xdp2.run(train, job, tmp_path / "unbroken", 2)[0])


@pytest.mark.parametrize("wrap", [list, Stream])
@pytest.mark.covering("list")
def test_loader_workers_outlive_the_signal(tp2, wrap, tmp_path):
    def signal_the_workers_too():
        for process in [psutil.Process(), *psutil.Process().children()]:
            os.system(f"kill -TERM {process.pid}")  # from another process, as a scheduler's signal is
        time.sleep(0.5)

    workers = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork", "max_steps": 6}
    job = changed(DROPPING_JOB, lambda: [on("on_step_begin", signal_the_workers_too, 1)], **workers)
    assert tp2.run(exit_code, replace(job, data=lambda: wrap(make_rows(80))), tmp_path, 2) == [143, 143]


LEAVES_WORKERS = """
from torch.utils.data import DataLoader
from hf_autotp.data.workers import shield_workers
shield_workers(loader := DataLoader(range(99), num_workers=1, multiprocessing_context="{method}"))
next(batches := iter(loader))
raise SystemExit("with a worker still running")
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.covering("fork")
def test_shielded_workers_do_not_hold_up_an_exit(method):
    output = output_of(start(["python", "-c", LEAVES_WORKERS.format(method=method)]), succeeds=False)
    assert "with a worker still running" in output


@pytest.mark.parametrize("fails", [False, True])
def test_the_earlier_handlers_come_back(tp2, fails, tmp_path):
    def script():
        before = signal.signal(signal.SIGUSR1, print)
        try:
            train(changed(Case(micro_batch=8), lambda: [on("on_step_end", lambda: 1 / (not fails))]), tmp_path, 2)
        except ZeroDivisionError:
            assert fails
        return signal.signal(signal.SIGUSR1, before) is print, signal.getsignal(signal.SIGTERM)

    assert tp2.run(script) == [(True, signal.SIG_DFL)] * 2


def test_training_on_another_thread_sets_no_handler(tp2, tmp_path):
    def script():
        trainer = make_trainer(Case(micro_batch=8), tmp_path, 2)
        (thread := threading.Thread(target=trainer.train)).start()
        thread.join()
        return trainer.state.global_step

    assert tp2.run(script) == [3, 3]


def test_on_a_stock_trainer_with_autotp(stock_ranks, tmp_path):
    def script():
        with stock_stack():
            job = changed(Case(), lambda: [PreemptionCallback(), notice(2)], deepspeed=stock_config(2))
            return exit_code(job, tmp_path, None)

    assert stock_ranks.run(script) == [143, 143]
    assert transformers.TrainerState.load_from_json(tmp_path / "checkpoint-2/trainer_state.json").global_step == 2


def test_on_a_plain_trainer_in_one_process(tmp_path):
    job = changed(Case(), lambda: [PreemptionCallback([signal.SIGUSR2]), notice(2, signal.SIGUSR2, to=0)])
    assert exit_code(job, tmp_path, None) == 128 + signal.SIGUSR2
    assert checkpoints(tmp_path) == ["checkpoint-2"]


@pytest.mark.full
@pytest.mark.parametrize("mode", MODES)
def test_a_signal_to_torchrun_saves_and_fails_the_job(mode, tmp_path):
    flags = ["--output_dir", tmp_path, "--autotp_size", 2, "--max_steps", 100_000, "--save_steps", 20]
    flags += ["--autotp_async_save", mode == "background"]
    job = start(
        [*torchrun(2), ROOT / "tests/support/launched.py", *flags, "--disable_tqdm", True, "--save_total_limit", 1]
    )
    deadline = time.monotonic() + TIME_LIMIT
    while not any(tmp_path.glob("checkpoint-*")) and job.poll() is None and time.monotonic() < deadline:
        time.sleep(0.1)
    job.terminate()
    output = output_of(job, succeeds=False)

    (checkpoint,) = tmp_path.glob("checkpoint-*")
    assert_whole(checkpoint)
    step = json.loads((checkpoint / "manifest.json").read_text())["progress"]["step"]
    assert f"SIGTERM ended training. Step {step} is saved." in output
    assert not any(tmp_path.glob("rank*.json"))  # the script did not go on
