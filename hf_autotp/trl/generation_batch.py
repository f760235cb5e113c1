"""Keeps a generation batch that is partly used in a checkpoint, so that a resumed run trains on the same completions.

The file holds the micro-batches in the order in which they are used, by round and then by replica. A step takes the
same rows of that order on any layout.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from trl.trainer.utils import pad

from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Mesh

GENERATION_BATCH_NAME = "generation_batch.safetensors"

Inputs = dict[str, Tensor]  # of one micro-batch


class GenerationBatch(NamedTuple):
    size: int  # generation_batch_size
    iterations: int  # num_iterations
    rows_done: int  # by all replicas, since training began
    micro_batches: list[Inputs]  # none if it is used up

    @classmethod
    def gather(cls, trainer: Any, mesh: Mesh) -> "GenerationBatch":
        """Returns the trainer's. All ranks must call it."""
        args, own = trainer.args, trainer._buffered_inputs or []
        is_used_up = trainer._step % (args.steps_per_generation * args.num_iterations) == 0
        # What a subclass adds may be no tensor. A resumed run then generates anew, as TRL's does.
        if is_used_up or not all(isinstance(value, Tensor) for batch in own for value in batch.values()):
            own = []
        own = [{name: value.to("cpu", copy=True) for name, value in batch.items()} for batch in own]
        in_order = [batch for round_ in zip(*mesh.dp.all_gather(own), strict=False) for batch in round_]
        rows_done = trainer._step * args.per_device_train_batch_size * mesh.dp.size
        return cls(args.generation_batch_size, args.num_iterations, rows_done, in_order)

    def hand_to(self, trainer: Any, mesh: Mesh) -> None:
        """Has the trainer go on where this batch was left."""
        args, micro_batch = trainer.args, trainer.args.per_device_train_batch_size
        if (args.generation_batch_size, args.num_iterations) != (self.size, self.iterations):
            raise RefusalError(
                f"The checkpoint has generation_batch_size={self.size} and num_iterations={self.iterations}, but this "
                f"run has {args.generation_batch_size} and {args.num_iterations}, so its prompts would come in "
                "another order. Give the checkpoint's values, or set ignore_data_skip=True."
            )
        trainer._step = self.rows_done // (micro_batch * mesh.dp.size)
        rows = [row for batch in self.micro_batches for row in _rows_of(batch)]
        starts = range(0, len(rows), micro_batch)[mesh.dp.rank :: mesh.dp.size]
        if rows or self.rows_done % (self.size * self.iterations) == 0:
            trainer._buffered_inputs = [_collate(rows[start : start + micro_batch], mesh.device) for start in starts]

    def write(self, checkpoint: Path) -> None:
        batches = enumerate(self.micro_batches)
        tensors = {f"{number}.{name}": value.contiguous() for number, batch in batches for name, value in batch.items()}
        counts = {name: str(getattr(self, name)) for name in self._fields[:-1]}
        save_file(tensors, checkpoint / GENERATION_BATCH_NAME, metadata=counts)

    @classmethod
    def read(cls, checkpoint: Path) -> "GenerationBatch":
        batches = defaultdict[int, Inputs](dict)
        with safe_open(checkpoint / GENERATION_BATCH_NAME, "pt") as file:
            size, iterations, rows_done = (int(file.metadata()[name]) for name in cls._fields[:-1])
            for key in file.keys():  # noqa: SIM118  It is no mapping.
                number, _, name = key.partition(".")
                batches[int(number)][name] = file.get_tensor(key)
        return cls(size, iterations, rows_done, [batches[number] for number in sorted(batches)])


def _rows_of(batch: Inputs) -> list[Inputs]:
    """Returns each row as a micro-batch of its own. A number, such as the count of tokens, belongs to all."""
    rows = range(len(batch["completion_ids"]))
    return [{name: value[row : row + 1] if value.ndim else value for name, value in batch.items()} for row in rows]


def _collate(rows: list[Inputs], device: torch.device) -> Inputs:
    batch = {}
    for name, first in rows[0].items():
        values = [row[name] for row in rows]
        if first.ndim > 1:
            batch[name] = pad([each[0] for each in values], padding_side="left" if "prompt" in name else "right")
        else:
            batch[name] = torch.cat(values) if first.ndim else first
    return {name: value.to(device) for name, value in batch.items()}
