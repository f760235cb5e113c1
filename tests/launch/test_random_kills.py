"""A kill at any moment leaves a run that resumes to the very end of an unbroken one, in both modes of saving."""

import os
import random
import signal
import sys
import threading
import time
from itertools import count

import pytest
from background_saves import MODES, assert_whole, in_mode
from cases import make_trainer, on, rank, train
from interrupted import DROPPING_JOB, EVALUATES, assert_identical, changed, checkpoints, resume
from processes import TIME_LIMIT, Ranks

JOB = changed(DROPPING_JOB, **EVALUATES, save_steps=1, save_total_limit=2)
LONGEST_DELAY = 0.05  # seconds, which is about a step


def train_watching_files(job, folder, on_operation):
    """Calls `on_operation` before each operation on the output folder, from whichever thread."""

    def watch(event, arguments):
        if event.startswith(("open", "os.", "shutil.")) and arguments and str(folder) in str(arguments[0]):
            on_operation()

    trainer = make_trainer(job, folder, 2)
    trainer.add_callback(on("on_train_begin", lambda: sys.addaudithook(watch)))
    trainer.train()


@pytest.fixture(scope="module")
def unbroken(layouts, tmp_path_factory):
    return layouts["tp2"].run(train, JOB, tmp_path_factory.mktemp("unbroken"), 2)[0]


@pytest.fixture(scope="module")
def operations(tmp_path_factory):
    """The number of each rank's file operations in an unbroken run, by mode."""

    def counted(mode, folder):
        counter = count()
        train_watching_files(in_mode(JOB, mode), folder, counter.__next__)
        return next(counter)

    with Ranks(2) as ranks:
        return {mode: ranks.run(counted, mode, tmp_path_factory.mktemp(mode)) for mode in MODES}


@pytest.mark.full
@pytest.mark.parametrize("seed", range(200))
def test_a_kill_at_a_random_moment(tp2, unbroken, operations, seed, tmp_path):
    """The moment is that of a drawn file operation, or up to a step later."""
    draw, mode = random.Random(seed), MODES[seed % 2]
    job, watcher, victims = in_mode(JOB, mode), draw.randrange(2), draw.choice([[0], [1], [0, 1]])
    moment, delay = draw.randrange(operations[mode][watcher]), draw.choice([0, draw.uniform(0, LONGEST_DELAY)])

    def kill():
        for victim in sorted(victims, key=lambda victim: victim == watcher):
            os.kill(processes[victim], signal.SIGKILL)

    def script():
        counter = count()

        def on_operation():
            if rank() == watcher and next(counter) == moment:
                threading.Timer(delay, kill).start() if delay else kill()

        train_watching_files(job, tmp_path, on_operation)
        if rank() in victims:
            time.sleep(TIME_LIMIT / 20)  # the kill may come after the last save

    with Ranks(2) as doomed:
        processes = doomed.run(os.getpid)
        outcomes = doomed.outcomes(script)
    assert all(outcomes[victim] is not None for victim in victims)
    assert any(outcomes[victim].message == "the process ended" for victim in victims)

    if any(tmp_path.glob("checkpoint-*")):
        run = tp2.run(resume, job, tmp_path, 2)[0]
        assert run.skipped == []
    else:
        run = tp2.run(train, job, tmp_path, 2)[0]
    assert_identical(run, unbroken)
    assert checkpoints(tmp_path) == ["checkpoint-5", "checkpoint-6"]
    assert_whole(tmp_path / "checkpoint-6")
