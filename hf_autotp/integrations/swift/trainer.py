"""ms-swift's trainer and its arguments with tensor parallelism."""

import shutil
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

import torch
from swift.dataloader import BatchSamplerShard
from swift.metrics import compute_acc
from swift.trainers import Seq2SeqTrainer, Seq2SeqTrainingArguments, mixin
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from hf_autotp.data.loader import GroupLoader
from hf_autotp.overrides import temporarily
from hf_autotp.run.arguments import job_of
from hf_autotp.training.arguments import TrainingArguments
from hf_autotp.training.mixin import AutoTPMixin
from hf_autotp.training.state import is_running_padding

_DEFAULT_GLOBAL_BATCH = 16


@dataclass
class AutoTPArguments(TrainingArguments, Seq2SeqTrainingArguments):
    gradient_accumulation_steps: int | None = None

    def __post_init__(self) -> None:
        if self.gradient_accumulation_steps is None and (job := job_of(self)):  # ms-swift would divide by all ranks
            rows = self.per_device_train_batch_size * job.mesh.dp.size
            self.gradient_accumulation_steps = ceil(_DEFAULT_GLOBAL_BATCH / rows)
            self.autotp_keep_global_batch = False  # which that has done
        super().__post_init__()


class _SamplerOfOneProcess(BatchSamplerShard):
    rank, world_size = 0, 1


class AutoTPTrainer(AutoTPMixin, Seq2SeqTrainer):
    def __init__(self, model: nn.Module, args: AutoTPArguments, template: Any, **kwargs: Any) -> None:
        run = self._autotp
        run.has_plain_loss = True
        run.has_plain_save = not hasattr(template, "save_callback")
        _unwrap_adapters(model)
        super().__init__(model=model, args=args, template=template, **kwargs)
        self.add_callback(_LinkingLastCheckpoint(self))

    def get_train_dataloader(self, skip_batches: int = 0) -> GroupLoader:
        def undispatched(loader: DataLoader[Any], *args: Any, **kwargs: Any) -> DataLoader[Any]:
            return loader

        with temporarily(mixin, BatchSamplerShard=_SamplerOfOneProcess, DataLoaderDispatcher=undispatched):
            return self.accelerator.prepare_data_loader(super().get_train_dataloader(skip_batches))

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        weighs_tokens = inputs.get("loss_scale") is not None or self.args.enable_dft_loss  # from the whole logits
        with temporarily(self._autotp, has_plain_loss=not weighs_tokens, hits=[]):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def _compute_acc(self, outputs: Any, labels: Tensor, cu_seqlens: Tensor | None = None) -> None:
        """Takes the accuracy from the chunked loss, and leaves padding batches out."""
        run, mode = self._autotp, "train" if self.model.training else "eval"
        if is_running_padding(self):
            return
        if not run.hits:
            super()._compute_acc(outputs, labels, cu_seqlens)
            return
        predicted = torch.where(run.hits[0].view_as(labels), labels.roll(-1, dims=-1), -1)
        accuracies = compute_acc(predicted, labels, acc_strategy=self.args.acc_strategy, cu_seqlens=cu_seqlens)
        for name, values in accuracies.items():
            self.custom_metrics[mode][name].update(values)

    def _save(self, output_dir: str, state_dict: dict[str, Tensor]) -> None:
        super()._save(output_dir, state_dict)
        # `swift infer` needs it, and ms-swift looks for it above a folder that is a temporary one here.
        if (settings := Path(self.args.output_dir, "args.json")).exists():
            shutil.copy(settings, output_dir)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        with temporarily(self, _update_last_checkpoint_symlink=lambda: None):
            super()._save_checkpoint(model, trial)


class _LinkingLastCheckpoint(TrainerCallback):
    """Has ms-swift point its `last-checkpoint` at a checkpoint once that has its name."""

    def __init__(self, trainer: AutoTPTrainer) -> None:
        self._link = trainer._update_last_checkpoint_symlink

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        self._link(barrier=False)


def _unwrap_adapters(model: nn.Module) -> None:
    """Takes off the forward with which ms-swift moves an adapter's input to its device. A rank has only one."""
    for module in model.modules():
        if "forward_origin" in vars(module):
            del module.forward, module.forward_origin
