"""Trains two steps for `hf-autotp check`, on a rank or with the plain Trainer, and compares the results."""

from dataclasses import dataclass
from enum import StrEnum, auto
from functools import partial
from math import isclose
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import transformers
from deepspeed import DeepSpeedEngine
from safetensors.torch import load_file

import hf_autotp
from hf_autotp.cli.check_ranks import ProcessError, run_on_ranks
from hf_autotp.engine.sharded_model import records_in
from hf_autotp.errors import RefusalError
from hf_autotp.sharding.model_configs import ModelSource, text_config_of
from hf_autotp.verify.tiny_model import build_tiny_model, sample_inputs, with_labels
from hf_autotp.verify.trial import TOLERANCE, worst_difference

# The first step shows what a pass leaves behind. It changes no weight, for a deep random model would blow up the
# rounding of that change until one process differed from itself.
_STEPS, _WARMUP_STEPS = 2, 1


@dataclass(frozen=True)
class RunLog:
    logs: list[dict[str, float]]
    parameters: int  # that this process holds
    sequence_parallel: bool = False
    remarks: tuple[str, ...] = ()


def train_alone(source: ModelSource, tp_size: int, folder: Path) -> RunLog:
    model = _tiny_model(source, tp_size)
    model.save_pretrained(folder / "start")
    return RunLog(_train(transformers, model, folder / "alone"), model.num_parameters())


def train_on_rank(source: ModelSource, tp_size: int, folder: Path) -> RunLog:
    model = _tiny_model(source, tp_size)
    logs = _train(hf_autotp, model, folder / "split", autotp_size=tp_size, autotp_check=False)
    held = sum(parameter.numel() for parameter in model.parameters())
    (sharded,) = records_in(model)
    assert sharded.plan is not None
    return RunLog(logs, held, sharded.plan.capabilities.sequence_parallel, tuple(sharded.plan.remarks))


def _tiny_model(source: ModelSource, tp_size: int) -> transformers.PreTrainedModel:
    model_class, config = source.load()
    if hasattr(text := text_config_of(config), "output_router_logits"):
        text.output_router_logits = True  # which adds the auxiliary loss
    return build_tiny_model(model_class, config, tp_size)


def _train(
    library: ModuleType, model: transformers.PreTrainedModel, folder: Path, **engine: DeepSpeedEngine
) -> list[dict[str, float]]:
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
    batches = [with_labels(sample_inputs(model, seed)) for seed in range(_STEPS)]
    trainer = library.Trainer(model=model, args=args, train_dataset=batches, data_collator=lambda rows: rows[0])
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history[:_STEPS]


class Outcome(StrEnum):
    equal = auto()
    different = auto()
    refused = auto()
    untried = auto()  # one process cannot train the tiny model, so there is nothing to compare with


@dataclass(frozen=True)
class CheckResult:
    outcome: Outcome
    reason: str = ""
    held_part: float = 1.0  # of the tiny model's parameters, on the fullest rank
    sequence_parallel: bool = False
    remarks: tuple[str, ...] = ()


def check_parity(source: ModelSource, tp_size: int) -> CheckResult:
    with TemporaryDirectory(prefix="hf-autotp-check-") as name:
        folder = Path(name)
        try:
            (alone,) = run_on_ranks(partial(train_alone, source, tp_size, folder), 1)
        except ProcessError as error:
            return CheckResult(Outcome.untried, str(error))
        try:
            ranks = run_on_ranks(partial(train_on_rank, source, tp_size, folder), tp_size)
        except ProcessError as error:
            if issubclass(error.kind, RefusalError):
                return CheckResult(Outcome.refused, str(error))
            return CheckResult(Outcome.different, f"the split model fails ({error})")
        if reason := _difference_in_weights(folder) or _difference_in_logs(ranks, alone):
            return CheckResult(Outcome.different, reason)
    held_part = max(rank.parameters for rank in ranks) / alone.parameters
    return CheckResult(Outcome.equal, "", held_part, ranks[0].sequence_parallel, ranks[0].remarks)


def _difference_in_weights(folder: Path) -> str | None:
    start, alone, split = (load_file(folder / run / "model.safetensors") for run in ("start", "alone", "split"))
    if unlike := {(name, w.shape) for name, w in alone.items()} ^ {(name, w.shape) for name, w in split.items()}:
        return f"{min(unlike)[0]} is saved under another name or shape"
    names = [name for name, weight in alone.items() if weight.is_floating_point()]
    worst = worst_difference(*({name: run[name] - start[name] for name in names} for run in (split, alone)))
    return None if worst is None else f"the update of {worst[0]} is off by {worst[1]:.1%}"


def _difference_in_logs(ranks: list[RunLog], alone: RunLog) -> str | None:
    for rank in ranks:
        for ours, true in zip(rank.logs, alone.logs, strict=True):
            for key in ("loss", "grad_norm"):
                if not isclose(ours[key], true[key], rel_tol=TOLERANCE):
                    return f"{key} is {ours[key]:.4f} at step {true['step']}, not {true[key]:.4f}"
    return None
