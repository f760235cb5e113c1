"""What the GPU tests share. Their ranks are on one GPU, each posing as a host, so their timings mean nothing."""

import os
import pydoc_data.topics
import shutil

import pytest
import torch

needs_gpu = pytest.mark.skipif(not (torch.version.cuda and shutil.which("nvidia-smi")), reason="needs a CUDA GPU")


def gpu_environment(rank):
    return {
        "CUDA_VISIBLE_DEVICES": os.environ["HF_AUTOTP_TEST_GPUS"].split(",")[0],
        "DS_ACCELERATOR": "cuda",
        "NCCL_HOSTID": f"host-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }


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


def assert_same_curve(name, *runs):
    """Compares the losses of a bf16 run with those of one process."""
    ours, theirs = (run.series("loss") + run.series("eval_loss") for run in runs)

    gap = max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True))
    print(f"{name}: {ours[0]:.3f} -> {ours[-1]:.3f}, one process {theirs[-1]:.3f}, gap {gap:.2%}")
    assert ours[-1] < 0.7 * ours[0]
    assert gap < 0.01  # about one rounding step of bf16
