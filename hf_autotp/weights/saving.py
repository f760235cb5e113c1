"""Saves a model as the plain files that `from_pretrained` or PEFT loads, however its weights are divided."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel

from hf_autotp.mesh import Mesh
from hf_autotp.overrides import temporarily
from hf_autotp.weights.files import replacing_model, without_progress_bars, write_weights
from hf_autotp.weights.gathering import FullWeights, adapter_names, can_stream, full_state_dict, holders_of


@dataclass
class ModelSaver:
    model: PreTrainedModel
    mesh: Mesh
    is_writer: bool
    write_files: Callable[[Path, dict[str, Tensor]], None]  # through `save_pretrained`, with the weights that it gets
    max_shard_size: int | str
    needs_all_weights: bool = False  # whether `write_files` does

    def save(self, folder: Path) -> None:
        """Saves the full model. All ranks must call it. When it returns on one, the files are complete."""
        self.mesh.barrier("save the model")
        streams = can_stream(self.model) and not self.needs_all_weights
        self.mesh.run_on_all(
            partial(self._stream if streams else self._write_at_once, folder),
            lambda reason: OSError(f"The model could not be saved to {folder}: {reason}"),
        )

    def _stream(self, folder: Path) -> None:
        if not any(holders_of(self.model, self.mesh).all_gather(self.is_writer)):
            return
        weights = FullWeights(self.model)
        tensors = weights.gather()
        try:
            if self.is_writer:
                with replacing_model(folder, self.mesh.rank) as scratch:
                    with without_progress_bars("Writing model shards"):  # it would announce that there are none
                        self._write(scratch, weights={})
                    write_weights(scratch, weights.outline, tensors, self.max_shard_size)
        finally:
            deque(tensors, maxlen=0)  # the other ranks, and a writer that has failed, still take part in each gather

    def _write_at_once(self, folder: Path) -> None:
        names = None if self.needs_all_weights else self.mesh.broadcast(lambda: adapter_names(self.model))
        weights = full_state_dict(self.model, self.mesh, keep=self.is_writer, names=names)
        if self.is_writer:
            with replacing_model(folder, self.mesh.rank) as scratch:
                self._write(scratch, weights)

    def _write(self, folder: Path, weights: dict[str, Tensor]) -> None:
        unguarded = {}  # the guard refuses shards, and these weights are whole
        if hasattr(type(self.model), "save_pretrained"):
            options = {"max_shard_size": self.max_shard_size} if can_stream(self.model) else {}
            unguarded["save_pretrained"] = partial(type(self.model).save_pretrained, self.model, **options)
        with temporarily(self.model, **unguarded):
            self.write_files(folder, weights)
