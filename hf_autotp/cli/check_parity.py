"""Trains two steps for `hf-autotp check`, on a rank or with the plain Trainer, and compares the results."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import partial
from math import isclose
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import torch
import transformers
from deepspeed import DeepSpeedEngine
from safetensors.torch import load_file

import hf_autotp
from hf_autotp._upstream import disable_torch_function
from hf_autotp.cli.check_ranks import ProcessError, run_on_ranks
from hf_autotp.engine.sharded_model import records_in
from hf_autotp.errors import RefusalError
from hf_autotp.sharding.capabilities import Capabilities
from hf_autotp.sharding.model_configs import ModelSource
from hf_autotp.verify.tiny_model import build_tiny_model, sample_inputs, with_labels
from hf_autotp.verify.trial import TOLERANCE, worst_difference

# The first step shows what a pass leaves behind. It changes no weight, for a deep random model would blow up the
# rounding of that change until one process differed from itself.
_STEPS, _WARMUP_STEPS = 2, 1


@dataclass(frozen=True)
class RunLog:
    logs: list[dict[str, float]]
    parameters: int  # that this process holds
    activations: int  # bytes that it has kept for backward
    capabilities: Capabilities = field(default_factory=Capabilities)
    fused_ops: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    has_pictures: bool = False


def train_alone(source: ModelSource, tp_size: int, folder: Path) -> RunLog:
    model = build_tiny_model(*source.load(), tp_size)
    model.save_pretrained(folder / "start")
    return _train(transformers, model, folder / "alone")


def train_on_rank(source: ModelSource, tp_size: int, folder: Path) -> RunLog:
    model = build_tiny_model(*source.load(), tp_size)
    try:
        log = _train(hf_autotp, model, folder / "split", autotp_size=tp_size)
    except RefusalError:  # by the dry run, perhaps, and then training tells more
        log = _train(hf_autotp, model, folder / "split", autotp_size=tp_size, autotp_check=False)
    (sharded,) = records_in(model)
    plan = sharded.plan
    assert plan is not None
    return replace(log, capabilities=plan.capabilities, fused_ops=tuple(plan.fused_ops), remarks=tuple(plan.remarks))


def _train(library: ModuleType, model: transformers.PreTrainedModel, folder: Path, **engine: DeepSpeedEngine) -> RunLog:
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
    batches = [with_labels(sample_inputs(deepcopy(model).eval(), seed)) for seed in range(_STEPS)]
    trainer = library.Trainer(model=model, args=args, train_dataset=batches, data_collator=lambda rows: rows[0])
    with _counting_kept_bytes(model) as kept:
        trainer.train()
    trainer.save_model()
    held = sum(parameter.numel() for parameter in model.parameters())
    return RunLog(trainer.state.log_history[:_STEPS], held, sum(kept), has_pictures="pixel_values" in batches[0])


@contextmanager
def _counting_kept_bytes(model: torch.nn.Module) -> Iterator[list[int]]:
    """Gathers the size of each buffer that autograd keeps for backward, apart from the weights'."""
    sizes: list[int] = []
    seen: dict[int, torch.UntypedStorage] = {}  # held, so that no address is used twice

    def note(tensor: torch.Tensor) -> torch.Tensor:
        with disable_torch_function():
            if not seen:  # by now the engine has moved the weights to its buffers
                seen.update({each.untyped_storage().data_ptr(): each.untyped_storage() for each in model.parameters()})
            if (storage := tensor.untyped_storage()).data_ptr() not in seen:
                seen[storage.data_ptr()] = storage
                sizes.append(storage.nbytes())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes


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
    kept_part: float = 1.0  # of the activations that one process keeps for backward
    log: RunLog | None = None  # of the first rank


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
    kept_part = max(rank.activations for rank in ranks) / alone.activations
    return CheckResult(Outcome.equal, "", held_part, kept_part, ranks[0])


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
