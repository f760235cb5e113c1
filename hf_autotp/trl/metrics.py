"""TRL's logged metrics, as one process that takes each global batch in one piece would give them.

TRL measures each micro-batch as if it were the only one. Its means are then joined, once a step, by what they are
means of. So the replicas need not wait for each other in every micro-batch, and padding batches count for nothing.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from hf_autotp.checkpoint.manifest import files_of
from hf_autotp.overrides import temporarily
from hf_autotp.training.mixin import AutoTPMixin
from hf_autotp.training.state import RunState, is_running_padding, with_engine

TOKEN_COUNT_NAME = "token_count.json"

Sizes = dict[str, int]  # what each metric is taken over; 1 if it is left out

_RATIOS = "sampling/importance_sampling_ratio", "sampling/raw_importance_sampling_ratio"
_MINIMA = {"min_reward", "clip_ratio/low_min", *(f"{ratio}/min" for ratio in _RATIOS)}
_MAXIMA = {"max_reward", "clip_ratio/high_max", "sampling/sampling_logp_difference/max"}
_MAXIMA |= {f"{ratio}/max" for ratio in _RATIOS}


class Measured(NamedTuple):
    """The metrics of one micro-batch."""

    means: dict[str, float]
    sizes: Sizes


class TrlRunState(RunState):
    """Adds what TRL's trainers measure to the mixin's state."""

    reference_digest: str | None = None  # of the model that precomputes log-probabilities

    def __init__(self, trainer: "TrueMetrics", sizes_of: Callable[[Mapping[str, Any]], Sizes]) -> None:
        self.trainer, self.sizes_of = trainer, sizes_of
        self.measured: dict[str, list[Measured]] = {"train": [], "eval": []}  # those that are not joined yet

    @contextmanager
    def measuring(self, count: Callable[[], Sizes] = dict) -> Iterator[None]:
        """Takes what TRL logs in the block as one micro-batch's metrics. `count` comes last: it waits for the GPU."""
        mode, own = mode_of(self.trainer), defaultdict[str, list[float]](list)
        with temporarily(self.trainer, _metrics={mode: own}, _total_train_tokens=0):
            yield
        if not is_running_padding(self.trainer):
            means = {name: sum(values) / len(values) for name, values in own.items()}
            self.measured[mode].append(Measured(means, count()))

    def gather(self, mode: str) -> list[Measured]:
        """Returns all replicas' micro-batches since the last call."""
        mine, self.measured[mode] = self.measured[mode], []
        return list(chain.from_iterable(self.mesh.dp.all_gather(mine)))

    def record(self, mode: str, batch: list[Measured]) -> None:
        """Gives TRL the figures of one batch. It logs the mean of those that it gets between two logs."""
        metrics, figures = self.trainer._metrics[mode], self.join(batch)
        if figures.pop("num_tokens", None) is not None:  # a count so far, which began at 0 in each micro-batch
            self.trainer._total_train_tokens += sum(int(part.means["num_tokens"]) for part in batch)
            metrics["num_tokens"] = [self.trainer._total_train_tokens]
        for name, figure in figures.items():
            metrics[name].append(figure)

    def join(self, batch: list[Measured]) -> dict[str, float]:
        names = dict.fromkeys(name for part in batch for name in part.means)
        return {name: _join(name, [part for part in batch if name in part.means]) for name in names}

    def write_files(self, checkpoint: Path) -> None:
        (checkpoint / TOKEN_COUNT_NAME).write_text(json.dumps({"num_tokens": self.trainer._total_train_tokens}))

    def read_files(self, checkpoint: Path) -> None:
        file = checkpoint / TOKEN_COUNT_NAME  # which another trainer's checkpoint lacks
        self.trainer._total_train_tokens = self.mesh.broadcast(
            lambda: json.loads(file.read_text())["num_tokens"] if file.name in files_of(checkpoint) else 0
        )


class TrueMetrics(AutoTPMixin):
    _autotp: TrlRunState
    _metrics: dict[str, dict[str, list[float]]]
    _total_train_tokens: int

    @with_engine
    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        with (
            self._autotp.measuring(partial(self._autotp.sizes_of, inputs)),
            temporarily(self.accelerator, gather=_alone, gather_for_metrics=_alone),
        ):
            return super().compute_loss(model, inputs, *args, **kwargs)

    @with_engine
    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._autotp.mesh.barrier("end a training step")
        self._autotp.record("train", self._autotp.gather("train"))
        super()._maybe_log_save_evaluate(*args, **kwargs)

    @with_engine
    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._autotp.measured["eval"].clear()
        output = super().evaluation_loop(*args, **kwargs)
        for batch in self._autotp.gather("eval"):
            self._autotp.record("eval", [batch])
        return output


def mode_of(trainer: TrueMetrics) -> str:
    """Returns the key under which TRL keeps the metrics of what is running."""
    return "train" if trainer.model.training else "eval"


def _alone(tensor: Tensor) -> Tensor:
    return tensor


def _join(name: str, parts: list[Measured]) -> float:
    counted = [(part.means[name], size) for part in parts if (size := part.sizes.get(name, 1))]
    if not counted:
        return parts[0].means[name]  # whatever TRL makes of no tokens
    if name in _MINIMA:
        return min(figure for figure, _ in counted)
    if name in _MAXIMA:
        return max(figure for figure, _ in counted)
    return sum(mean * size for mean, size in counted) / sum(size for _, size in counted)
