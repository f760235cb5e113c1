"""Evaluation at any time: it needs no engine, gives each row once, and computes logits only if they are read."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import has_length

from hf_autotp.config.normalise import Config
from hf_autotp.engine.sharded_model import loss_only
from hf_autotp.overrides import temporarily
from hf_autotp.rng import first_ranks_rng
from hf_autotp.run.job import HALF_TYPES
from hf_autotp.training.state import MeshTrainer, with_engine


class Evaluation(MeshTrainer):
    gather_function: Callable[..., Any]

    @with_engine
    def evaluation_loop(self, dataloader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        self.accelerator.activate()
        self._autotp.mesh.barrier("evaluate")
        loader = self.accelerator.prepare_data_loader(dataloader)
        if not self.is_in_train and (self.args.fp16_full_eval or self.args.bf16_full_eval):
            _cast_partitions(self, torch.float16 if self.args.fp16_full_eval else torch.bfloat16)
        self.gather_function = partial(
            self.accelerator.gather_for_metrics,
            use_gather_object=self.args.eval_use_gather_object,
            trim=self.gather_function != self.accelerator.gather,  # which is how Seq2SeqTrainer declines it
        )
        with (
            # Unless it finds an engine and a prepared model, transformers builds an engine for ZeRO-3 inference.
            temporarily(self, deepspeed=self.deepspeed or self.model),
            temporarily(self.accelerator, _models=[self.model]),
            # Padding waits for the gather, so that preprocess_logits_for_metrics sees each batch as one process does.
            temporarily(self.accelerator, pad_across_processes=lambda tensors, **_: tensors),
            temporarily(self._autotp.sharded.watch, is_in_loss=True),
            temporarily(self.args, logging_nan_inf_filter=self._autotp.filters_eval_losses),
        ):
            output = super().evaluation_loop(loader, *args, **kwargs)
        if has_length(getattr(loader, "dataset", None)):
            return output
        return output._replace(num_samples=sum(self._autotp.mesh.dp.all_gather(loader.rows_seen)))

    @with_engine
    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        # A subclass's compute_loss comes before ours, and may read the outputs that it asks for.
        is_ours = self._autotp.has_plain_loss or type(self).compute_loss is Evaluation.compute_loss
        self._autotp.mesh.tp.barrier("evaluate a batch")
        with (
            temporarily(self._autotp, drops_logits=prediction_loss_only and is_ours),
            first_ranks_rng(self._autotp.mesh.device, self._autotp.mesh.tp),
        ):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    @with_engine
    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        run, compute_loss = self._autotp, super().compute_loss
        logits_are_read = (
            (return_outputs and not run.drops_logits)
            or inputs.get("labels") is None
            or self.label_smoother is not None
            or self.compute_loss_func is not None
            or not (run.has_plain_loss or compute_loss.__func__ is transformers.Trainer.compute_loss)
        )
        with nullcontext() if logits_are_read else loss_only(self.model, run.hits):
            return compute_loss(model, inputs, return_outputs, *args, **kwargs)


def _cast_partitions(trainer: MeshTrainer, dtype: torch.dtype) -> None:
    """Partitions the model anew in `dtype`. transformers' cast would reach ZeRO-3's empty weights alone."""
    run = trainer._autotp
    if run.job.zero_stage < 3 or all(weight.dtype == dtype for weight in trainer.model.parameters()):
        return
    precision = {name: {"enabled": each == dtype} for name, each in HALF_TYPES.items()}
    config: Config = run.job.config | precision | {"data_types": {"keep_in_fp32_modules": []}}
    replace(run.job, config=config).distribute(trainer.model, plan=None)
