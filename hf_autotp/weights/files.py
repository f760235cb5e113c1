"""Writes a model's safetensors files one tensor at a time. The safetensors library wants a whole file in memory."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor
from transformers.utils.logging import set_tqdm_hook

from hf_autotp.durable import files_in, move, sync
from hf_autotp.errors import RefusalError
from hf_autotp.four_bit.record import QUANTIZATION_FILE
from hf_autotp.progress import showing_progress

Put = Callable[[Path, int, Tensor], None]  # gives a file some bytes, at an offset

WEIGHTS_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")

_LENGTH_BYTES = 8  # a file starts with the length of its header


def check_shard_size(size: int | str) -> int | str:
    """Refuses a limit that `save_pretrained` would not take: a number of bytes, or a text such as "5GB"."""
    if re.fullmatch(r"0*[1-9]\d*", str(size)):
        return int(size)
    if (match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*[KMGT]B", str(size), re.I)) and float(match[1]) > 0:
        return size
    raise RefusalError(f'max_shard_size is {size!r}. Give a number of bytes, or a size in KB, MB, GB or TB: "5GB".')


def put_on_disk(path: Path, offset: int, values: Tensor) -> None:
    with path.open("r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(values.cpu().numpy().data)


def write_weights(
    folder: Path,
    outline: Mapping[str, Tensor],
    tensors: Iterable[tuple[str, Tensor]],
    max_shard_size: int | str,
    put: Put = put_on_disk,
) -> None:
    """Writes a model's weight files.

    `outline` gives each tensor's shape and type beforehand; `tensors` brings the values, in any order.

    A tensor may come in pieces, each with the next of its rows.
    """
    outline = {name: torch.empty(like.shape, dtype=like.dtype, device="meta") for name, like in outline.items()}
    split = split_torch_state_dict_into_shards(outline, max_shard_size=check_shard_size(max_shard_size))
    starts: dict[str, int] = {}
    for file_name, names in split.filename_to_tensors.items():
        starts |= _write_header(folder / file_name, {name: outline[name] for name in names}, put)
    written: Counter[str] = Counter()  # bytes
    with showing_progress("Saving weights", sum(like.nbytes for like in outline.values())) as advance:
        for name, rows in tensors:
            like, values = outline[name], rows.detach().contiguous().view(-1).view(torch.uint8)
            is_alike = (rows.shape[1:], rows.dtype) == (like.shape[1:], like.dtype)
            if not is_alike or written[name] + len(values) > like.nbytes:
                raise ValueError(f"{name} has another shape or type than the file's header announces.")
            put(folder / split.tensor_to_filename[name], starts[name] + written[name], values)
            written[name] += len(values)
            advance(len(values))
    if lacking := [name for name, like in outline.items() if written[name] < like.nbytes]:
        raise ValueError(f"No values came for {', '.join(lacking)}, or too few.")
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


@contextmanager
def replacing_model(folder: Path, writer: int = 0) -> Iterator[Path]:
    """Gives a scratch folder, whose files take the place of the model in `folder` once all of them are on the disk."""
    scratch = folder / f"_export-{writer}"  # with save_on_each_node, several ranks may write to one folder
    shutil.rmtree(scratch, ignore_errors=True)  # left by a kill
    scratch.mkdir(parents=True)
    try:
        yield scratch
        names = files_in(scratch)
        for name in names:
            sync(scratch / name)
        for name in names:
            move(name, scratch, folder)
        if any(WEIGHTS_FILE.fullmatch(name) for name in names):
            # from_pretrained would prefer an old single file to new shards.
            for old in folder.iterdir():
                if WEIGHTS_FILE.fullmatch(old.name) and old.name not in names:
                    old.unlink(missing_ok=True)
        if "adapter_config.json" in names and QUANTIZATION_FILE not in names:  # which was an earlier adapter's
            (folder / QUANTIZATION_FILE).unlink(missing_ok=True)
        sync(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write_header(path: Path, outline: Mapping[str, Tensor], put: Put) -> dict[str, int]:
    """Gives the place in the file of each tensor. The widest types come first, which aligns all of them."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for name, like in sorted(outline.items(), key=lambda item: -item[1].itemsize):
        starts[name], end = end, end + like.nbytes
        entries[name] = {"dtype": _type_name(like.dtype), "shape": like.shape, "data_offsets": [starts[name], end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    put(path, 0, torch.frombuffer(bytearray(len(header).to_bytes(_LENGTH_BYTES, "little") + header), dtype=torch.uint8))
    return {name: _LENGTH_BYTES + len(header) + start for name, start in starts.items()}


@cache
def _type_name(dtype: torch.dtype) -> str:
    ((_, sample),) = safetensors.deserialize(safetensors.torch.save({"sample": torch.empty(1, dtype=dtype)}))
    return sample["dtype"]


@contextmanager
def without_progress_bars(description: str) -> Iterator[None]:
    def hook(make_bar: Any, args: Any, options: dict[str, Any]) -> Any:
        if options.get("desc") == description:
            options = options | {"disable": True}
        return make_bar(*args, **options) if earlier is None else earlier(make_bar, args, options)

    earlier = set_tqdm_hook(hook)
    try:
        yield
    finally:
        set_tqdm_hook(earlier)
