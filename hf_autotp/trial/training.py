"""What each process of a trial does: the same two steps, on a rank or with the plain Trainer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import hf_autotp
from hf_autotp.parallel.miniature import build_miniature, sample_inputs
from hf_autotp.plan.build import build_plan
from hf_autotp.plan.configs import text_config_of
from hf_autotp.plan.subject import Subject

# The first step shows what a pass leaves behind. It changes no weight, for a deep random model would blow up the
# rounding of that change until one process differed from itself.
_STEPS, _WARMUP_STEPS = 2, 1


class RefusalError(Exception):
    """The model has no plan."""


@dataclass(frozen=True)
class Report:
    logs: list[dict[str, float]]
    parameters: int  # that this process holds
    splits_tokens: bool = False
    remarks: tuple[str, ...] = ()


def train_alone(subject: Subject, tp_size: int, folder: Path) -> Report:
    model = _miniature(subject, tp_size)
    model.save_pretrained(folder / "start")
    return Report(_train(transformers, model, folder / "alone"), model.num_parameters())


def train_on_rank(subject: Subject, tp_size: int, folder: Path) -> Report:
    model = _miniature(subject, tp_size)
    try:
        plan = build_plan(model, tp_size)
    except ValueError as error:
        raise RefusalError(error) from error
    remarks = tuple(plan.remarks())
    logs = _train(hf_autotp, model, folder / "split", autotp_size=tp_size, autotp_check=False)
    held = sum(parameter.numel() for parameter in model.parameters())
    return Report(logs, held, any(stack.splits_tokens for stack in plan.stacks), remarks)


def _miniature(subject: Subject, tp_size: int) -> Any:
    model_class, config = subject.load()
    if hasattr(text := text_config_of(config), "output_router_logits"):
        text.output_router_logits = True  # which adds the auxiliary loss
    return build_miniature(model_class, config, tp_size)


def _train(library: Any, model: Any, folder: Path, **engine: Any) -> list[dict[str, float]]:
    args = library.TrainingArguments(
        output_dir=str(folder),
        per_device_train_batch_size=1,
        num_train_epochs=1,
        optim="sgd",  # Adam would hide a gradient's wrong scale
        learning_rate=0.5,
        warmup_steps=_WARMUP_STEPS,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
        **engine,
    )
    batches = [_with_labels(sample_inputs(model, seed)) for seed in range(_STEPS)]
    trainer = library.Trainer(model=model, args=args, train_dataset=batches, data_collator=lambda rows: rows[0])
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history[:_STEPS]


def _with_labels(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if "decoder_input_ids" in inputs:
        return inputs | {"labels": inputs["decoder_input_ids"].roll(-1, 1)}
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}
