"""`hf-autotp doctor` on CPU ranks: under each launcher, and on machines that are set up wrongly."""

import json
import re
import shlex
from contextlib import nullcontext
from unittest.mock import patch

import pytest
from cases import make_model, rank
from commands import accelerate, output_of, plan, start, torchrun
from doctors import doctor_on, passed
from processes import Ranks, free_port

from hf_autotp.doctor import examination
from hf_autotp.doctor.cures import cure_for_gloo
from hf_autotp.engine.sliced_zero import SlicedZero
from hf_autotp.log import logger

ALL = ["ranks", "gloo", "versions", "parity", "matmuls", "links"]


def test_under_torchrun_it_passes_and_gives_a_command_for_the_planner(tmp_path):
    file = tmp_path / "my rates.json"
    output = output_of(start([*torchrun(2), "-m", "hf_autotp", "doctor", "--write", file]))
    assert passed(output) == ALL
    assert "TP 2 x DP 1 equal one process's" in output

    make_model().config.save_pretrained(tmp_path)
    (command,) = (line for line in output.splitlines() if line.startswith("hf-autotp plan"))
    flags = [{"MODEL": tmp_path, "TOKENS": 16}.get(word, word) for word in shlex.split(command)[2:]]
    assert not [term for term in json.loads(plan(*flags, "--json"))["recommended"]["unmeasured"] if "rate" in term]


@pytest.mark.full
def test_it_runs_under_the_other_launchers():
    under_accelerate = accelerate(
        "--use_deepspeed", "--num_processes", 2, "--zero_stage", 3, "--mixed_precision", "bf16"
    )
    assert passed(output_of(start([*under_accelerate, "-m", "hf_autotp", "doctor"]))) == ALL
    under_deepspeed = ["deepspeed", "--num_gpus", 2, "--master_port", free_port(), "--module", "hf_autotp", "doctor"]
    assert passed(output_of(start(under_deepspeed, LOCAL_SIZE=2))) == ALL


def test_a_wrong_interface_is_named_with_its_cure():
    for output in doctor_on([{"GLOO_SOCKET_IFNAME": "eth9"}] * 2, "--timeout", 20, succeeds=False):
        assert "GLOO_SOCKET_IFNAME is 'eth9'. Set GLOO_SOCKET_IFNAME=lo, which reaches MASTER_ADDR" in output
        assert "Traceback" not in output


@pytest.mark.full
def test_a_rank_that_never_comes_ends_it_at_the_time_limit():
    (output,) = doctor_on([{}], "--timeout", 2, succeeds=False, ranks=2)
    assert "FAILED  ranks" in output
    assert "No answer came in 2 s (--timeout). All 2 ranks must have started" in output


def test_loopback_is_not_offered_to_a_job_with_several_nodes(monkeypatch):
    for name, value in {"WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}.items():
        monkeypatch.setenv(name, str(value))
    assert "is 'lo'. Set it to the interface that the other nodes can reach. This host has" in cure_for_gloo()


def examine(file=None):
    said = []
    with patch.object(logger.handlers[0], "emit", lambda record: said.append(record.getMessage())):
        return examination.examine(120, file), "\n".join(said)


def test_two_nodes_have_a_rate_between_them(tmp_path):
    with Ranks(2, 2, environment=lambda rank: {"LOCAL_RANK": str(rank % 2), "LOCAL_WORLD_SIZE": "2"}) as ranks:
        results = ranks.run(examine, tmp_path / "rates.json")
    assert [is_healthy for is_healthy, _ in results] == [True] * 4
    assert "TP 2 x DP 2 equal" in results[0][1]
    rates = json.loads((tmp_path / "rates.json").read_text())
    assert (list(rates["links"]), rates["network"] > 0) == (["2"], True)


def test_alone_it_says_to_use_a_launcher_and_names_a_file_that_it_cannot_write(tmp_path):
    with Ranks(1) as alone:
        ((is_healthy, said),) = alone.run(examine, tmp_path / "missing/rates.json")
    assert not is_healthy
    assert "run this under your launcher" in said
    assert "Give --write a file in a folder that you can write to" in said


def with_another_version():
    with patch.object(examination, "version", lambda name: f"1.{rank()}"):
        return examine()


def with_a_lost_update():
    with patch.object(SlicedZero, "_optimizer_step") if rank() == 1 else nullcontext():
        return examine()


@pytest.mark.parametrize(
    ("fault", "failure"),
    [
        (with_another_version, "FAILED  versions.*rank 1 has"),
        (with_a_lost_update, "FAILED  parity.*the loss is .* at step 2"),
    ],
)
def test_a_fault_on_one_rank_fails_on_all(fault, failure):
    with Ranks(2) as ranks:
        for is_healthy, said in ranks.run(fault):
            assert not is_healthy
            assert re.search(failure, said)
