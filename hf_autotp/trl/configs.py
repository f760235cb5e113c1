"""TRL's arguments classes, with `autotp_size`. TRL's come first among the bases, so that its defaults hold."""

from dataclasses import dataclass

import trl

from hf_autotp.training.arguments import TrainingArguments


@dataclass
class SFTConfig(trl.SFTConfig, TrainingArguments):
    """Extends `trl.SFTConfig` with tensor parallelism."""


@dataclass
class DPOConfig(trl.DPOConfig, TrainingArguments):
    """Extends `trl.DPOConfig` with tensor parallelism."""
