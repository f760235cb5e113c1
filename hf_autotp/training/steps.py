"""Hands `Trainer`'s micro-batches to the core's stepper, and counts each token and operation of the job once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_autotp.overrides import temporarily
from hf_autotp.run.steps import CountTargets, weighted_term
from hf_autotp.run.targets import count_targets, shifts_labels, takes_own_mean
from hf_autotp.training.state import MeshTrainer, with_engine

Batch = Mapping[str, Any]


class Steps(MeshTrainer):
    @with_engine
    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | int | None]:
        run, are_padding = self._autotp, []

        def noting_padding() -> Iterator[Batch]:
            for batch in epoch_iterator:
                are_padding.append(self.accelerator.gradient_state.active_dataloader.rows == 0)
                run.forecast.note_batch(batch)
                yield batch

        batches, num_items = super().get_batch_samples(noting_padding(), num_batches, device)
        if batches:
            is_summed = bool(self.loss_is_scaled_for_ga)
            run.upcoming = iter(run.stepper.weigh(batches, are_padding, run.count_targets, is_summed))
        return batches, num_items

    @with_engine
    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: torch.device) -> Tensor | int | None:
        # The count is this replica's own, yet transformers divides it by the TP size.
        count = super()._get_num_items_in_batch(batch_samples, device)
        return (count * self.get_tp_size()).round().long() if isinstance(count, Tensor) else count

    @with_engine
    def get_tp_size(self) -> int:
        return self._autotp.mesh.tp.size

    @with_engine
    def floating_point_ops(self, inputs: Batch) -> int:
        tokens = inputs.get(getattr(self.model, "main_input_name", "input_ids"))
        if tokens is None or self._autotp.is_padding:
            return 0
        return 6 * tokens.numel() * self._autotp.counts.outside_embeddings

    @with_engine
    def store_flos(self) -> None:
        self._autotp.mesh.barrier("add up the step's work")
        self.current_flos /= self._autotp.mesh.tp.size  # transformers sums it over all ranks
        super().store_flos()

    @with_engine
    def _track_num_input_tokens(self, inputs: Batch) -> None:
        if self._autotp.is_padding:
            inputs = {name: value[:0] for name, value in inputs.items() if isinstance(value, Tensor) and value.ndim}
        before = self.state.num_input_tokens_seen
        super()._track_num_input_tokens(inputs)  # sums over all ranks
        added = self.state.num_input_tokens_seen - before
        self.state.num_input_tokens_seen = before + added // self._autotp.mesh.tp.size


def weighted_step(
    trainer: MeshTrainer,
    step: Callable[..., Tensor],
    model: nn.Module,
    inputs: Batch,
    num_items_in_batch: Tensor | int | None = None,
) -> Tensor:
    """Wraps a trainer's outermost `training_step`, so that a subclass's own is weighted too."""
    run = trainer._autotp
    if (micro_batch := next(run.upcoming, None)) is None:  # a call from outside the training loop
        return step(model, inputs, num_items_in_batch)
    is_first = micro_batch.number < run.mesh.dp.size
    # Within a step, replicas with short rows may run ahead of the others.
    (run.mesh if is_first else run.mesh.tp).barrier("train a step")
    run.is_padding = micro_batch.is_padding
    trainer.current_gradient_accumulation_steps = 1  # or transformers divides by it, which the weight has done
    with (
        # transformers would visit every module again for each micro-batch.
        temporarily(model, train=lambda: model) if trainer.model.training and not is_first else nullcontext(),
        temporarily(run.stepper, micro_batch=micro_batch),
        run.stepper.own_rng(trainer.state.global_step, micro_batch.number),
    ):
        loss = step(model, inputs, None if num_items_in_batch is None else micro_batch.divisor)
    return weighted_term(loss, micro_batch.weight)


def counter_for(trainer: MeshTrainer) -> CountTargets:
    """Returns the function that counts what a micro-batch's loss is a mean over.

    That is the trainer's own count, which the loss is told to divide by, unless it has none or the loss ignores it.
    """
    count_own = partial(count_targets, shifts=shifts_labels(trainer.model))
    if takes_own_mean(trainer.model) and _has_models_loss(trainer):
        return count_own

    def count(batch: Batch) -> Tensor | int:
        told = trainer._get_num_items_in_batch([batch], trainer._autotp.mesh.device)
        return count_own(batch) if told is None else told

    return count


def _has_models_loss(trainer: MeshTrainer) -> bool:
    """Tells whether neither the script nor a subclass has changed the loss or its count."""
    if trainer.compute_loss_func is not None or trainer.label_smoother is not None:
        return False
    methods = {"compute_loss", "_get_num_items_in_batch"}
    overriding = (kind for kind in type(trainer).__mro__ if not methods.isdisjoint(vars(kind)))
    return all(kind.__module__.startswith(("hf_autotp.training.", "transformers.")) for kind in overriding)
