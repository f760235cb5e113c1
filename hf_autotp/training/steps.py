"""Training steps whose loss is the mean over the global batch, however that batch is cut up.

Each micro-batch is run as if it were the whole batch, so any loss gives that micro-batch's mean, whether or not it
heeds `num_items_in_batch`. The mean is then weighted by the micro-batch's share of the step's targets.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.trainer_pt_utils import find_batch_size

from hf_autotp.overrides import temporarily
from hf_autotp.parallel.collectives import all_reduce
from hf_autotp.rng import fork_rng
from hf_autotp.training.auto_layout import Forecast
from hf_autotp.training.base import MeshTrainer, with_engine


class _MicroBatch(NamedTuple):
    number: int  # among all replicas' micro-batches of the step
    is_padding: bool
    targets: Tensor  # what the loss divides by
    weight: Tensor


class TrueMeanSteps(MeshTrainer):
    _upcoming: Iterator[_MicroBatch] = iter(())
    _is_padding = False
    _forecast: Forecast
    _seed: int  # the first rank's, since a script may give each rank its own

    @with_engine
    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        are_padding = []

        def noting_fillers() -> Iterator[Any]:
            for batch in epoch_iterator:
                are_padding.append(self.accelerator.gradient_state.active_dataloader.rows == 0)
                self._forecast.note_batch(batch)
                yield batch

        batches, num_items = super().get_batch_samples(noting_fillers(), num_batches, device)
        if batches:
            self._upcoming = self._weigh(batches, are_padding)
        return batches, num_items

    @with_engine
    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Tensor | int | None:
        # The count is this replica's own, yet transformers divides it by the TP size.
        count = super()._get_num_items_in_batch(batch_samples, device)
        return (count * self.get_tp_size()).round().long() if isinstance(count, Tensor) else count

    def _weighted_step(
        self, step: Callable[..., Tensor], model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        """Wraps the outermost `training_step`, so that a subclass's own is weighted too."""
        if (micro := next(self._upcoming, None)) is None:  # a call from outside the training loop
            return step(model, inputs, num_items_in_batch)
        # Within a step, replicas with short rows may run ahead of the others.
        (self._mesh if micro.number < self._mesh.dp.size else self._mesh.tp).barrier("train a step")
        self._is_padding = micro.is_padding
        self.current_gradient_accumulation_steps = 1
        is_in_mode = micro.number >= self._mesh.dp.size and self.model.training
        with (
            # transformers would visit every module again for each micro-batch.
            temporarily(model, train=lambda: model) if is_in_mode else nullcontext(),
            temporarily(self.accelerator, loss_weight=micro.weight),
            fork_rng(self._mesh.device, self._seed, self.state.global_step, micro.number),
        ):
            loss = step(model, inputs, None if num_items_in_batch is None else micro.targets)
        return torch.where(micro.weight > 0, loss * micro.weight, 0)  # the mean of no targets is NaN

    def _weigh(self, batches: list[Any], are_padding: list[bool]) -> Iterator[_MicroBatch]:
        dp = self._mesh.dp
        counts = [self._count_targets(batch) * (not filler) for batch, filler in zip(batches, are_padding, strict=True)]
        mine = torch.stack(counts).sum()
        total = all_reduce(mine, dp).clamp(min=1)
        micro_batches = []
        for index, (count, is_padding) in enumerate(zip(counts, are_padding, strict=True)):
            # A subclass may declare that its loss is already divided over the replica's whole accumulation.
            targets = mine * (not is_padding) if self.loss_is_scaled_for_ga else count
            weight = dp.size * targets / total  # ZeRO averages over the replicas
            divisor = torch.where(targets > 0, targets, 1)
            micro_batches.append(_MicroBatch(index * dp.size + dp.rank, is_padding, divisor, weight))
        return iter(micro_batches)

    def _count_targets(self, batch: Mapping[str, Any]) -> Tensor:
        """As transformers counts; for the models that it does not count for, the labels, or else the rows."""
        count = self._get_num_items_in_batch([batch], self._mesh.device)
        if count is None and isinstance(labels := batch.get("labels"), Tensor):
            count = (labels[..., 1:] if self._loss_shifts_labels else labels).ne(-100).sum()
        return torch.as_tensor((find_batch_size(batch) or 1) if count is None else count, device=self._mesh.device)
