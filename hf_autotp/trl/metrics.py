"""TRL's logged metrics, as one process that takes each global batch in one piece would give them.

TRL measures each micro-batch as if it were the only one. Its means are then joined, once a step, by what they are
means of. So the replicas need not wait for each other in every micro-batch, and fillers count for nothing.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from hf_autotp.overrides import temporarily
from hf_autotp.training.base import with_engine
from hf_autotp.training.mixin import AutoTPMixin

TOKEN_COUNT_NAME = "token_count.json"


class _Measured(NamedTuple):
    """One micro-batch."""

    means: dict[str, float]
    sizes: dict[str, int]  # what each mean is taken over; 1 if it is left out
    tokens: int


class TrueMetrics(AutoTPMixin):
    _metrics: dict[str, dict[str, list[float]]]
    _total_train_tokens: int

    @cached_property
    def _measured(self) -> dict[str, list[_Measured]]:
        """By mode: those that have not been joined yet."""
        return {"train": [], "eval": []}

    def _sizes(self, inputs: Mapping[str, Tensor]) -> dict[str, int]:
        raise NotImplementedError

    @with_engine
    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        mode, own = "train" if self.model.training else "eval", defaultdict[str, list[float]](list)
        with (
            temporarily(self, _metrics={mode: own}, _total_train_tokens=0),
            temporarily(self.accelerator, gather=_alone, gather_for_metrics=_alone),
        ):
            result = super().compute_loss(model, inputs, *args, **kwargs)
        tokens = int(own.pop("num_tokens")[0])
        loader = self.accelerator.gradient_state.active_dataloader
        if not (self._is_padding if mode == "train" else getattr(loader, "rows", None) == 0):
            means = {name: sum(values) / len(values) for name, values in own.items()}
            self._measured[mode].append(_Measured(means, self._sizes(inputs), tokens))
        return result

    @with_engine
    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._mesh.barrier("end a training step")
        if step := self._collect("train"):
            self._total_train_tokens += sum(each.tokens for each in step)
            self._record("train", step)
        super()._maybe_log_save_evaluate(*args, **kwargs)

    @with_engine
    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._measured["eval"].clear()
        output = super().evaluation_loop(*args, **kwargs)
        for batch in self._collect("eval"):
            self._record("eval", [batch])
        return output

    def _collect(self, mode: str) -> list[_Measured]:
        mine, self._measured[mode] = self._measured[mode], []
        return list(chain.from_iterable(self._mesh.dp.all_gather(mine)))

    def _record(self, mode: str, batch: list[_Measured]) -> None:
        """TRL logs the mean of what is recorded between two logs."""
        for name in dict.fromkeys(name for part in batch for name in part.means):
            terms = [(part.means[name], part.sizes.get(name, 1)) for part in batch if name in part.means]
            self._metrics[mode][name].append(_weighted_mean(terms))
        self._metrics[mode]["num_tokens"] = [self._total_train_tokens]

    def _run_state_writer(self) -> Callable[[Path], None]:
        write_the_rest = super()._run_state_writer()

        def write(folder: Path) -> None:
            write_the_rest(folder)
            (folder / TOKEN_COUNT_NAME).write_text(json.dumps({"num_tokens": self._total_train_tokens}))

        return write

    def _restore_engine(self) -> None:
        super()._restore_engine()
        if self._resumed is not None:
            file = self._resumed.folder / TOKEN_COUNT_NAME  # which another trainer's checkpoint lacks
            self._total_train_tokens = self._mesh.broadcast(
                lambda: json.loads(file.read_text())["num_tokens"] if file.exists() else 0
            )


def _alone(tensor: Tensor) -> Tensor:
    return tensor


def _weighted_mean(terms: Iterable[tuple[float, int]]) -> float:
    counted = [(mean, size) for mean, size in terms if size]
    return sum(mean * size for mean, size in counted) / max(1, sum(size for _, size in counted))
