"""Shards a second model, such as a teacher, that a script hands to DeepSpeed with a copy of the trainer's config.

TRL's `prepare_deepspeed` does that. Stock AutoTP would split the model in its own way, and fail under ZeRO-3.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import deepspeed
from torch import nn

from hf_autotp.config.resolve import tp_size_of
from hf_autotp.engine.sharded_model import record_of
from hf_autotp.run.job import Job

_latest: list[Job] = []


def serve_teachers(job: Job) -> None:
    """Makes `job` the one that shards such models."""
    if job.mesh.tp.size > 1:
        _wrap_initialize()
        _latest[:] = [job]


@cache
def _wrap_initialize() -> None:
    initialize: Callable[..., Any] = deepspeed.initialize

    @wraps(initialize)
    def initialize_or_shard(*args: Any, **kwargs: Any) -> Any:
        (job,) = _latest
        if args or kwargs.keys() != {"model", "config"} or not _is_teacher(kwargs["model"], kwargs["config"], job):
            return initialize(*args, **kwargs)
        job.distribute_frozen(kwargs["model"])
        return kwargs["model"], None, None, None

    deepspeed.initialize = initialize_or_shard


def _is_teacher(model: nn.Module, config: object, job: Job) -> bool:
    if not isinstance(config, dict) or "optimizer" in config or record_of(model) is not None:
        return False
    is_ours = config.get("zero_force_ds_cpu_optimizer") is False  # which every job of ours sets
    return is_ours and tp_size_of(config) == job.mesh.tp.size
