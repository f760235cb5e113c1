"""Real NCCL ranks. They share one GPU, each posing as a host of its own, so their timings mean nothing."""

import os
import pydoc_data.topics
import shutil
from functools import partial

import pytest
import torch
from cases import FAMILIES, Case, assert_same_run, make_model, make_trainer, rank, train, zero
from ranks import Ranks

pytestmark = pytest.mark.skipif(not (torch.version.cuda and shutil.which("nvidia-smi")), reason="needs a CUDA GPU")


def gpu_environment(rank):
    return {
        "CUDA_VISIBLE_DEVICES": os.environ["HF_AUTOTP_TEST_GPUS"].split(",")[0],
        "DS_ACCELERATOR": "cuda",
        "NCCL_HOSTID": f"host-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }


@pytest.fixture(scope="module")
def two():
    with Ranks(2, environment=gpu_environment, start_method="spawn") as ranks:
        yield ranks


@pytest.fixture(scope="module")
def one():
    with Ranks(1, environment=gpu_environment, start_method="spawn") as ranks:
        yield ranks


def smol_sized():
    """SmolLM2-135M's width and heads, with 6 of its layers and a vocabulary of bytes."""
    sizes = {"hidden_size": 576, "head_dim": 64, "intermediate_size": 1536, "num_hidden_layers": 6, "vocab_size": 256}
    # Rounded, as a released checkpoint is. The engine rounds its start to bf16 and the plain Trainer does not.
    return make_model("smol", **sizes, initializer_range=0.02).bfloat16().float()


def real_text(length=255, count=400):
    text = "".join(pydoc_data.topics.topics.values()).encode()
    rows = (list(text[start : start + length]) for start in range(0, length * count, length))
    return [{"input_ids": ids, "labels": ids} for ids in rows]


BF16 = {
    "bf16": True,
    "eval_strategy": "epoch",
    "optim": "adamw_torch_fused",
    "learning_rate": 2e-4,
    "warmup_steps": 5,
    "max_grad_norm": 1.0,
}
VARIANTS = {
    "zero1": {},
    "zero2_checkpointed": {**zero(2), "activation_checkpointing": True},
    "liger": {"use_liger_kernel": True},  # last, because Liger patches transformers for the whole process
}


@pytest.mark.parametrize("family", FAMILIES)
def test_fp32_equals_one_process(two, one, family, tmp_path):
    case = Case(partial(make_model, family), micro_batch=4)
    runs = two.run(train, case, tmp_path / "ranks", 2)
    assert_same_run(runs, one.run(train, case, tmp_path / "one")[0], case.model())


def sample(folder, tp=None):
    model = make_trainer(Case(), folder, tp).model
    cache = {} if tp is None else {"use_cache": True, "cache_implementation": "static"}
    torch.manual_seed(5 + rank())
    return model.generate(torch.tensor([[5, 6, 7]], device="cuda"), do_sample=True, max_new_tokens=12, **cache).tolist()


def test_sampling_gives_the_tokens_of_one_process(two, one, tmp_path):
    assert two.run(sample, tmp_path, 2) == one.run(sample, tmp_path) * 2


def test_dropout_is_replayed_under_gradient_checkpointing(two, tmp_path):
    model = partial(make_model, attention_dropout=0.3, attn_implementation="eager")
    plain, replayed = (
        two.run(train, Case(model, arguments={"activation_checkpointing": on}, micro_batch=4), tmp_path / str(on), 2)
        for on in (False, True)
    )
    assert_same_run(replayed, plain[0], model())


def test_fp16_and_offload_follow_one_process(two, one, tmp_path):
    config = {"fp16": {"initial_scale_power": 10}, **zero(2, offload_optimizer={"device": "cpu"})["deepspeed"]}
    (run, _) = two.run(train, Case(engine={"fp16": True, "deepspeed": config}, micro_batch=4), tmp_path / "ranks", 2)
    (reference,) = one.run(train, Case(), tmp_path / "one")
    for key in ("loss", "grad_norm"):
        assert run.series(key) == pytest.approx(reference.series(key), rel=1e-2)


@pytest.mark.parametrize("variant", VARIANTS)
def test_bf16_follows_the_loss_curve_of_one_process(two, one, variant, tmp_path):
    if variant == "liger":
        pytest.importorskip("liger_kernel")
    held_out = {"eval_dataset": real_text(count=404)[400:]}
    case = Case(smol_sized, real_text, BF16, VARIANTS[variant], micro_batch=8, options=lambda model: held_out)
    runs = two.run(train, case, tmp_path / "ranks", 2)[0], one.run(train, case, tmp_path / "one")[0]
    ours, theirs = (run.series("loss") + run.series("eval_loss") for run in runs)

    gap = max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True))
    print(f"{variant}: {ours[0]:.3f} -> {ours[-1]:.3f}, one process {theirs[-1]:.3f}, gap {gap:.2%}")
    assert ours[-1] < 0.7 * ours[0]
    assert gap < 0.01  # about one rounding step of bf16
