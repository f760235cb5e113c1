"""The batches of a hand-written loop. It reads a step ahead, so that the stepper can weigh the micro-batches."""

from collections.abc import Callable, Iterator
from itertools import islice
from math import ceil
from typing import Any

from accelerate.utils import DataLoaderConfiguration
from torch.utils.data import DataLoader
from transformers.trainer_utils import has_length

from hf_autotp.data.loader import GroupLoader, LoaderState
from hf_autotp.run.steps import CountTargets, Stepper


class StepLoader:
    """Gives all ranks of a TP group the same batches, on their device. All ranks must iterate over it together."""

    def __init__(self, loader: DataLoader[Any], stepper: Stepper, accumulation: int, count: CountTargets) -> None:
        self._loader = GroupLoader(loader, stepper.mesh, DataLoaderConfiguration())
        self._stepper, self._accumulation, self._count = stepper, accumulation, count
        self._resumes = False
        self.state = LoaderState()
        self.steps_per_epoch = ceil(len(self) / accumulation) if has_length(self._loader) else None
        self.between_steps: Callable[[], None] = lambda: None  # called before a step is read, and at an epoch's end

    @property
    def epoch(self) -> int:
        """Returns the epoch that the next step belongs to. After `load_checkpoint`, a loop starts there."""
        return self.state.epoch

    def resume_at(self, state: LoaderState) -> None:
        self.state, self._resumes = state, True

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        skipped = self.state.batches if self._resumes else 0
        self._resumes = False
        loader = self._loader.without_first(skipped).tracking(self.state)
        loader.set_epoch(self.epoch)
        marked = ((batch, loader.rows == 0) for batch in loader)
        try:
            while step := self._read_step(marked):
                batches, are_padding = zip(*step, strict=True)
                micro_batches = self._stepper.weigh(list(map(self._count, batches)), are_padding)
                for batch, micro_batch in zip(batches, micro_batches, strict=True):
                    self._stepper.micro_batch = micro_batch
                    yield batch
        finally:
            self._stepper.micro_batch = None

    def _read_step(self, marked: Iterator[tuple[Any, bool]]) -> list[tuple[Any, bool]]:
        self.between_steps()
        return list(islice(marked, self._accumulation))
