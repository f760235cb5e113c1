"""Compares the ranks' run with the plain Trainer's."""

from dataclasses import dataclass
from enum import StrEnum, auto
from functools import partial
from math import isclose
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import load_file

from hf_autotp.parallel.proof import TOLERANCE, worst_difference
from hf_autotp.plan.subject import Subject
from hf_autotp.trial.processes import ProcessError, run_on_ranks
from hf_autotp.trial.training import RefusalError, Report, train_alone, train_on_rank


class Outcome(StrEnum):
    equal = auto()
    different = auto()
    refused = auto()
    untried = auto()  # one process cannot train the miniature, so there is nothing to compare with


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str = ""
    share: float = 1.0  # of the miniature's parameters, on the fullest rank
    splits_tokens: bool = False
    remarks: tuple[str, ...] = ()


def try_split(subject: Subject, tp_size: int) -> Verdict:
    with TemporaryDirectory(prefix="hf-autotp-check-") as name:
        folder = Path(name)
        try:
            (alone,) = run_on_ranks(partial(train_alone, subject, tp_size, folder), 1)
        except ProcessError as error:
            return Verdict(Outcome.untried, str(error))
        try:
            ranks = run_on_ranks(partial(train_on_rank, subject, tp_size, folder), tp_size)
        except ProcessError as error:
            if error.kind is RefusalError:
                return Verdict(Outcome.refused, str(error))
            return Verdict(Outcome.different, f"the split model fails ({error})")
        if reason := _difference_in_weights(folder) or _difference_in_logs(ranks, alone):
            return Verdict(Outcome.different, reason)
    share = max(rank.parameters for rank in ranks) / alone.parameters
    return Verdict(Outcome.equal, "", share, ranks[0].splits_tokens, ranks[0].remarks)


def _difference_in_weights(folder: Path) -> str | None:
    start, alone, split = (load_file(folder / run / "model.safetensors") for run in ("start", "alone", "split"))
    if unlike := {(name, w.shape) for name, w in alone.items()} ^ {(name, w.shape) for name, w in split.items()}:
        return f"{min(unlike)[0]} is saved under another name or shape"
    names = [name for name, weight in alone.items() if weight.is_floating_point()]
    worst = worst_difference(*({name: run[name] - start[name] for name in names} for run in (split, alone)))
    return worst and f"the update of {worst[0]} is off by {worst[1]:.1%}"


def _difference_in_logs(ranks: list[Report], alone: Report) -> str | None:
    for rank in ranks:
        for ours, true in zip(rank.logs, alone.logs, strict=True):
            for key in ("loss", "grad_norm"):
                if not isclose(ours[key], true[key], rel_tol=TOLERANCE):
                    return f"{key} is {ours[key]:.4f} at step {true['step']}, not {true[key]:.4f}"
    return None
