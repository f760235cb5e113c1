"""Finds data that a script has already divided among the ranks, of which the first rank's part would pass for all."""

import warnings
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler
from transformers.trainer_utils import has_length

from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Mesh


def refuse_sharded_data(loader: DataLoader[Any]) -> None:
    if any(isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1 for sampler in _samplers_of(loader)):
        raise RefusalError(
            "The data loader has a DistributedSampler, which would hide rows from the rank that deals the batches. "
            "Use the sampler that one process would, such as a RandomSampler."
        )
    if getattr(getattr(getattr(loader, "dataset", None), "_distributed", None), "world_size", 1) > 1:
        raise RefusalError(
            "The stream comes from split_dataset_by_node, but only the first rank reads it. Pass all of it."
        )


def check_coverage(loader: DataLoader[Any], mesh: Mesh) -> None:
    """Warns of a sampler that gives no more than a replica's share of the rows."""
    if mesh.size == 1 or not has_length(dataset := getattr(loader, "dataset", None)):
        return
    rows = len(dataset)  # type: ignore[arg-type]
    lengths = [len(sampler) for sampler in _samplers_of(loader) if has_length(sampler)]
    batches = getattr(loader, "batch_sampler", None)
    if has_length(batches) and (size := getattr(batches, "batch_size", None)) and not getattr(batches, "drop_last", 0):
        lengths.append(len(batches) * size)  # type: ignore[arg-type]
    sampled = min(lengths, default=rows)
    if mesh.rank == 0 and sampled < rows and sampled <= (rows + 1) // 2:
        warnings.warn(
            f"The sampler gives {sampled} of the data set's {rows} rows. The first rank's sampler serves all replicas, "
            "so if it cuts the rows by rank, the others are never seen. Use the sampler that one process would.",
            stacklevel=2,
        )


def _samplers_of(loader: DataLoader[Any]) -> list[Any]:
    return [getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)]
