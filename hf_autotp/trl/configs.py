"""TRL's arguments classes, with `autotp_size`. TRL's come first among the bases, so that its defaults hold."""

from dataclasses import dataclass
from typing import Any

import trl

from hf_autotp.overrides import temporarily
from hf_autotp.run.arguments import job_of
from hf_autotp.training.arguments import TrainingArguments


@dataclass
class SFTConfig(trl.SFTConfig, TrainingArguments):
    """Extends `trl.SFTConfig` with tensor parallelism."""


@dataclass
class DPOConfig(trl.DPOConfig, TrainingArguments):
    """Extends `trl.DPOConfig` with tensor parallelism."""


@dataclass
class KTOConfig(trl.KTOConfig, TrainingArguments):
    """Extends `trl.KTOConfig` with tensor parallelism."""


@dataclass
class RewardConfig(trl.RewardConfig, TrainingArguments):
    """Extends `trl.RewardConfig` with tensor parallelism."""


@dataclass
class DistillationConfig(trl.DistillationConfig, TrainingArguments):
    """Extends `trl.DistillationConfig` with tensor parallelism."""


class _CountingReplicas(TrainingArguments):
    """Gives the replicas as `world_size` to the rest of TRL's `__post_init__`, which sizes the generation batch."""

    steps_per_generation: int | None
    _replicas: int | None = None

    def __post_init__(self) -> None:
        keeps_global_batch = self.autotp_keep_global_batch
        super().__post_init__()
        if (job := job_of(self)) is not None:
            self._replicas = job.mesh.dp.size
            if keeps_global_batch and self.steps_per_generation is not None:  # it counts micro-batches
                self.steps_per_generation *= job.mesh.tp.size

    @property
    def world_size(self) -> Any:
        return self._replicas or super().world_size


@dataclass
class GRPOConfig(trl.GRPOConfig, _CountingReplicas):
    """Extends `trl.GRPOConfig` with tensor parallelism."""

    def __post_init__(self) -> None:
        with temporarily(self, _replicas=None):
            super().__post_init__()


@dataclass
class RLOOConfig(trl.RLOOConfig, _CountingReplicas):
    """Extends `trl.RLOOConfig` with tensor parallelism."""

    def __post_init__(self) -> None:
        with temporarily(self, _replicas=None):
            super().__post_init__()
