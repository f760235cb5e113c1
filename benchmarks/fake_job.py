"""Makes this process rank 0 of a job whose other ranks do not exist, and whose collectives move no data."""

import os
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore


def join_fake_job(ranks: int) -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks))
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())


def answer_with_own_values() -> None:
    """The fake backend may leave a result unwritten. ZeRO-3 would find NaN, skip its steps, and hold no Adam state."""
    gather, scatter = dist.all_gather_into_tensor, dist.reduce_scatter_tensor

    def all_gather(output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any) -> Any:
        for row in output_tensor.view(-1, input_tensor.numel()):
            row.copy_(input_tensor.view(-1))
        return gather(output_tensor, input_tensor, **options)

    def reduce_scatter(output: torch.Tensor, input: torch.Tensor, **options: Any) -> Any:
        output.view(-1).copy_(input.view(-1)[: output.numel()])
        return scatter(output, input, **options)

    dist.all_gather_into_tensor, dist.reduce_scatter_tensor = all_gather, reduce_scatter


class WithoutPeers(transformers.TrainerCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        # DeepSpeed's comparison of the first batch waits for answers from the other ranks.
        for key, hook in list(model._forward_pre_hooks.items()):
            if "check_dataloader" in getattr(hook, "__name__", ""):
                del model._forward_pre_hooks[key]


def require_steps(engine: Any, steps: int) -> None:
    if engine.skipped_steps or engine.global_steps != steps:
        raise RuntimeError("The engine skipped optimizer steps, so the figures are not those of training.")
