"""Adapts TRL's trainer for reward models."""

from collections.abc import Mapping
from functools import wraps
from typing import Any

import trl
from torch import Tensor

from hf_autotp.planner.trainers import TRAINERS
from hf_autotp.trl.building import loading_shard_by_shard, refuse_unsupported
from hf_autotp.trl.metrics import Sizes, TrlRunState, TrueMetrics


class RewardTrainer(TrueMetrics, trl.RewardTrainer):
    """A `trl.RewardTrainer` that shards the model over `args.autotp_size` ranks. All ranks must call its methods."""

    @wraps(trl.RewardTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, model: Any, args: Any = None, *others: Any, **options: Any) -> None:
        refuse_unsupported(args)
        self._autotp = TrlRunState(self, _sizes_of)
        self._autotp.method = lambda: TRAINERS["reward"]
        with loading_shard_by_shard(args):
            super().__init__(model, args, *others, **options)


def _sizes_of(inputs: Mapping[str, Tensor]) -> Sizes:
    """Returns what each of a micro-batch's metrics is a mean over."""
    return dict.fromkeys(["mean_reward", "accuracy", "margin"], len(inputs["input_ids"]) // 2)
