"""One script gives the losses of one process under every launcher."""

import json
import shutil
from functools import partial

import pytest
from cases import TOLERANCE, Case, make_model, train
from commands import ROOT, accelerate, output_of, start, torchrun
from processes import free_port

FLAG = ["--autotp_size", 2]
YAML = """\
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
"""


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return train(Case(partial(make_model, "smol")), tmp_path_factory.mktemp("one")).series("loss")


@pytest.fixture
def script(tmp_path):
    flags = """--per_device_train_batch_size 4 --gradient_accumulation_steps 2 --num_train_epochs 1 --optim sgd
        --learning_rate 0.5 --max_grad_norm 0.5 --logging_steps 1 --save_strategy no --disable_tqdm true"""
    return [ROOT / "tests/support/launched.py", "--output_dir", tmp_path, *flags.split()]


@pytest.fixture
def assert_trained(tmp_path, expected):
    def check(tp=2):
        for rank in range(tp):
            report = json.loads((tmp_path / f"rank{rank}.json").read_text())
            assert report == {"tp": tp, "losses": pytest.approx(expected, rel=TOLERANCE)}

    return check


def yaml_file(folder, *lines):
    (folder / "launch.yaml").write_text(YAML + "".join(f"  {line}\n" for line in lines))
    return folder / "launch.yaml"


def test_torchrun_and_the_start_up_summary(script, assert_trained):
    output = output_of(start([*torchrun(2), *script, *FLAG]))

    assert_trained()
    summary = (
        "hf_autotp: TP 2 x DP 1, ZeRO-1, float32 on cpu\n"
        "  global batch 8 = micro-batch 4 x accumulation 2 x DP 1\n"
        "  20,304 parameters, of which the ranks hold 56.2%, 44.7%\n"
    )
    assert output.count(summary) == 1


@pytest.mark.parametrize("mode", ["--use_deepspeed", "--multi_gpu"])
@pytest.mark.covering("--use_deepspeed")
def test_accelerate_with_flags(mode, script, assert_trained):
    output_of(start([*accelerate(mode, "--num_processes", 2), *script, *FLAG]))
    assert_trained()


@pytest.mark.full
def test_accelerate_with_tensor_parallel_inline_in_its_yaml(script, assert_trained, tmp_path):
    file = yaml_file(tmp_path, "zero_stage: 2", "offload_optimizer_device: none", "tensor_parallel: {autotp_size: 2}")
    assert "TP 2 x DP 1, ZeRO-2" in output_of(start([*accelerate("--config_file", file), *script]))
    assert_trained()


@pytest.mark.full
def test_parallelism_config_in_accelerates_yaml_is_refused(script, tmp_path):
    file = yaml_file(tmp_path, "zero_stage: 1")
    file.write_text(file.read_text() + "parallelism_config:\n  parallelism_config_tp_size: 2\n")
    output = output_of(start([*accelerate("--config_file", file), *script, *FLAG]), succeeds=False)
    assert "RefusalError: parallelism_config does not work with hf_autotp" in output


@pytest.mark.full
def test_accelerate_with_a_yaml_that_names_a_config_file(script, assert_trained, tmp_path):
    file = yaml_file(tmp_path, f"deepspeed_config_file: {ROOT / 'tests/configs/train-notepad.json'}")
    assert "TP 2 x DP 1, ZeRO-2" in output_of(start([*accelerate("--config_file", file), *script]))
    assert_trained()


@pytest.mark.full
def test_a_misspelt_key_in_accelerates_yaml_is_refused(script, tmp_path):
    file = yaml_file(tmp_path, "zero_stage: 2", "tensor_paralel: {autotp_size: 2}")
    output = output_of(start([*accelerate("--config_file", file), *script]), succeeds=False)
    assert "tensor_paralel is not a DeepSpeed key. Did you mean tensor_parallel?" in output


@pytest.mark.full
def test_the_deepspeed_launcher(script, assert_trained):
    launcher = ["deepspeed", "--num_gpus", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    output_of(start([*launcher, *script, *FLAG], LOCAL_SIZE=2))
    assert_trained()


@pytest.mark.full
def test_plain_variables_and_a_stale_build_lock(script, assert_trained, tmp_path):
    lock = tmp_path / "extensions/deepspeed_shm_comm/lock"
    lock.parent.mkdir(parents=True)
    lock.touch()
    shared = {"WORLD_SIZE": 2, "MASTER_PORT": free_port(), "TORCH_EXTENSIONS_DIR": tmp_path / "extensions"}
    for process in [start(["python", *script, *FLAG], RANK=rank, **shared) for rank in range(2)]:
        output_of(process)
    assert_trained()
    assert list(lock.parent.iterdir()) == [lock]


@pytest.mark.full
def test_two_launchers_as_nodes_with_their_own_folders_train_save_and_resume(script, expected, tmp_path):
    def launch(*flags):
        job = [
            "torchrun",
            "--nnodes",
            2,
            "--nproc_per_node",
            2,
            "--master_addr",
            "127.0.0.1",
            "--master_port",
            free_port(),
        ]
        flags = [*FLAG, "--gradient_accumulation_steps", 1, "--save_strategy", "steps", "--save_steps", 1, *flags]
        commands = ([*job, "--node_rank", n, *script, *flags, "--output_dir", tmp_path / f"node{n}"] for n in range(2))
        for process in list(map(start, commands)):
            output_of(process)
        reports = sorted(tmp_path.glob("node*/rank*.json"))
        assert [report.parent.name for report in reports] == ["node0", "node0", "node1", "node1"]
        for report in reports:
            assert json.loads(report.read_text())["losses"] == pytest.approx(expected, rel=TOLERANCE)
            report.unlink()

    launch()
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("node*/checkpoint-1/manifest.json")}
    for later in tmp_path.glob("node*/checkpoint-[23]"):
        shutil.rmtree(later)
    launch("--resume_from_checkpoint", "True")

    assert len(kept) == len(list(tmp_path.glob("node*/checkpoint-3"))) == 2
    assert kept == {path: path.stat().st_mtime_ns for path in kept}  # so the first step was not taken again


@pytest.mark.full
def test_no_launcher_at_autotp_size_1(script, assert_trained):
    output_of(start(["python", *script, "--autotp_size", 1]))
    assert_trained(tp=1)


@pytest.mark.full
def test_a_launcher_that_starts_one_process_is_explained(script):
    output = output_of(start([*accelerate("--num_processes", 2), *script, *FLAG]), succeeds=False)
    assert "accelerate launch --use_deepspeed --num_processes 2" in output
