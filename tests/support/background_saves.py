"""Runs a job with its saves in the background, at a pace that the test chooses."""

import json
from contextlib import contextmanager
from dataclasses import replace
from threading import Event
from unittest.mock import patch

import torch
from cases import on, train
from interrupted import checkpoints
from processes import TIME_LIMIT
from safetensors.torch import load_file

from hf_autotp.checkpoint.background import background
from hf_autotp.checkpoint.integrity import check_files
from hf_autotp.checkpoint.manifest import read_manifest
from hf_autotp.checkpoint.snapshot import Snapshot
from hf_autotp.durable import files_in

ASYNC = {"autotp_async_save": True}
MODES = ["foreground", "background"]


def in_mode(job, mode="background"):
    return replace(job, engine=job.engine | ASYNC) if mode == "background" else job


@contextmanager
def slowest_disk():
    """Holds each write back until something waits for it. Gives a list that gets an entry for each such write."""
    is_awaited, write, wait, held = Event(), Snapshot.write, background.wait, []

    def write_late(*args):
        assert is_awaited.wait(TIME_LIMIT / 4), "nothing has waited for the save"
        held.append(args[1])
        return write(*args)

    def wait_for_write():
        is_awaited.set()
        try:
            wait()
        finally:
            is_awaited.clear()

    with patch.object(Snapshot, "write", write_late), patch.object(background, "wait", wait_for_write):
        yield held


def slowly(function, *args, **kwargs):
    with slowest_disk():
        return function(*args, **kwargs)


def catching_up():
    """A callback after which the background is idle, as on the fastest disk."""
    return on("on_step_end", background.wait)


def assert_whole(checkpoint):
    manifest = read_manifest(checkpoint)
    assert files_in(checkpoint) == sorted([*manifest.files, "manifest.json"])
    check_files(checkpoint, {name: [record] for name, record in manifest.files.items()})


def assert_same_checkpoints(folder, reference):
    """Each file has the same bytes, but for the arguments, which differ, and the state's timings and paths."""
    assert checkpoints(folder) == checkpoints(reference) != []
    for name in checkpoints(reference):
        assert_whole(folder / name)
        ours, theirs = read_manifest(folder / name), read_manifest(reference / name)
        assert ours.files.keys() == theirs.files.keys()
        different = {file for file in ours.files if ours.files[file] != theirs.files[file]}
        for file in different & {"generation_batch.safetensors"}:  # whose metadata the library stores in any order
            torch.testing.assert_close(*(load_file(each / name / file) for each in (folder, reference)), rtol=0, atol=0)
            different.remove(file)
        assert different <= {"training_args.bin", "trainer_state.json"}, name
        assert (ours.layout, ours.progress, ours.settings) == (theirs.layout, theirs.progress, theirs.settings)
        if "trainer_state.json" in ours.files:
            assert _state_of(folder / name) == _state_of(reference / name)


def assert_saves_as_in_the_foreground(ranks, job, folder, run=train):
    def with_held_writes():
        with slowest_disk() as held:
            run(in_mode(job), folder / "background", tp)
        return len(held)

    tp = ranks.tp
    ranks.run(run, job, folder / "foreground", tp)
    assert min(ranks.run(with_held_writes)) > 1  # the last save is waited for at once
    assert_same_checkpoints(folder / "background", folder / "foreground")


def _state_of(checkpoint):
    text = (checkpoint / "trainer_state.json").read_text().replace(str(checkpoint.parent), "")
    state = json.loads(text)
    figures = "step", "loss", "grad_norm", "eval_loss"
    return state | {"log_history": [[entry.get(key) for key in figures] for entry in state["log_history"]]}
