"""Puts our arguments and trainers into LLaMA-Factory, which has no hook for them, and starts its run."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from llamafactory import hparams
from llamafactory.hparams import parser
from llamafactory.train import tuner
from llamafactory.train.pt import workflow as pt
from llamafactory.train.sft import workflow as sft

from hf_autotp import _upstream
from hf_autotp.errors import RefusalError
from hf_autotp.integrations.llamafactory.features import LLAMA_FACTORY
from hf_autotp.integrations.loading import leaving_weights_unread
from hf_autotp.run.arguments import job_of
from hf_autotp.training.arguments import TrainingArguments
from hf_autotp.training.mixin import AutoTPMixin


@dataclass
class AutoTPArguments(TrainingArguments, hparams.TrainingArguments):
    """Adds our arguments, and the two that LLaMA-Factory's YAML files have from an older transformers."""

    warmup_ratio: float | None = None
    logging_dir: str | None = None

    def __post_init__(self) -> None:
        if self.autotp_size == "auto":
            raise RefusalError("autotp_size cannot be auto in LLaMA-Factory. Take the number from `hf-autotp plan`.")
        if self.warmup_ratio is not None:
            self.warmup_steps = self.warmup_ratio  # which is a ratio if it is below 1
        if self.logging_dir is not None:
            os.environ["TENSORBOARD_LOGGING_DIR"] = self.logging_dir
        super().__post_init__()


class _WithPlainLoss(AutoTPMixin):
    def __init__(self, **kwargs: Any) -> None:
        self._autotp.has_plain_loss = True
        super().__init__(**kwargs)


class SftTrainer(_WithPlainLoss, sft.CustomSeq2SeqTrainer):
    """LLaMA-Factory's trainer for `stage: sft`, with tensor parallelism."""


class PtTrainer(_WithPlainLoss, pt.CustomTrainer):
    """LLaMA-Factory's trainer for `stage: pt`, with tensor parallelism."""


def train() -> None:
    """Trains as the command line says. With neither `autotp_size` nor `deepspeed`, that is LLaMA-Factory's own run."""
    LLAMA_FACTORY.check_release()
    parser._TRAIN_ARGS[parser._TRAIN_ARGS.index(hparams.TrainingArguments)] = AutoTPArguments
    tuner.get_train_args = partial(_read_settings, tuner.get_train_args)
    tuner.run_exp()


def _read_settings(read: Callable[[Any], tuple[Any, ...]], given: Any) -> tuple[Any, ...]:
    groups = model_args, _, args, _, _ = read(given)
    if not model_args.disable_gradient_checkpointing:
        # LLaMA-Factory turns it on itself, by a method that the Trainer can no longer call.
        setattr(args, _upstream.CHECKPOINTING, False)
    if job_of(args) is not None:
        LLAMA_FACTORY.check_settings(*groups)
        if args.autotp_offload_activations or args.autotp_keep_attention:
            # Its own checkpoints take nothing but a layer's method, so the job switches on those of transformers.
            model_args.disable_gradient_checkpointing = True
        sft.CustomSeq2SeqTrainer, pt.CustomTrainer = SftTrainer, PtTrainer
        sft.load_model = pt.load_model = leaving_weights_unread()(sft.load_model)
    return groups
