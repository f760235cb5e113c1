"""A reference's log-probabilities, worked out before training and kept beside the data set's own cache."""

from collections.abc import Callable, Sequence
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
from torch.utils.data import DataLoader
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from hf_autotp.engine.zero3 import held_values
from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Mesh
from hf_autotp.sharding.peft import is_lora
from hf_autotp.trl import _upstream
from hf_autotp.trl.metrics import TrueMetrics

Columns = dict[str, Tensor]

# TRL's digest of the reference would load all of it on each rank. `_weights_digest` takes its place.
WITHOUT_HASHING = {"hash_module": lambda module: None}


def with_reference_columns(
    trainer: TrueMetrics, dataset: Any, name: str, batch_size: int, columns: Sequence[str], setting: object
) -> Dataset:
    """Stands in for `_precompute_ref_logps`.

    Args:
        columns: The names of the results of `compute_ref_log_probs`.
        setting: What else those depend on.
    """
    if not isinstance(dataset, Dataset):
        raise RefusalError(f"precompute_ref_log_probs needs a Dataset, and the {name} set is a stream. Leave it out.")
    trainer.accelerator.activate()
    run, reference = trainer._autotp, trainer.model if trainer.ref_model is None else trainer.ref_model
    # Taken once, before training changes a policy that is its own reference.
    run.reference_digest = run.reference_digest or _weights_digest(reference, run.mesh)
    workers = trainer.args.dataloader_num_workers
    batches = DataLoader(dataset, batch_size, collate_fn=trainer.data_collator, num_workers=workers)

    def compute() -> Columns:
        loader, rows = trainer.accelerator.prepare_data_loader(batches), []
        for batch in tqdm(loader, f"Computing reference log probs for {name} dataset", disable=run.mesh.rank > 0):
            results = trainer.compute_ref_log_probs(reference.eval(), batch)[: len(columns)]
            rows += loader.gather(torch.stack(results, dim=1).tolist())
        by_column = torch.tensor(rows).view(-1, len(columns)).T
        return {column: values.clone() for column, values in zip(columns, by_column, strict=True)}

    return _with_cached_columns(dataset, compute, (run.reference_digest, trainer.data_collator, setting), run.mesh)


def _with_cached_columns(dataset: Dataset, compute: Callable[[], Columns], sources: Any, mesh: Mesh) -> Dataset:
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


def _weights_digest(model: PreTrainedModel, mesh: Mesh) -> str:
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
