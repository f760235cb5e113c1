"""DPO's reference log-probabilities, worked out before training and kept beside the data set's own cache."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
import xxhash
from datasets import Dataset, concatenate_datasets
from datasets.fingerprint import Hasher
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from hf_autotp.data.loader import GroupLoader
from hf_autotp.engine.zero3 import held_values
from hf_autotp.mesh import Mesh
from hf_autotp.sharding.peft import is_lora
from hf_autotp.trl import _upstream

Columns = dict[str, Tensor]


def score_pairs(loader: GroupLoader, score: Callable[[Any], tuple[Tensor, Tensor]], name: str, mesh: Mesh) -> Columns:
    pairs = []
    for batch in tqdm(loader, f"Computing reference log probs for {name} dataset", disable=mesh.rank > 0):
        pairs += loader.gather(torch.stack(score(batch), dim=1).tolist())
    chosen, rejected = torch.tensor(pairs).view(-1, 2).T
    return {"ref_chosen_logps": chosen.clone(), "ref_rejected_logps": rejected.clone()}


def with_cached_columns(dataset: Dataset, compute: Callable[[], Columns], sources: Any, mesh: Mesh) -> Dataset:
    """Adds columns that depend on the rows and on `sources`.

    Only the first rank uses the cache: nodes may share no disk.
    """
    cache = None
    if mesh.rank == 0 and dataset.cache_files:
        key = Hasher.hash((_upstream.fingerprint_of(dataset), sources))
        cache = Path(dataset.cache_files[0]["filename"]).with_name(f"reference-{key}.safetensors")
    mesh.barrier("precompute the reference's log-probabilities")
    if (columns := mesh.broadcast(lambda: _read(cache))) is None:
        columns = compute()
        _write(columns, cache)
    added = Dataset.from_dict({name: values.numpy() for name, values in columns.items()})
    return concatenate_datasets([dataset, added], axis=1)


def weights_digest(model: PreTrainedModel, mesh: Mesh) -> str:
    """Returns a digest of all ranks' shards, and of the settings that say what is done with them."""
    scales = [module.scaling for module in model.modules() if is_lora(module)]
    digest = xxhash.xxh3_128(f"{model.config.to_json_string()}{scales}".encode())
    for parameter in model.parameters():
        digest.update(held_values(parameter).cpu().flatten().view(torch.uint8).numpy().data)
    return "".join(mesh.all_gather(digest.hexdigest()))


def _read(cache: Path | None) -> Columns | None:
    with suppress(OSError, SafetensorError):
        return None if cache is None else load(cache.read_bytes())
    return None


def _write(columns: Columns, cache: Path | None) -> None:
    if cache is not None:
        with suppress(OSError):  # a data set's folder may be read-only
            (draft := cache.with_suffix(f".{uuid4().hex}")).write_bytes(save(columns))
            draft.replace(cache)
