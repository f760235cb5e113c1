"""Long saves, resumes and exports show a bar on the first rank, which comes to its end."""

import io
import re
from contextlib import contextmanager, redirect_stderr
from unittest.mock import patch

import pytest
from cases import train
from interrupted import JOB, changed, resume

from hf_autotp import progress
from hf_autotp.checkpoint.export import export


@contextmanager
def finished_bars(delay=0):
    shown, names = io.StringIO(), set()
    with patch.object(progress, "DELAY", delay), redirect_stderr(shown):
        yield names
    names.update(re.findall(r"\r([^\r:]+): (?:100%|[\d.]+[kM]B \[)", shown.getvalue()))  # the second is past its total


def bars_of(action, *arguments, delay=0):
    with finished_bars(delay) as names:
        action(*arguments)
    return names - {"Loading shards"}


@pytest.fixture(scope="module")
def saved(layouts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder / "checkpoint-2", layouts["tp2"].run(bars_of, train, changed(JOB, max_steps=2), folder, 2)


def test_a_save(saved):
    shards = {"Saving mp_rank_00_model_states.pt", "Saving zero_pp_rank_0_mp_rank_00_optim_states.pt"}
    assert saved[1] == [{"Saving weights", *shards}, set()]


@pytest.mark.parametrize(
    ("layout", "states"),
    [("tp2", {"Restoring the optimizer"}), ("dp2", {"Restoring master weights", "Restoring exp_avg"})],
)
def test_a_resume(layouts, saved, layout, states, tmp_path):
    ranks = layouts[layout]
    first, second = ranks.run(bars_of, resume, changed(JOB, max_steps=3), tmp_path, ranks.tp, saved[0])
    assert first >= {"Checking checkpoint-2", "Restoring weights", *states}
    assert second == set()


def test_an_export(saved, tmp_path):
    assert bars_of(export, saved[0], tmp_path) == {"Checking checkpoint-2", "Saving weights"}


def test_short_work_shows_nothing(saved, tmp_path):
    assert bars_of(export, saved[0], tmp_path, delay=600) == set()
