"""The planner's figures against those of GPU runs and of real ranks."""

from functools import cache, partial

import pytest
from cases import Case, lora_model, make_model, make_rows, make_trainer, on, zero, zero3
from planner_runs import JOBS
from predictions import MEASURED, in_planners_terms
from wire_counter import WireCounter

from hf_autotp.planner.evidence import MEASURED_IN_MEMORY, TIMED, features_in
from hf_autotp.planner.search import best_of, estimate
from hf_autotp.planner.sizes import measure_shards
from hf_autotp.planner.terms import GIB, Choice, Workload
from hf_autotp.planner.wire import traffic
from hf_autotp.sharding.plan import build_plan
from hf_autotp.training.planner_inputs import choice_of


@cache
def terms_of(line):
    return in_planners_terms(MEASURED[line])


def predict(record):
    return estimate(*terms_of(MEASURED.index(record)))


@pytest.mark.parametrize("record", MEASURED, ids=lambda record: record["model"])
def test_memory_and_traffic_are_close_to_a_gpu_run(record):
    predicted = predict(record)
    assert predicted.memory.total / GIB == pytest.approx(record["peak_gib"], rel=0.1)
    if "sent_gib" in record:
        assert sum(predicted.traffic) / GIB == pytest.approx(record["sent_gib"], rel=0.1)


def timed(record):
    choice = Choice(**record["choice"])
    is_known_miss = (record["model"], choice.tp_size, choice.zero_stage) == ("Llama-2-70B, 16 layers", 2, 3)
    miss = pytest.mark.xfail(is_known_miss, strict=True, reason="ZeRO-3 with TP over PCIe: see docs/benchmarks.md")
    return pytest.param(record, id=record["model"], marks=miss)


@pytest.mark.parametrize("record", [timed(record) for record in MEASURED if "tokens_per_second" in record])
def test_speed_is_close_to_a_gpu_run(record):
    assert predict(record).tokens_per_second == pytest.approx(record["tokens_per_second"], rel=0.2)


def test_of_one_jobs_measured_layouts_the_fastest_is_picked():
    records = [each for each in MEASURED if each["model"] == "Qwen2.5-7B" and "lora_dropout" not in each]
    records = [each for each in records if each.get("link") == "NVLink" and each["choice"]["tp_size"] == 4]
    records = [each for each in records if each["choice"]["micro_batch"] * each["choice"]["accumulation"] == 4]
    estimates = list(map(predict, records))
    speeds = [record["tokens_per_second"] for record in records]
    assert speeds[estimates.index(best_of(estimates))] >= 0.9 * max(speeds) > min(speeds)


@pytest.mark.parametrize("name", JOBS)
def test_the_recommended_layout_is_within_a_tenth_of_the_fastest_measured(name):
    speeds = {Choice(**each["choice"]): each["tokens_per_second"] for each in MEASURED if each.get("job") == name}
    assert speeds[JOBS[name].plan().recommended.choice] >= 0.9 * max(speeds.values()) > min(speeds.values())


def test_what_the_planner_calls_measured_is_what_the_runs_have():
    features = [(features_in(*terms_of(line)[:3]), "tokens_per_second" in each) for line, each in enumerate(MEASURED)]
    assert set().union(*(names for names, _ in features)) == MEASURED_IN_MEMORY
    assert set().union(*(names for names, is_timed in features if is_timed)) == TIMED


def shard_sizes(model, tp):
    return measure_shards(model, build_plan(model, tp))


def counted_and_predicted_bytes(case, folder, tp):
    trainer, counter = make_trainer(case, folder, tp), WireCounter("cpu")
    trainer.add_callback(on("on_step_begin", counter.__enter__, 1))
    trainer.add_callback(on("on_step_end", lambda: counter.__exit__(None, None, None), 2))
    trainer.train()
    choice = choice_of(trainer._autotp.job, trainer.args)
    return counter.sent, sum(traffic(shard_sizes(case.model(), tp), Workload(32, 8, value_bytes=4), choice))


WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 16, "num_hidden_layers": 3}
WIRED = {
    "ZeRO-1": (partial(make_model, "qwen3", **WIDE), {}),
    "ZeRO-2": (partial(make_model, "qwen3", **WIDE), zero(2)),
    "ZeRO-3": (partial(make_model, "qwen3", **WIDE), zero3(stage3_prefetch_bucket_size=0)),
    "checkpointing": (partial(make_model, "qwen3", **WIDE), {"activation_checkpointing": True}),
    "LoRA": (lora_model, {}),
    "experts": (partial(make_model, "mixtral", **WIDE), {}),
    "dealt experts": (partial(make_model, "mixtral", **WIDE, num_local_experts=8), {}),
    "whole activations": (partial(make_model, "gpt2", n_embd=96, layerdrop=0.1), {}),
    "a mixer": (partial(make_model, "qwen3.5", hidden_size=128), {}),
}


@pytest.mark.parametrize("name", WIRED)
@pytest.mark.covering("ZeRO-1", "LoRA")
def test_predicted_traffic_is_what_real_ranks_send(tp2xdp2, name, tmp_path):
    model, engine = WIRED[name]
    case = Case(model, partial(make_rows, 16, (32,)), engine=engine, micro_batch=2)
    counted, predicted = tp2xdp2.run(counted_and_predicted_bytes, case, tmp_path, 2)[0]
    assert predicted == pytest.approx(counted, rel=0.1)


def held_weights(name, folder):
    return sum(weight.numel() for weight in make_trainer(Case(partial(make_model, name)), folder, 2).model.parameters())


@pytest.mark.parametrize("name", ["smol", "gpt_neox", "qwen3_moe", "deepseek_v3", "flan-t5"])
def test_a_shares_weights_are_those_of_the_largest_rank(tp2, name, tmp_path):
    assert shard_sizes(make_model(name), 2).weights == pytest.approx(
        max(tp2.run(held_weights, name, tmp_path)), rel=0.01
    )
