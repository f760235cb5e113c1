"""Hands `Trainer`'s micro-batches to the core's stepper, and counts each token and operation of the job once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from hf_autotp import _upstream
from hf_autotp.engine.lockstep import leaves_of
from hf_autotp.engine.sharded_model import updater_of
from hf_autotp.engine.updater import Updater
from hf_autotp.errors import RefusalError
from hf_autotp.overrides import temporarily
from hf_autotp.run.steps import MicroBatch, weighted_term
from hf_autotp.training.state import MeshTrainer, with_engine

Batch = Mapping[str, Any]


class Steps(MeshTrainer):
    @with_engine
    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | int | None]:
        run, rows = self._autotp, []

        def noting_rows() -> Iterator[Batch]:
            for batch in epoch_iterator:
                rows.append(self.accelerator.gradient_state.active_dataloader.rows)
                run.forecast.note_batch(batch)
                yield batch

        batches, num_items = super().get_batch_samples(noting_rows(), num_batches, device)
        if batches and not _upstream.STEPS_WHEN_DATA_ENDS:  # padding leads it to the end of the accumulation
            missing = num_batches - len(batches)
            batches, rows = batches + [copy(batches[-1]) for _ in range(missing)], rows + [0] * missing
        if batches:
            run.micro_batches = _weigh(self, batches, rows)
            run.upcoming = iter(run.micro_batches)
        elif self.state.global_step == 0:
            raise RefusalError(
                "train_dataset gave no batch. Check its filters, and dataloader_drop_last if it is short."
            )
        return batches, num_items

    @with_engine
    def _prepare_input(self, data: Any) -> Any:
        # transformers would round every float of a batch. The model casts those that enter it.
        with temporarily(self, is_deepspeed_enabled=False):
            return super()._prepare_input(data)

    @with_engine
    def _clip_grad_norm(self, model: nn.Module) -> None:
        """Leaves the clipping to the engine's step."""

    @with_engine
    def _get_grad_norm(self, model: nn.Module, grad_norm: float | None = None) -> None:
        """Leaves the norm to the engine's step. From here on, one process's gradients are clipped."""
        updater_of(self.model_wrapped).clips_first = True

    @with_engine
    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: torch.device) -> Tensor | int | None:
        with temporarily(self, get_tp_size=lambda: 1):  # by which transformers may divide this replica's own count
            count = super()._get_num_items_in_batch(batch_samples, device)
        return count.round().long() if isinstance(count, Tensor) else count

    @with_engine
    def get_tp_size(self) -> int:
        return self._autotp.mesh.tp.size

    @with_engine
    def floating_point_ops(self, inputs: Batch) -> int:
        name = getattr(self.model, "main_input_name", "input_ids")
        tokens = None if isinstance(inputs, list) else inputs.get(name)  # a list holds prompts to generate from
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


def _weigh(trainer: MeshTrainer, batches: list[Batch], rows: list[int]) -> list[MicroBatch]:
    run, are_padding = trainer._autotp, [count == 0 for count in rows]
    if run.weighs_its_own_loss:
        return run.stepper.weigh([1] * len(batches), are_padding, is_summed=True)  # which gives each the weight 1
    counts, sizes = run.loss_mean.counts(batches), run.loss_mean.sizes(batches, rows)
    return run.stepper.weigh(counts, are_padding, sizes, _upstream.has_summed_loss(trainer))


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
    updater, is_first = updater_of(trainer.model_wrapped), micro_batch.number < run.mesh.dp.size
    # Within a step, replicas with short rows may run ahead of the others.
    (run.mesh if is_first else run.mesh.tp).barrier("train a step")
    run.is_padding = micro_batch.is_padding
    if not run.weighs_its_own_loss:
        trainer.current_gradient_accumulation_steps = 1  # or transformers divides by it, which the weight has done
    is_training = all(module.training for module in run.modules) if is_first else trainer.model.training
    with (
        # transformers would set every module's mode again for each micro-batch, which keeps the GPU waiting.
        temporarily(model, train=lambda: model) if is_training else nullcontext(),
        temporarily(run.stepper, micro_batch=micro_batch),
        run.stepper.own_rng(trainer.state.global_step, micro_batch.number),
        temporarily(updater.watch, is_in_loss=True),
        _upstream.with_mixed_type_losses(),
        _refusing_bare_backward(updater) if run.has_own_training_step else nullcontext(),
    ):
        loss = step(model, inputs, None if num_items_in_batch is None else micro_batch.divisor)
    updater.is_due = micro_batch.is_last  # also if the script has skipped its backward pass
    return weighted_term(loss, micro_batch.weight)


def _refusing_bare_backward(updater: Updater) -> AbstractContextManager[None]:
    backward = Tensor.backward

    def checked(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if not updater.is_in_backward and any(leaf in updater.buffers.fragments for leaf in leaves_of(loss)):
            raise RefusalError(
                "training_step calls backward on the loss or on the engine, which leaves out the micro-batch's share "
                "of the step. Call self.accelerator.backward(loss)."
            )
        backward(loss, *args, **kwargs)

    return temporarily(Tensor, backward=checked)
