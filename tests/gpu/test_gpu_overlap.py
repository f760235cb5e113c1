"""Hidden collectives on real NCCL ranks, and the benchmark's path for real ranks."""

import json
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from cases import (
    Case,
    assert_same_run,
    lora_model,
    make_model,
    make_rows,
    make_trainer,
    pad_rows,
    train,
    with_lora,
    zero,
)
from commands import ROOT, output_of, start
from gpus import BF16, assert_same_curve, gpu_environment, needs_gpu, real_text
from overlapping import DELAY, LINKS, late_collectives, overlapping

from hf_autotp.parallel import collectives

pytestmark = needs_gpu

WIDTH = 256
QWEN = Case(partial(make_model, "qwen2"), partial(make_rows, 16, (23, 37, 29)), micro_batch=4)
DELAYED = {
    "with a backlog": QWEN,
    "without": replace(QWEN, engine=zero(2, overlap_comm=True)),
    "LoRA with checkpointing": replace(QWEN, model=lora_model, engine={"activation_checkpointing": True}),
}
DELAYS = {
    "collectives": late_collectives,
    "matmuls": partial(patch, "hf_autotp.parallel.matmul.overlap._HEAD_START", DELAY),
}


@pytest.mark.parametrize("late", DELAYS)
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("name", DELAYED)
def test_no_buffer_is_read_or_freed_early_when_one_stream_is_late(two, one, name, link, late, tmp_path):
    def script():
        with overlapping(link), DELAYS[late]():
            return train(DELAYED[name], tmp_path / "ranks", 2)

    assert_same_run(two.run(script), one.run(train, DELAYED[name], tmp_path / "one")[0], DELAYED[name].model())


def test_the_delay_shows_a_buffer_that_is_read_early(two, tmp_path):
    def script():
        trainer, finish = make_trainer(QWEN, tmp_path, 2), collectives._finish
        with (
            torch.no_grad(),
            ExitStack() as too_late,
            overlapping(),
            late_collectives(),
            patch.object(collectives, "_finish", lambda work, overlap: finish(work, overlap and too_late)),
        ):
            batch = {key: value.cuda() for key, value in pad_rows(QWEN.data()[:4]).items()}
            return trainer.model(**batch).loss.isnan().item()

    assert two.run(script) == [True, True]


def small_qwen(initializer_range=0.02):
    sizes = {"hidden_size": WIDTH, "head_dim": 32, "num_key_value_heads": 4, "intermediate_size": 704}
    return make_model("qwen2", **sizes, vocab_size=256, initializer_range=initializer_range).bfloat16().float()


def adapted_qwen():
    base = small_qwen(0.05)  # a frozen head of smaller weights could give no low loss
    return with_lora(base, r=16, lora_alpha=64, init_lora_weights=True).bfloat16().float()


@pytest.mark.parametrize(
    ("layout", "model"),
    [("two", small_qwen), ("two", adapted_qwen), ("two_by_two", small_qwen), ("four", small_qwen)],
)
def test_bf16_follows_one_process_over_50_steps(request, one, layout, model, tmp_path):
    ranks, held_out = request.getfixturevalue(layout), {"eval_dataset": real_text(count=404)[400:]}
    arguments = BF16 | {"learning_rate": 5e-4}
    case = Case(model, real_text, arguments, micro_batch=8 // ranks.dp, options=lambda model: held_out)

    def script(tp):
        with overlapping(width=WIDTH):
            return train(case, tmp_path / "ranks", tp)

    run, (reference,) = ranks.run(script, ranks.tp)[0], one.run(train, case, tmp_path / "one")
    assert len(run.series("loss")) == 50
    assert_same_curve(f"{model.__name__} on {layout}", run, reference)


def test_the_benchmark_runs_on_real_ranks(tmp_path):
    command = ["python", ROOT / "benchmarks/compare.py", "--works", "check", "--gpus", 0, 0]
    environment = {name: gpu_environment(0)[name] for name in ("CUDA_VISIBLE_DEVICES", "DS_ACCELERATOR")}
    output = output_of(start([*command, "--chart", tmp_path / "chart.png"], **environment))

    assert "with 2 real ranks" in output
    ours, peer = (json.loads(line)["result"] for line in (tmp_path / "chart.jsonl").read_text().splitlines())
    assert min(ours[key] for key in ("wire", "matmul", "sent_gib", "tokens_per_second")) > 0  # from NCCL's own kernels
    assert peer["tokens_per_second"] > 0
    assert (tmp_path / "chart.png").exists()
