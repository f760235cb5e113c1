"""TRL's logged metrics, as one process that takes each global batch in one piece would give them.

TRL measures each micro-batch as if it were the only one. Its means are then joined, once a step, by what they are
means of. So the replicas need not wait for each other in every micro-batch, and padding batches count for nothing.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from hf_autotp.checkpoint.manifest import files_of
from hf_autotp.overrides import temporarily
from hf_autotp.training.mixin import AutoTPMixin
from hf_autotp.training.state import RunState, with_engine

TOKEN_COUNT_NAME = "token_count.json"


class _Measured(NamedTuple):
    """The metrics of one micro-batch."""

    means: dict[str, float]
    sizes: dict[str, int]  # what each mean is taken over; 1 if it is left out
    tokens: int


class TrlRunState(RunState):
    """Adds what TRL's trainers measure to the mixin's state."""

    reference_digest: str | None = None  # of DPO's reference model

    def __init__(self, trainer: "TrueMetrics", sizes_of: Callable[[Mapping[str, Tensor]], dict[str, int]]) -> None:
        self.trainer, self.sizes_of = trainer, sizes_of
        self.measured: dict[str, list[_Measured]] = {"train": [], "eval": []}  # those that are not joined yet

    def gather(self, mode: str) -> list[_Measured]:
        """Returns all replicas' micro-batches since the last call."""
        mine, self.measured[mode] = self.measured[mode], []
        return list(chain.from_iterable(self.mesh.dp.all_gather(mine)))

    def record(self, mode: str, batch: list[_Measured]) -> None:
        """Gives TRL the figures of one batch. It logs the mean of those that it gets between two logs."""
        metrics = self.trainer._metrics[mode]
        for name in dict.fromkeys(name for part in batch for name in part.means):
            terms = [(part.means[name], part.sizes.get(name, 1)) for part in batch if name in part.means]
            metrics[name].append(_weighted_mean(terms))
        metrics["num_tokens"] = [self.trainer._total_train_tokens]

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
        run, mode = self._autotp, "train" if self.model.training else "eval"
        own = defaultdict[str, list[float]](list)
        with (
            temporarily(self, _metrics={mode: own}, _total_train_tokens=0),
            temporarily(self.accelerator, gather=_alone, gather_for_metrics=_alone),
        ):
            result = super().compute_loss(model, inputs, *args, **kwargs)
        tokens = int(own.pop("num_tokens")[0])
        loader = self.accelerator.gradient_state.active_dataloader
        if not (run.is_padding if mode == "train" else getattr(loader, "rows", None) == 0):
            means = {name: sum(values) / len(values) for name, values in own.items()}
            run.measured[mode].append(_Measured(means, run.sizes_of(inputs), tokens))
        return result

    @with_engine
    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._autotp.mesh.barrier("end a training step")
        if step := self._autotp.gather("train"):
            self._total_train_tokens += sum(each.tokens for each in step)
            self._autotp.record("train", step)
        super()._maybe_log_save_evaluate(*args, **kwargs)

    @with_engine
    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._autotp.measured["eval"].clear()
        output = super().evaluation_loop(*args, **kwargs)
        for batch in self._autotp.gather("eval"):
            self._autotp.record("eval", [batch])
        return output


def _alone(tensor: Tensor) -> Tensor:
    return tensor


def _weighted_mean(terms: Iterable[tuple[float, int]]) -> float:
    counted = [(mean, size) for mean, size in terms if size]
    return sum(mean * size for mean, size in counted) / max(1, sum(size for _, size in counted))
