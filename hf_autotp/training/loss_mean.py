"""Finds what a trainer's loss is a mean over, which decides each micro-batch's share of the step."""

import warnings
from collections.abc import Collection, Sequence
from typing import Any

import transformers
from torch import Tensor

from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Mesh
from hf_autotp.run.targets import count_targets, has_scripts_loss, shifts_labels, takes_own_mean

MEANS = "rows", "labels", "shifted_labels"


def check_loss_mean(setting: object) -> None:
    if setting is not None and setting not in MEANS:
        raise RefusalError(f"loss_mean_over is {setting!r}. Give one of {', '.join(MEANS)}, or leave it out.")


class LossMean:
    def __init__(self, trainer: transformers.Trainer, mesh: Mesh, has_plain_loss: bool) -> None:
        self._trainer, self._mesh = trainer, mesh
        self._setting = getattr(trainer.args, "loss_mean_over", None)
        check_loss_mean(self._setting)
        self._shifts = shifts_labels(trainer.model)
        self._ignores_count = takes_own_mean(trainer.model) and _has_models_loss(trainer, has_plain_loss)
        has_own_loss = (
            (overrides(trainer, {"compute_loss", "training_step"}) and not has_plain_loss)
            or trainer.compute_loss_func is not None
            or has_scripts_loss(trainer.model)
        )
        is_declared = self._setting is not None or overrides(trainer, {"_get_num_items_in_batch"})
        self._is_guessed = has_own_loss and not is_declared

    def counts(self, batches: Sequence[Any]) -> list[Tensor | int]:
        """Returns each micro-batch's targets: the trainer's own count, unless it has none or the loss ignores it."""
        counts = []
        for batch in batches:
            told = None if self._ignores_count else self._trainer._get_num_items_in_batch([batch], self._mesh.device)
            counts.append(count_targets(batch, self._shifts) if told is None else told)
        return counts

    def sizes(self, batches: Sequence[Any], rows: Sequence[int]) -> Sequence[Tensor | int] | None:
        """Returns what each micro-batch's loss is a mean over, or None for its targets. All ranks must call it."""
        if self._is_guessed:
            self._warn_if_it_matters(batches, rows)
        if self._setting is None:
            return None
        if self._setting == "rows":
            return rows
        return [count_targets(batch, shifts=self._setting == "shifted_labels") for batch in batches]

    def _warn_if_it_matters(self, batches: Sequence[Any], rows: Sequence[int]) -> None:
        own = {float(targets) / count for targets, count in zip(self.counts(batches), rows, strict=True) if count}
        if len(set().union(*self._mesh.dp.all_gather(own))) == 1:  # all have the same number of targets in a row
            return
        self._is_guessed = False
        if self._mesh.rank == 0:
            warnings.warn(
                "The script has a loss of its own, and its micro-batches have different numbers of labels in a row. "
                "Each is weighted by its labels, which is right for a mean over tokens. Say what the loss is a mean "
                f"over with the argument loss_mean_over: one of {', '.join(MEANS)}.",
                stacklevel=2,
            )


def overrides(trainer: transformers.Trainer, methods: Collection[str]) -> bool:
    """Tells whether a class of the script's, and not of ours, transformers' or TRL's, defines one of `methods`."""
    defining = (kind for kind in type(trainer).__mro__ if any(method in vars(kind) for method in methods))
    return not all(kind.__module__.startswith(("hf_autotp.", "transformers.", "trl.")) for kind in defining)


def _has_models_loss(trainer: transformers.Trainer, has_plain_loss: bool) -> bool:
    """Tells whether neither the script nor a subclass has changed the loss or its count."""
    if trainer.compute_loss_func is not None or trainer.label_smoother is not None:
        return False
    methods = {"compute_loss", "_get_num_items_in_batch"}
    overriding = (kind for kind in type(trainer).__mro__ if not methods.isdisjoint(vars(kind)))
    return has_plain_loss or all(
        kind.__module__.startswith(("hf_autotp.training.", "transformers.")) for kind in overriding
    )
