"""Tensor parallelism for the HuggingFace Trainer: change one import and set `autotp_size`."""

from hf_autotp import _upstream  # noqa: F401  First, so that an unsuitable dependency is named before it breaks.
from hf_autotp.loop.setup import initialize
from hf_autotp.plan.families import register_family
from hf_autotp.training.arguments import Seq2SeqTrainingArguments, TrainingArguments
from hf_autotp.training.loading import load_model
from hf_autotp.training.mixin import AutoTPMixin
from hf_autotp.training.trainers import Seq2SeqTrainer, Trainer

__all__ = [
    "AutoTPMixin",
    "Seq2SeqTrainer",
    "Seq2SeqTrainingArguments",
    "Trainer",
    "TrainingArguments",
    "initialize",
    "load_model",
    "register_family",
]
