"""The batches of a hand-written loop. It reads a step ahead, to weigh each micro-batch by its share of the targets."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from math import ceil
from typing import Any, NamedTuple

import torch
from accelerate.utils import DataLoaderConfiguration
from torch import Tensor, nn
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import has_length

from hf_autotp.data.loader import GroupLoader, LoaderState
from hf_autotp.mesh import Mesh
from hf_autotp.parallel.collectives import all_reduce
from hf_autotp.sharding.peft import without_adapters

CountTargets = Callable[[Any], Tensor | int]


class MicroBatch(NamedTuple):
    number: int  # among all replicas' micro-batches of the step
    weight: Tensor
    is_last: bool


class StepLoader:
    """Gives all ranks of a TP group the same batches, on their device. All ranks must iterate over it together."""

    def __init__(self, loader: Any, mesh: Mesh, accumulation: int, count_targets: CountTargets) -> None:
        self._loader = GroupLoader(loader, mesh, DataLoaderConfiguration())
        self._mesh, self._accumulation, self._count_targets = mesh, accumulation, count_targets
        self._resumes = False
        self.loader_state = LoaderState()
        self.current: MicroBatch | None = None
        self.steps_per_epoch = ceil(len(self) / accumulation) if has_length(self._loader) else None

    @property
    def epoch(self) -> int:
        """That the next step belongs to. After `load_checkpoint`, a loop over the epochs starts here."""
        return self.loader_state.epoch

    def resume_at(self, loader_state: LoaderState) -> None:
        self.loader_state, self._resumes = loader_state, True

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        skipped, self._resumes = self.loader_state.batches if self._resumes else 0, False
        loader = self._loader.without_first(skipped).moving(self.loader_state)
        loader.set_epoch(self.epoch)
        counted = ((batch, self._count_targets(batch) if loader.rows else 0) for batch in loader)
        dp = self._mesh.dp
        try:
            while step := list(islice(counted, self._accumulation)):
                counts = torch.stack([torch.as_tensor(count, device=self._mesh.device) for _, count in step])
                weights = dp.size * counts / all_reduce(counts.sum(), dp).clamp(min=1)  # ZeRO averages the replicas
                for index, (batch, _) in enumerate(step):
                    self.current = MicroBatch(index * dp.size + dp.rank, weights[index], index == len(step) - 1)
                    yield batch
        finally:
            self.current = None


def label_counter(model: nn.Module) -> CountTargets:
    """Counts what the model's own loss is a mean over: the labels that it reads, or else the rows."""
    core = without_adapters(model)
    is_causal = LOSS_MAPPING.get(getattr(core, "loss_type", None)) is ForCausalLMLoss
    skipped = 1 if is_causal and not core.config.is_encoder_decoder else 0  # the first token is not predicted

    def count(batch: Any) -> Tensor | int:
        if isinstance(batch, Mapping) and isinstance(labels := batch.get("labels"), Tensor):
            return labels[..., skipped:].ne(-100).sum()
        return find_batch_size(batch) or 1

    return count
