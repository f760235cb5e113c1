"""Checkpoints on nodes that each have a disk of their own. Here a node is two ranks with one working directory."""

import shutil
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from background_saves import MODES, in_mode, slowly
from cases import assert_same_run, rank, train, zero3
from interrupted import EVALUATES, JOB, assert_identical, changed, checkpoints, partly_frozen, resume, truncate
from processes import Ranks

EACH_NODE = changed(JOB, **EVALUATES, save_on_each_node=True)


def two_nodes(rank):
    return {"LOCAL_RANK": str(rank % 2), "LOCAL_WORLD_SIZE": "2"}


@pytest.fixture(scope="module")
def nodes():
    with Ranks(2, 2, environment=two_nodes) as ranks:
        yield ranks


def on_own_disk(root, function, case, tp, *args):
    (disk := root / f"node{rank() // 2}").mkdir(parents=True, exist_ok=True)
    with chdir(disk):
        run = function(case, Path("out"), tp, *args)
    run.folder = disk / run.folder
    return run


@pytest.fixture(scope="module")
def unbroken(nodes, tmp_path_factory):
    return nodes.run(on_own_disk, tmp_path_factory.mktemp("nodes"), train, EACH_NODE, 2)[0]


@pytest.fixture
def disks(unbroken, tmp_path):
    return Path(shutil.copytree(unbroken.folder.parents[2], tmp_path / "disks"))


@pytest.mark.parametrize("each_node", [True, False])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.covering("foreground-True", "background-False")
def test_each_node_resumes_and_rotates_on_its_own_disk(nodes, unbroken, mode, each_node, tmp_path):
    job = changed(in_mode(EACH_NODE, mode), save_on_each_node=each_node, save_total_limit=2)
    nodes.run(slowly, on_own_disk, tmp_path, train, job, 2)
    assert (tmp_path / "node1/out/checkpoint-6/model.safetensors").exists() == each_node
    assert [checkpoints(tmp_path / node / "out") for node in ("node0", "node1")] == [
        ["checkpoint-4", "checkpoint-6"]
    ] * 2

    shutil.rmtree(tmp_path / "node1/out/checkpoint-6")  # as if the job had died between the nodes' renames
    run = nodes.run(on_own_disk, tmp_path, resume, job, 2)[0]
    assert (run.first_step, len(run.skipped)) == (4, 1)
    assert_identical(run, unbroken)


@pytest.mark.full
def test_zero_3_resumes_from_each_nodes_own_partitions(nodes, tmp_path):
    job = replace(JOB, model=partly_frozen, engine=zero3())
    unbroken = nodes.run(on_own_disk, tmp_path, train, job, 2)[0]
    for node in ("node0", "node1"):
        shutil.copytree(tmp_path / node / "out/checkpoint-4", tmp_path / "later" / node / "out/checkpoint-4")
    from_other_weights = replace(job, model=partial(partly_frozen, seed=5))
    assert_identical(nodes.run(on_own_disk, tmp_path / "later", resume, from_other_weights, 2)[0], unbroken)
    for message in nodes.errors(on_own_disk, tmp_path, resume, replace(job, engine={}), 2):
        assert "autotp_size=2 on 4 processes under ZeRO-3" in message


def test_damage_on_one_node_makes_all_go_back(nodes, unbroken, disks):
    truncate(disks / "node1/out/checkpoint-6/global_step6/mp_rank_00_model_states.pt")
    runs = nodes.run(on_own_disk, disks, resume, EACH_NODE, 2)
    assert [run.first_step for run in runs] == [4] * 4
    assert_identical(runs[2], unbroken)


@pytest.mark.full
def test_parts_of_different_saves_are_not_mixed(nodes, disks, tmp_path):
    nodes.run(on_own_disk, tmp_path / "other", train, changed(EACH_NODE, learning_rate=0.1), 2)
    shutil.copytree(tmp_path / "other/node1/out/checkpoint-6", disks / "node1/out/checkpoint-6", dirs_exist_ok=True)
    assert "from different saves" in nodes.run(on_own_disk, disks, resume, EACH_NODE, 2)[0].skipped[0]


@pytest.mark.full
def test_another_layout_is_refused_until_the_shards_are_brought_together(unbroken, disks):
    checkpoint = Path("out/checkpoint-2")
    with Ranks(4, environment=two_nodes) as ranks:
        for message in ranks.errors(on_own_disk, disks, resume, EACH_NODE, 4, checkpoint):
            assert "Copy the nodes' global_step2 folders into one" in message
            assert "autotp_size=2 on 4 processes" in message
        for source, target in [("node0", "node1"), ("node1", "node0")]:
            folders = (disks / node / checkpoint / "global_step2" for node in (source, target))
            shutil.copytree(*folders, dirs_exist_ok=True)
        assert_same_run(ranks.run(on_own_disk, disks, resume, EACH_NODE, 4, checkpoint), unbroken, JOB.model())


@pytest.mark.full
def test_a_tp_group_that_spans_the_nodes_resumes(tmp_path):
    with Ranks(4, environment=two_nodes) as ranks:
        unbroken = ranks.run(on_own_disk, tmp_path, train, EACH_NODE, 4)[0]
        for node in ("node0", "node1"):
            shutil.copytree(tmp_path / node / "out/checkpoint-4", tmp_path / "later" / node / "out/checkpoint-4")
        assert_identical(ranks.run(on_own_disk, tmp_path / "later", resume, EACH_NODE, 4)[2], unbroken)


def test_save_on_each_node_with_one_file_system(nodes, unbroken, tmp_path):
    nodes.run(train, EACH_NODE, tmp_path, 2)
    assert_identical(nodes.run(resume, EACH_NODE, tmp_path / "again", 2, tmp_path / "checkpoint-4")[0], unbroken)
