"""The benchmark's model of the wire, against the bytes that real ranks send, and its works."""

import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from cases import Case, make_model, make_rows, make_trainer, on, zero, zero3
from commands import ROOT, output_of, start
from fake_job import WithoutPeers, join_fake_job
from processes import Ranks
from real_ranks import measure_on
from shapes import MODELS
from wire import LATENCY, NVLINK, PCIE, Traffic, Wire
from wire_counter import WireCounter
from works import CHECK, RANKS, WORKS

from hf_autotp import _upstream

MODEL = partial(make_model, "qwen3", hidden_size=128, intermediate_size=256, head_dim=16)
ENGINES = {"ZeRO-1": {}, "ZeRO-2": zero(2), "ZeRO-3": zero3(stage3_prefetch_bucket_size=0)}


def simulate(ranks):
    """Makes this process the first of `ranks`. The package is imported already, so its references are renewed."""
    wire = Wire("cpu")
    wire.install()
    _upstream.group_all_gather = dist.ProcessGroup._allgather_base
    _upstream.group_reduce_scatter = dist.ProcessGroup._reduce_scatter_base
    join_fake_job(ranks)
    return wire


def train_with(engine, folder, at_second_step, after_it, callback):
    trainer = make_trainer(Case(MODEL, partial(make_rows, 16, (32,)), engine=engine, micro_batch=2), folder, 2)
    trainer.add_callback(on("on_step_begin", at_second_step, 1))
    trainer.add_callback(on("on_step_end", after_it, 2))
    trainer.add_callback(callback)
    trainer.train()


def counted_bytes(engine, folder):
    counter = WireCounter("cpu")
    train_with(
        engine, folder, counter.__enter__, lambda: counter.__exit__(None, None, None), transformers.TrainerCallback
    )
    return counter.sent


def modelled_bytes(engine, folder):
    wire, sent = simulate(4), []
    wire.fills_in_place_gathers = True
    train_with(engine, folder, *[lambda: sent.append(wire.traffic.sent)] * 2, WithoutPeers)
    return sent[1] - sent[0]


@pytest.mark.parametrize("stage", ENGINES)
@pytest.mark.covering("ZeRO-1")
def test_the_wire_carries_the_bytes_that_real_ranks_send(tp2xdp2, stage, tmp_path):
    counted = tp2xdp2.run(counted_bytes, ENGINES[stage], tmp_path / "real")[0]
    with Ranks(1) as alone:
        (modelled,) = alone.run(modelled_bytes, ENGINES[stage], tmp_path / "simulated")
    assert counted > 1_000_000
    assert modelled == pytest.approx(counted, rel=0.01)  # real ranks also send the batches, and wait for each other


def test_each_collective_takes_a_latency_and_its_bytes_at_the_links_rate():
    def script():
        wire, full, shard = simulate(4), torch.ones(1000), torch.ones(250)  # 4,000 bytes
        collectives = {
            "all-gather": lambda: _upstream.all_gather_into(full, shard),
            "reduce-scatter": lambda: _upstream.reduce_scatter_into(shard, full),
            "all-reduce": lambda: dist.all_reduce(full),
            "all-to-all": lambda: dist.all_to_all_single(full.clone(), full),
            "reduce": lambda: dist.reduce(full, 0),
            "broadcast": lambda: dist.broadcast(full, 0),
        }
        traffic = {}
        for wire.link in (NVLINK, PCIE):
            for name, call in collectives.items():
                wire.traffic = traffic[wire.link, name] = Traffic()
                call()
        return traffic

    with Ranks(1) as alone:
        (traffic,) = alone.run(script)
    for (link, name), each in traffic.items():
        sent = 6000 if name == "all-reduce" else 3000
        timed = 4800 if (link, name) == (NVLINK, "all-reduce") else sent
        assert (each.collectives, each.sent) == (1, sent), name
        assert each.seconds - LATENCY == pytest.approx(timed / link.rate), name


def test_a_collective_that_the_wire_lacks_is_seen_by_the_counter():
    def script():
        wire, shard = simulate(4), torch.ones(250)
        with WireCounter("cpu") as counter:
            dist.all_reduce(shard)
            dist.all_gather([shard.clone() for _ in range(4)], shard)
        return wire.traffic.collectives, counter.collectives

    with Ranks(1) as alone:
        assert alone.run(script) == [(1, 1)]


@pytest.mark.parametrize("name", WORKS)
def test_a_peer_does_the_same_work(name):
    work = WORKS[name]
    assert transformers.AutoConfig.for_model(**MODELS[work.ours.model]).num_hidden_layers
    if work.peer is not None:
        assert work.peer.rows == max(work.ours.rows, RANKS)
        assert not work.peer.setup.is_ours


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
@pytest.mark.parametrize("name", ["qwen-7b-32-rows", "llama-8b-8k-tokens", "qwen-7b-against-stock-autotp"])
def test_on_fewer_gpus_a_peer_still_does_the_same_work(name, ranks):
    work = WORKS[name].on_real_ranks(ranks)
    assert work.peer.rows == max(work.ours.rows, ranks // work.peer.setup.tp_size)
    assert (work.ours.link, ranks % work.ours.setup.tp_size) == (None, 0)


@pytest.mark.full
def test_real_ranks_are_measured_with_no_model_of_the_wire():
    figures = measure_on([0, 1], CHECK.on_real_ranks(2).ours)
    assert figures["tokens_per_second"] == pytest.approx(4 * 128 / 2 / figures["seconds"])
    # Two micro-batches of [256, 128] in bf16, of which a collective sends half; ten for each of two layers.
    assert figures["sent_gib"] * 2**30 > 2 * (256 * 128 * 2 / 2) * 10 * 2


@pytest.mark.full
def test_the_benchmark_of_saves_runs_both_modes(tmp_path):
    output = output_of(
        start(["python", ROOT / "benchmarks/save_pause.py", "--check", "--saves", 1, "--folder", tmp_path])
    )
    assert re.findall(r"(\w+): [\d.]+ GB a checkpoint; pauses of", output) == ["foreground", "background"]
