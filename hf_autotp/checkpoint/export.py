"""Turns a checkpoint into a plain model folder, in one process that holds one tensor at a time."""

import json
import re
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from hf_autotp.checkpoint.integrity import check_files, expected_files
from hf_autotp.checkpoint.manifest import DamageError, files_of, inside_folder, read_manifest
from hf_autotp.checkpoint.shards import is_from_zero3, open_shards, shard_folder
from hf_autotp.checkpoint.store import checkpoints_in
from hf_autotp.checkpoint.zero_state import MASTER_WEIGHTS
from hf_autotp.errors import RefusalError
from hf_autotp.weights import DEFAULT_SHARD_SIZE
from hf_autotp.weights.files import WEIGHTS_FILE, check_shard_size, replacing_model, write_weights
from hf_autotp.weights.merging import write_merged
from hf_autotp.weights.stored_form import WeightReader, in_stored_form

_TRAINING_FILE = re.compile(
    r"[_.].*|global_step\d+/.*|checkpoint-\d+/.*|runs/.*|.*\.pth?|latest(_universal)?|zero_to_\w+\.py|manifest\.json"
    r"|trainer_state\.json|training_args\.bin"
)
_ADAPTER_FILE = re.compile(r"(.*/)?adapter_.*|README\.md")  # PEFT's model card describes an adapter


def export(
    checkpoint: Path, out: Path, dtype: torch.dtype | None = None, max_shard_size: int | str = DEFAULT_SHARD_SIZE
) -> None:
    """Writes the weights, configs and tokenizer to `out`, or raises a RefusalError that says what stands in the way."""
    check_shard_size(max_shard_size)
    files = _open(checkpoint, out)
    source = None if _is_adapter(files, dtype) else _choose_source(files, dtype)
    with replacing_model(out) as scratch:
        files.copy(files.side_files, scratch)
        if source is not None:
            _write(scratch, source, dtype, max_shard_size)


def export_merged(
    checkpoint: Path,
    out: Path,
    base: str | None,
    dtype: torch.dtype | None,
    max_shard_size: int | str,
    unquantized: bool = False,
) -> str:
    """Writes a PEFT adapter's base model, or the one that is named, with the adapter merged in, and describes it."""
    check_shard_size(max_shard_size)
    files = _open(checkpoint, out)
    if not _is_adapter(files, dtype=None):
        raise RefusalError("it holds no PEFT adapter, so there is nothing to merge. Leave out --merge")
    if (out / "adapter_config.json").exists():
        raise RefusalError(f"{out} holds an adapter, which from_pretrained would apply a second time. Give another OUT")
    with replacing_model(out) as scratch:
        files.copy([name for name in files.side_files if not _ADAPTER_FILE.fullmatch(name)], scratch)
        return write_merged(checkpoint, base, scratch, dtype, max_shard_size, unquantized)


def _open(checkpoint: Path, out: Path) -> "_Files":
    _check_folders(checkpoint, out)
    files = _Files(checkpoint)
    files.check(files.side_files)
    return files


def _write(folder: Path, source: WeightReader, dtype: torch.dtype | None, max_shard_size: int | str) -> None:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if dtype is not None and tensor.is_floating_point() else tensor

    outline = {name: cast(like) for name, like in source.outline.items()}
    write_weights(folder, outline, ((name, cast(source.read(name))) for name in outline), max_shard_size)
    if not (config := folder / "config.json").exists():
        warnings.warn("The checkpoint has no config.json. For from_pretrained, copy the model's own.", stacklevel=2)
    elif dtype is not None:
        settings = json.loads(config.read_bytes()) | {"dtype": str(dtype).removeprefix("torch.")}
        config.write_text(json.dumps(settings, indent=2) + "\n")


class _Files:
    """A checkpoint's files. Only those that are read are checked, so damage to the others does not prevent a rescue."""

    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        self.folder, self._records = folder, expected_files(folder, manifest) if manifest else {}
        self.names = sorted({*files_of(folder), *self._records})
        self.side_files = [n for n in self.names if not (_TRAINING_FILE.fullmatch(n) or WEIGHTS_FILE.fullmatch(n))]

    def copy(self, names: Iterable[str], target: Path) -> None:
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.folder / name, target / name)

    def check(self, names: Iterable[str]) -> None:
        check_files(self.folder, {name: self._records.get(name, []) for name in names})


def _check_folders(checkpoint: Path, out: Path) -> None:
    if not checkpoint.is_dir():
        raise RefusalError("there is no such folder")
    if re.fullmatch(r"global_step\d+", checkpoint.name):
        raise RefusalError(f"it is only a part of a checkpoint. Give the folder above it: {checkpoint.parent}")
    if out.resolve() == checkpoint.resolve():
        raise RefusalError("OUT is the checkpoint itself. Give another folder")
    if shard_folder(checkpoint) is None and not any(checkpoint.glob("*.safetensors")):
        newest = list(checkpoints_in(checkpoint).values())[-1:]
        raise RefusalError(
            "it holds no weights" + "".join(f". Give one of its checkpoints, such as {p}" for p in newest)
        )


def _is_adapter(files: _Files, dtype: torch.dtype | None) -> bool:
    """Tells whether the checkpoint is a PEFT adapter's, whose file is small, unsharded, and copied like a config."""
    if "adapter_config.json" not in files.names:
        return False
    if "adapter_model.safetensors" not in files.names:
        raise RefusalError("it is a PEFT checkpoint without adapter_model.safetensors. Resume it, and call save_model")
    if dtype is not None:
        raise RefusalError("it is a PEFT adapter, which is exported as it is. Leave out --dtype, or add --merge")
    return True


def _choose_source(files: _Files, dtype: torch.dtype | None) -> WeightReader:
    has_shards = shard_folder(files.folder) is not None
    plain = [name for name in files.names if WEIGHTS_FILE.fullmatch(name)]
    if has_shards and (dtype == torch.float32 or not plain):
        return _from_shards(files, masters=dtype == torch.float32)
    try:
        return _from_plain_files(files, plain)
    except DamageError as damage:
        if not has_shards:
            raise
        warnings.warn(f"Reading the shards, because {damage}.", stacklevel=2)
        return _from_shards(files, masters=False)


def _from_plain_files(files: _Files, names: list[str]) -> WeightReader:
    files.check(names)
    if (index := "model.safetensors.index.json") in names:
        names = sorted(set(map(inside_folder, json.loads((files.folder / index).read_bytes())["weight_map"].values())))
        for name in set(names).difference(files.names):
            raise DamageError(f"{name} is missing")
    opened = [safe_open(files.folder / name, "pt") for name in names]
    homes = {name: file for file in opened for name in file.keys()}  # noqa: SIM118  It is not a dict.
    outline = {name: file.get_tensor(name).to("meta") for name, file in homes.items()}
    return WeightReader(outline, lambda name: homes[name].get_tensor(name))


def _from_shards(files: _Files, masters: bool) -> WeightReader:
    """Reads the full weights from the shards.

    With `masters`, the trained weights are ZeRO's fp32 copies, which hold more digits than a 16-bit model's.
    """
    folder = shard_folder(files.folder)
    assert folder is not None
    endings = ("_model_states.pt", "_optim_states.pt") if masters or is_from_zero3(folder) else "_model_states.pt"
    present = (name for name in files.names if (files.folder / name).parent == folder)
    files.check(name for name in present if name.endswith(endings))
    shards = open_shards(files.folder)
    if missing := shards.missing_files(optimizer=masters):
        raise DamageError(f"{missing[0]} is missing. If it is on another node's disk, copy it here")

    def read(name: str) -> Tensor:
        has_master = masters and shards.has_optimizer and name in shards.groups
        return shards.state(name, MASTER_WEIGHTS) if has_master else shards.weight(name)

    types = {name: shards.engine_state["module"][name].dtype for name in shards.first_names.values()}
    outline = {name: torch.empty(shards.full_shape(name), dtype=dtype, device="meta") for name, dtype in types.items()}
    return in_stored_form(WeightReader(outline, read), files.folder / "config.json")
