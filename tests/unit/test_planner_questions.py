"""What the planner can be asked: trainers, optimizers, machines and measured rates; and what it refuses."""

import json
from dataclasses import replace

import pytest
from commands import plan
from shapes import config_of

from hf_autotp import RefusalError, plan_layouts
from hf_autotp.planner.machines import Hardware
from hf_autotp.planner.search import best_of
from hf_autotp.planner.terms import GIB, Choice

LLAMA = config_of("Llama-3-8B, 2 layers", max_position_embeddings=8192)
NODE = {"gpus": 8, "gpu_memory": 80, "seq_len": 4096}
FLAGS = ["--gpus", 8, "--gpu-memory", 80, "--seq-len", 4096]
TP4 = Choice(4, 2, 1, 4, 1)
RATES = {"matmul_tflops": 360, "links": {"2": 200, "4": 20, "8": 10}, "network": 5}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    LLAMA.save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def estimate_of(choice=TP4, model=LLAMA, **options):
    return next(each for each in plan_layouts(model, **NODE | options).layouts if each.choice == choice)


@pytest.mark.parametrize(
    ("trainer", "options", "same_as"),
    [
        ("SFTTrainer", {}, {}),
        ("Seq2SeqTrainer", {}, {}),
        ("DPO", {}, {"pairs": True, "frozen": [LLAMA]}),
        ("dpo", {"frozen": [LLAMA]}, {"pairs": True, "frozen": [LLAMA]}),
        ("grpo", {}, {"generation_batch": 8}),
        ("grpo", {"vllm": True}, {}),
        ("rloo", {"frozen": [LLAMA]}, {"generation_batch": 8, "frozen": [LLAMA, LLAMA]}),
        ("distillation", {"frozen": [LLAMA]}, {"generation_batch": 8, "frozen": [LLAMA]}),
    ],
)
def test_a_trainer_implies_its_pairs_reference_and_generation(trainer, options, same_as):
    assert estimate_of(trainer=trainer, **options) == estimate_of(**same_as)


def test_with_lora_the_reference_is_a_pass_and_no_copy():
    dpo, pairs = estimate_of(trainer="dpo", lora_rank=16), estimate_of(pairs=True, lora_rank=16)
    assert dpo.memory.weights == pairs.memory.weights
    assert dpo.step_seconds > 1.1 * pairs.step_seconds


def test_kto_has_a_further_pass_and_a_reward_model_no_vocabulary_head():
    assert estimate_of(trainer="kto").step_seconds > estimate_of(frozen=[LLAMA]).step_seconds
    reward, pairs = estimate_of(trainer="reward").memory, estimate_of(pairs=True).memory
    assert pairs.weights - reward.weights == pytest.approx(2 * 128256 * 4096 / 4, rel=1e-3)
    assert reward.logits == 0


def test_generation_takes_time_for_each_token():
    none, short, long = (estimate_of(trainer="grpo", **each) for each in ({"vllm": True}, {"completion_len": 100}, {}))
    extra = short.step_seconds - none.step_seconds
    assert extra > 0
    assert long.step_seconds - none.step_seconds == pytest.approx(extra * 2048 / 100)


@pytest.mark.parametrize(
    ("name", "size"), [("AdamW", 12), ("sgd", 4), ("lion_32bit", 8), ("paged_adamw_8bit", 6.03), ("ademamix", 16)]
)
def test_the_optimizer_sets_the_bytes_of_a_trained_weight(name, size):
    memory = estimate_of(optimizer=name).memory
    assert memory.optimizer / (memory.weights / 2 / TP4.dp_size) == pytest.approx(size, rel=1e-3)


def test_the_answer_has_the_step_the_host_and_what_was_never_measured(llama):
    flags = *FLAGS, "--trainer", "kto", "--optimizer", "lion_8bit"
    best, said = json.loads(plan(llama, *flags, "--json"))["recommended"], plan(llama, *flags)
    assert best["step_seconds"] == pytest.approx(4096 / best["tokens_per_second"])
    assert f"A step of 8 rows takes about {best['step_seconds']:.2f} s" in said
    assert f"A node needs {best['host_bytes'] / GIB:.0f} GiB of host memory" in said
    assert "memory and time with 8-bit Lion; the GPU's matmul rate; the link's rate." in said
    assert said.rstrip().endswith("--optim lion_8bit")


@pytest.mark.parametrize("link", ["pcie", "nvlink-pairs", "nvlink"])
@pytest.mark.covering("pcie")
def test_70b_lora_on_four_cards_of_48_gib_is_split_and_not_offloaded(link):
    job = {"gpus": 4, "gpu_memory": 48, "seq_len": 2048, "lora_rank": 16, "tflops": 362, "interconnect": link}
    choice = plan_layouts(config_of("Llama-2-70B"), **job).recommended.choice
    assert (choice.tp_size, choice.zero_stage, choice.offload) == (4, 1, "none")


@pytest.mark.parametrize(
    ("riskier", "gain", "is_worth_it"),
    [
        ({"tp_size": 8}, 1.02, False),
        ({"tp_size": 8}, 1.1, True),
        ({"zero_stage": 3, "tp_size": 2}, 1.02, False),
        ({"zero_stage": 3, "offload": "all"}, 1.2, False),
        ({"zero_stage": 3, "offload": "all"}, 1.5, True),
    ],
)
def test_a_riskier_layout_must_be_clearly_faster(riskier, gain, is_worth_it):
    simple = estimate_of()
    other = replace(simple, choice=replace(TP4, **riskier), tokens_per_second=gain * simple.tokens_per_second)
    assert best_of([other, simple]) is (other if is_worth_it else simple)


def test_a_row_beyond_the_models_positions_is_warned_of(llama):
    assert plan_layouts(LLAMA, **NODE | {"seq_len": 8192}).warnings == ()
    assert "8,193 tokens is longer than the model's 8,192 positions" in plan(llama, *FLAGS, "--seq-len", 8193)
    assert "1,024 positions" in plan_layouts("gpt2", **NODE).warnings[0]
    yarn = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 8192}
    scaled = config_of("Llama-3-8B, 2 layers", max_position_embeddings=8192, rope_parameters=yarn)
    assert plan_layouts(scaled, **NODE | {"seq_len": 32768}).warnings == ()


def test_experts_that_are_not_dealt_cost_more_and_are_in_the_command():
    model = config_of("Qwen3-30B-A3B, 4 layers")
    assert sum(estimate_of(model=model, deal_experts=False).traffic) > sum(estimate_of(model=model).traffic)
    assert "--autotp_deal_experts false" in plan_layouts(model, **NODE, deal_experts=False).launch_command()


def test_pictures_count_only_if_their_patches_are_given():
    model = config_of("Qwen3-VL-2B")
    assert "give --patches" in plan_layouts(model, **NODE).warnings[0]
    assert "counts for nothing" in plan_layouts(LLAMA, **NODE, patches=64).warnings[0]
    assert estimate_of(model=model, patches=4096).memory.total > estimate_of(model=model).memory.total + 4 * GIB


@pytest.mark.parametrize(("tp_size", "rate"), [(8, 25), (4, 50), (1, 200)])
def test_a_ring_between_nodes_has_the_nics_of_its_members(tp_size, rate):
    assert Hardware(16, 80, nodes=2).rate_between_replicas(tp_size) == rate
    assert Hardware(16, 80, nodes=2, interconnect=16).rate_between_replicas(tp_size) == (25 if tp_size == 8 else 16)


def test_a_tp_group_that_spans_nodes_has_the_networks_rate():
    hardware = Hardware(8, 80, nodes=4)
    assert (hardware.rate_among(4), hardware.rate_between_replicas(4)) == (50, 25)


def test_only_a_bridged_pair_has_nvlink():
    hardware = plan_layouts(LLAMA, **NODE, interconnect="nvlink-pairs").hardware
    assert [hardware.rate_among(size) for size in (2, 4, 8)] == [300, 16, 16]
    assert hardware.rate_between_replicas(2) == 16
    assert estimate_of(interconnect="nvlink-pairs") == estimate_of(interconnect="pcie")


@pytest.mark.parametrize(
    ("gpus", "options", "nodes", "warns"),
    [
        (4096, {}, 512, True),
        (16, {}, 1, True),
        (8, {}, 1, False),
        (32, {"nodes": 8}, 8, False),
        (72, {"gpus_per_node": 72}, 1, False),
    ],
)
def test_many_gpus_are_not_one_node(gpus, options, nodes, warns):
    report = plan_layouts(LLAMA, **NODE | {"gpus": gpus}, **options)
    assert (report.hardware.nodes, bool(report.warnings)) == (nodes, warns)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_measured_rates_take_the_place_of_assumed_ones(encoding, tmp_path):
    (file := tmp_path / "rates.json").write_text(json.dumps(RATES), encoding)
    measured, given = estimate_of(rates=file), estimate_of(tflops=500, interconnect=20)
    assert (measured.compute_seconds, measured.unmeasured) == (given.compute_seconds, ())
    assert measured.traffic.seconds(plan_layouts(LLAMA, **NODE, rates=file).hardware, 4) == pytest.approx(
        (measured.traffic.tp / 20e9, measured.traffic.dp / 10e9)
    )
    with pytest.raises(RefusalError, match=r"tflops is given, and .* has a measured rate for it"):
        plan_layouts(LLAMA, **NODE, rates=file, tflops=100)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "Expecting value"), ("[]", "all of it"), ('{"matmul_tflops": 0}', "matmul_tflops"), (None, "No such file")],
)
def test_a_bad_file_of_rates_is_named(text, cause, tmp_path):
    if text is not None:
        (tmp_path / "rates.json").write_text(text)
    with pytest.raises(RefusalError, match=f"rates.json cannot be read .*{cause}"):
        plan_layouts(LLAMA, **NODE, rates=tmp_path / "rates.json")


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        *((name, 10**30, "at most") for name in ("gpus", "seq-len", "global-batch", "lora-rank", "generation-batch")),
        *((name, 10**400, "at most") for name in ("patches", "completion-len", "nodes", "gpus-per-node")),
        *((name, size, "at most") for name in ("gpu-memory", "tflops", "network") for size in (1e308, 1e-320)),
        ("gpus-per-node", 3, "gpus must be that times"),
        ("trainer", "ppo", "Give one of trainer, sft, dpo"),
        ("trainer", "distillation", "needs a teacher"),
        ("optimizer", "adafactor", "needs whole weight matrices"),
        ("optimizer", "magic", "Give a value of `optim`"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_absurd_or_unknown_value_is_named(llama, flag, value, message):
    assert message in plan(llama, *FLAGS, f"--{flag}", value, code=2)


def test_an_absurd_config_is_refused():
    for change, message in ({"num_hidden_layers": 10**9}, "at most 1,024"), ({"vocab_size": 2**62}, "cannot build"):
        with pytest.raises(RefusalError, match=message):
            plan_layouts(config_of("Llama-3-8B", **change), **NODE)


def test_the_largest_sizes_get_an_answer():
    report = plan_layouts(LLAMA, gpus=2**20, gpu_memory=1, seq_len=2**30, global_batch=2**30)
    assert report.remedies
    assert max(each.choice.micro_batch for each in report.layouts) == 1024
