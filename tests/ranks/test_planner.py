"""The planner's advice, for each kind of model and from its command."""

import json
import re
import shlex
from dataclasses import replace

import pytest
import transformers
from cases import make_model
from commands import ROOT, output_of, plan, start, torchrun
from models import MODELS
from shapes import config_of

from hf_autotp import RefusalError, plan_layouts
from hf_autotp.planner.search import total_memory
from hf_autotp.planner.terms import GIB, Choice

QWEN = config_of("Qwen2.5-7B")
NODE = {"gpus": 8, "gpu_memory": 80, "seq_len": 4096}
FLAGS = ["--gpus", 8, "--gpu-memory", 80, "--seq-len", 4096]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    QWEN.save_pretrained(folder := tmp_path_factory.mktemp("qwen"))
    return folder


def test_a_million_tokens_are_offloaded_if_the_host_has_room():
    llama = config_of("Llama-3-8B")
    job = {"gpus": 8, "gpu_memory": 80, "seq_len": 2**20, "global_batch": 1}
    roomy, tight = (plan_layouts(llama, **job, host_memory=size) for size in (1024, 128))
    assert roomy.recommended.choice == Choice(8, 1, 1, 1, 1, True, offload_activations=True, keep_attention=True)
    assert roomy.recommended.host_bytes > 2 * 32 * 2**20 * 4096 * 2  # both tensors of each layer, in bf16
    assert "--autotp_offload_activations true --autotp_keep_attention true" in roomy.launch_command()
    assert tight.recommended.choice == Choice(8, 1, 1, 1, 1, checkpointing=True)


def test_the_buffers_for_checkpoints_count_as_host_memory_and_change_no_advice(qwen):
    plain, saving = (plan_layouts(QWEN, **NODE, host_memory=100, async_save=each) for each in (False, True))
    assert [each.fits for each in saving.layouts] == [each.fits for each in plain.layouts]
    assert saving.recommended.choice == plain.recommended.choice
    for without, beside in zip(plain.layouts, saving.layouts, strict=True):
        per_weight = 14 if beside.choice.zero_stage == 3 else 16
        if beside.choice.tp_size <= 4:  # beyond that, ranks hold copies of the key-value heads
            assert beside.host_bytes - without.host_bytes == pytest.approx(per_weight * 7.62e9, rel=0.01)
    assert "--autotp_async_save true" in saving.launch_command()
    for memory in (100, 1000):
        output = plan(qwen, *FLAGS, "--async-save", "--host-memory", memory)
        assert "GiB are buffers for checkpoints" in output
        assert ("no room for them" in output) == (memory == 100)


def test_pairs_count_as_two_rows():
    pairs, rows = plan_layouts(QWEN, **NODE, pairs=True), plan_layouts(QWEN, **NODE, global_batch=16)
    by_choice = {each.choice: each for each in rows.layouts}
    for each in pairs.layouts:
        doubled = by_choice[replace(each.choice, micro_batch=2 * each.choice.micro_batch)]
        assert each == replace(doubled, choice=each.choice, unmeasured=each.unmeasured)


def test_a_frozen_model_adds_its_shard_of_the_weights_and_a_forward_pass(qwen):
    alone, taught = (plan_layouts(QWEN, **NODE, frozen=frozen).layouts for frozen in ([], [qwen]))
    for without, beside in zip(alone, taught, strict=True):
        assert beside.memory.weights == 2 * without.memory.weights
        assert beside.memory.optimizer == without.memory.optimizer
        assert 1 < beside.compute_seconds / without.compute_seconds <= 4 / 3


def test_generation_holds_its_share_of_the_cache():
    cache = 2 * 28 * 2 * 4 * 128 * 4096 * 2048  # bytes x layers x (keys, values) x heads x width x tokens x rows
    layouts = plan_layouts(QWEN, **NODE, generation_batch=2048).layouts
    for each in layouts:
        assert each.memory.activations >= cache / each.choice.dp_size / min(each.choice.tp_size, 4)
    rounds = {
        each.choice.micro_batch * each.choice.dp_size for each in plan_layouts(QWEN, **NODE, generation_batch=4).layouts
    }
    assert rounds == {1, 2, 4}  # which can share a generation batch
    with pytest.raises(RefusalError, match="generation_batch is 0"):
        plan_layouts(QWEN, **NODE, generation_batch=0)


def test_the_command_takes_the_method(qwen):
    flags = "--pairs", "--frozen", qwen, "--frozen", qwen, "--generation-batch", 64
    expected = plan_layouts(qwen, **NODE, pairs=True, frozen=[qwen, qwen], generation_batch=64)
    assert json.loads(plan(qwen, *FLAGS, *flags, "--json")) == expected.as_dict()


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_model_is_planned_and_tp_shrinks_its_weights(name):
    model = make_model(name)
    layouts = plan_layouts(model, gpus=2, gpu_memory=24, seq_len=16).layouts
    weights = {each.choice.tp_size: each.memory.weights for each in layouts if each.choice.zero_stage == 1}
    assert weights[1] / 2 <= weights[2] < weights[1]


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"falcon_h1", "nemotron_h"}))  # whose rows PEFT does not adapt
def test_every_kind_of_model_is_planned_with_lora(name):
    config = transformers.AutoConfig.for_model(**MODELS[name])
    plain, adapted = (
        plan_layouts(config, gpus=2, gpu_memory=24, seq_len=16, lora_rank=rank).layouts[0] for rank in (None, 1)
    )
    assert 0 < adapted.memory.optimizer < plain.memory.optimizer / 2


@pytest.mark.parametrize(("model_type", "lora_helps"), [("mixtral", True), ("mamba2", False)])
def test_lora_is_a_remedy_where_peft_can_adapt_the_model(model_type, lora_helps):
    report = plan_layouts(model_type, gpus=4, gpu_memory=40 if lora_helps else 8, seq_len=512, host_memory=16)
    assert report.remedies
    assert ("LoRA of rank 16" in report.remedies) == lora_helps


def test_qwen_3_5_27b_fits_a_node_at_32k_tokens():
    sizes = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64, "vocab_size": 248320}
    heads = {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256, "linear_num_value_heads": 48}
    config = transformers.Qwen3_5Config(text_config=sizes | heads, vision_config={"out_hidden_size": 5120})
    report = plan_layouts(config, **NODE | {"seq_len": 32768})

    assert report.recommended is not None
    assert max(each.memory.logits for each in report.layouts) < 2 * GIB  # whole ones would take 91


def test_tp_shrinks_the_weights_and_not_the_optimizer():
    memory = {
        each.choice.tp_size: each.memory for each in plan_layouts(QWEN, **NODE).layouts if each.choice.zero_stage == 1
    }
    assert memory[4].optimizer == pytest.approx(memory[1].optimizer, rel=1e-3)
    assert memory[4].weights == pytest.approx(memory[1].weights / 4, rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "has_tp"),
    [
        ({"interconnect": "pcie", "global_batch": 128}, False),
        ({"global_batch": 2}, True),
        ({"gpu_memory": 40}, True),
    ],
    ids=["a slow link", "few rows", "little memory"],
)
def test_the_recommendation_follows_the_job_and_the_hardware(changes, has_tp):
    best = plan_layouts(QWEN, **NODE | changes).recommended
    assert (best.choice.tp_size > 1) == has_tp
    assert best.memory.total < (NODE | changes)["gpu_memory"] * GIB


def test_a_model_with_room_to_spare_gets_no_tp_for_the_sake_of_memory():
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    # Rows this short leave every layout waiting for the host, so their speeds tie whatever its rate is.
    report = plan_layouts(transformers.LlamaConfig(vocab_size=49152, **sizes), **NODE | {"seq_len": 512})
    fastest = max(each.tokens_per_second for each in report.layouts)
    as_fast = [each for each in report.layouts if each.tokens_per_second > 0.97 * fastest]
    assert min(as_fast, key=total_memory).choice.tp_size > 1
    assert report.recommended.choice.tp_size == 1


def test_a_config_that_transformers_cannot_build_is_explained():
    with pytest.raises(ValueError, match=r"cannot build this emu3 config.*released model's"):
        plan_layouts(transformers.AutoConfig.for_model("emu3"), **NODE)


def test_a_tp_group_stays_inside_a_node():
    report = plan_layouts(QWEN, **NODE, nodes=4)
    assert {each.choice.tp_size for each in report.layouts} == {1, 2}
    assert "--nproc_per_node 2 --nnodes 4" in report.launch_command()


def test_each_remedy_makes_something_fit():
    small = {"gpus": 2, "gpu_memory": 24, "seq_len": 4096, "host_memory": 32}
    report = plan_layouts(QWEN, **small)
    assert report.recommended is None
    with pytest.raises(ValueError, match="No layout fits"):
        report.deepspeed_config()
    memory, host, (nodes, batch), rank = (
        [int(number) for number in re.findall(r"\d+", remedy)] for remedy in report.remedies
    )
    more_nodes = {"nodes": nodes, "gpus": 2 * nodes, "global_batch": batch}
    for change in ({"gpu_memory": memory[0]}, {"host_memory": host[0]}, more_nodes, {"lora_rank": rank[0]}):
        assert plan_layouts(QWEN, **small | change).recommended, change
    assert plan_layouts(QWEN, **small | {"gpu_memory": memory[0] - 1}).recommended is None


def test_qlora_is_offered_when_nothing_else_fits_and_then_fits(qwen):
    flags = ["--gpus", 2, "--gpu-memory", 8, "--seq-len", 1024, "--host-memory", 8]
    for training in [], ["--lora"]:
        said = plan(qwen, *flags, *training, code=1)
        assert "QLoRA (--quantize 4bit)" in said
        assert "LoRA of rank" not in said
    answer = json.loads(plan(qwen, *flags, "--quantize", "4bit", "--json"))
    assert answer["recommended"]["tp_size"] == 2
    assert {each["zero_stage"] for each in answer["layouts"]} == {1, 2}


def test_fp8_is_faster_sends_less_and_keeps_two_bytes_a_weight():
    plain, fp8 = (plan_layouts(QWEN, **NODE, fp8=each) for each in (False, True))
    ((before, after),) = (
        pair for pair in zip(plain.layouts, fp8.layouts, strict=True) if pair[0].choice == Choice(4, 2, 1, 4, 1)
    )
    assert after.tokens_per_second > 1.15 * before.tokens_per_second
    assert after.traffic.tp < 0.75 * before.traffic.tp
    assert after.memory.total - before.memory.total == pytest.approx(2 * 6.525e9 / 4, rel=0.01)
    assert "--autotp_fp8 true" in fp8.launch_command()
    assert "fp8" not in plain.launch_command()


def test_the_table_and_the_json_agree(qwen):
    answer, table = json.loads(plan(qwen, *FLAGS, "--lora", "--json")), plan(qwen, *FLAGS, "--lora")
    best = answer["recommended"]
    assert best in answer["layouts"]
    assert re.search(
        rf"^\* +{best['tp_size']} +{best['zero_stage']} .* {best['memory']['total'] / GIB:.1f} w+", table, re.M
    )
    assert answer["launch_command"] in table
    assert best["memory"]["optimizer"] < 0.1 * best["memory"]["weights"]


def test_the_command_says_what_would_fit_and_writes_nothing(qwen, tmp_path):
    flags = ["--gpus", 1, "--gpu-memory", 24, "--seq-len", 4096, "--host-memory", 32, "--write", tmp_path / "ds.json"]
    assert re.search("No layout fits.*GPUs of.*LoRA", plan(qwen, *flags, code=1), re.DOTALL)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpus", 0], "gpus is 0"),
        (["--gpu-memory", "nan"], "gpu_memory is nan"),
        (["--nodes", 3], "3 nodes cannot share"),
        (["--interconnect", "wifi"], "Give nvlink, pcie, nvlink-pairs, or GB/s"),
        (["--nodes", 4, "--global-batch", 3], "Give a multiple of 4"),
        (["--lora-rank", 0], "lora_rank is 0"),
        (["--quantize", "8bit"], 'Give "4bit"'),
        (["--quantize", "4bit", "--fp8"], "Leave out one"),
    ],
)
def test_bad_options_are_named(qwen, flags, message):
    assert message in plan(qwen, *FLAGS, *flags, code=2)


@pytest.mark.full
def test_the_printed_command_runs_with_the_written_config(tmp_path):
    make_model("smol").config.save_pretrained(tmp_path)
    flags = ["--gpus", 2, "--gpu-memory", 24, "--seq-len", 11, "--global-batch", 3, "--write", tmp_path / "ds.json"]
    launcher, _, ranks, script, *arguments = shlex.split(plan(tmp_path, *flags).splitlines()[-1])
    assert (launcher, script) == ("torchrun", "train.py")
    output = output_of(
        start([*torchrun(ranks), ROOT / "tests/support/launched.py", *arguments, "--output_dir", tmp_path])
    )
    assert "TP 2 x DP 1" in output
    assert "global batch 3 " in output


def test_help_imports_no_torch():
    script = "import sys; sys.modules['torch'] = None; from hf_autotp.cli import app; app(['plan', '--help'])"
    assert "--gpu-memory" in output_of(start(["python", "-c", script], NO_COLOR=1))
