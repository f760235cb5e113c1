"""Trains a tiny Llama on the job's own ranks, and compares it with plain PyTorch in one process."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from math import isclose
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

from hf_autotp.log import logger, quietly
from hf_autotp.training.arguments import TrainingArguments
from hf_autotp.training.mixin import Trainer
from hf_autotp.verify.trial import TOLERANCE, worst_difference
from hf_autotp.weights.editing import full_weights

STEPS = 2
_RATE, _VOCABULARY, _TOKENS = 0.5, 512, 32


def difference_from_one_process(tp_size: int, device: torch.device, seconds: int) -> str | None:
    """Returns what differs on this rank among the losses and the weights' updates. All ranks must call it."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64 * tp_size, "intermediate_size": 128 * tp_size, "vocab_size": _VOCABULARY}
    heads = {"num_attention_heads": 2 * tp_size, "num_key_value_heads": tp_size}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes, **heads))
    batches = torch.randint(_VOCABULARY, (STEPS, dist.get_world_size() // tp_size, _TOKENS))
    start, alone = deepcopy(model).to(device).state_dict(), deepcopy(model).to(device)
    true_losses = _train_alone(alone, batches.to(device))
    losses = _train_on_ranks(model, batches, tp_size, seconds)
    with full_weights(model, write_back=False) as trained:
        ours, true = ({name: each[name] - start[name] for name in start} for each in (trained, alone.state_dict()))
    for step, (loss, true_loss) in enumerate(zip(losses, true_losses, strict=True), start=1):
        if not isclose(loss, true_loss, rel_tol=TOLERANCE):
            return f"the loss is {loss:.4f} at step {step}, not {true_loss:.4f}"
    worst = worst_difference(ours, true)
    return None if worst is None else f"the update of {worst[0]} is off by {worst[1]:.1%}"


def _train_alone(model: nn.Module, batches: Tensor) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=_RATE), []
    for ids in batches:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def _train_on_ranks(model: nn.Module, batches: Tensor, tp_size: int, seconds: int) -> list[float]:
    with TemporaryDirectory(prefix="hf-autotp-doctor-") as folder, quietly(), _without_summary():
        args = TrainingArguments(
            folder,
            autotp_size=tp_size,
            per_device_train_batch_size=1,
            max_steps=STEPS,
            optim="sgd",  # Adam would hide a gradient's wrong scale
            learning_rate=_RATE,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            ddp_timeout=seconds,
        )
        rows = [{"input_ids": ids, "labels": ids} for ids in batches.flatten(0, 1)]
        trainer = Trainer(model=model, args=args, train_dataset=rows)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [log["loss"] for log in trainer.state.log_history[:STEPS]]


@contextmanager
def _without_summary() -> Iterator[None]:
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
