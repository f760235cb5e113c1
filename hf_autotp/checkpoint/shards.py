"""Reads whole tensors out of DeepSpeed's shards, ours or the stock Trainer's, in one process and one at a time.

The shards describe their own cut with the affine maps of DeepSpeed's universal checkpoints. Its converter reads the
same maps, but knows only Adam's states, drops frozen weights, and needs room on disk for a second copy.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import torch
from deepspeed.checkpoint import constants as keys
from deepspeed.checkpoint.affine import ParamAffineMap
from deepspeed.checkpoint.utils import torch_load_mmap
from torch import Tensor

from hf_autotp.checkpoint.manifest import DamageError

MASTER_WEIGHTS = keys.SINGLE_PARTITION_OF_FP32_GROUPS
Shapes = Mapping[str, Sequence[int]]


def shard_folder(checkpoint: Path) -> Path | None:
    """The checkpoint's `global_step*` folder. The stock Trainer's output folder can have several."""
    folders = (path for path in checkpoint.glob("global_step*") if re.fullmatch(r"global_step\d+", path.name))
    return max(folders, key=lambda path: int(path.name.removeprefix("global_step")), default=None)


def flat_spans(shapes: Shapes, optimizer_state: Mapping[str, Any], group: int) -> dict[str, range]:
    """Where each weight of a parameter group lies in the flat buffer that ZeRO divides among the DP ranks."""
    gaps = optimizer_state.get(keys.PARAM_ALIGNMENT_PADDINGS)
    spans, start = {}, 0
    for index, (name, shape) in enumerate(shapes.items()):
        spans[name] = range(start, start + prod(shape))
        start = spans[name].stop + (gaps[group][index] if gaps else 0)
    return spans


def overlap(span: range, other: range) -> tuple[slice, slice]:
    """What two spans have in common, counted from the start of each."""
    start = max(span.start, other.start)
    stop = max(start, min(span.stop, other.stop))
    return slice(start - span.start, stop - span.start), slice(start - other.start, stop - other.start)


def affine_maps(description: Mapping[str, Any] | None) -> dict[str, Any]:
    """From a model's universal-checkpoint description: each weight's map, by a pattern that matches only its name."""
    return (description or {}).get(keys.AFFINE_MAP, {}).get(keys.AFFINE_MAP_PARAMS, {})


class Shards:
    """The files are mapped into memory, so only the bytes that are used are read."""

    def __init__(self, checkpoint: Path) -> None:
        if (folder := shard_folder(checkpoint)) is None:
            raise ValueError("it holds no DeepSpeed shards")
        if any(folder.glob("zero_pp_rank_*_model_states.pt")):
            raise ValueError("it was written under ZeRO-3, whose shards hf_autotp cannot read")
        self.folder, self._loaded = folder, dict[str, Any]()
        self._spans: dict[tuple[int, int], dict[str, range]] = {}  # by TP rank and parameter group
        if (any_model_file := min(folder.glob("mp_rank_*_model_states.pt"), default=None)) is None:
            raise DamageError(f"{folder.name}/{self._model_file(0)} is missing")
        self.engine_state = self._load(any_model_file.name)  # but for the weights, the same on all ranks
        self.tp_size: int = self.engine_state["mp_world_size"]
        self.dp_size: int = self.engine_state["dp_world_size"]
        self.maps = affine_maps(self.engine_state.get(keys.UNIVERSAL_CHECKPOINT_INFO))
        self.has_optimizer = self.engine_state[keys.PARAM_SHAPES] is not None  # not at ZeRO-0
        self._prefix = "bf16_" if self.engine_state["ds_config"].get("bf16", {}).get("enabled") else ""

    @property
    def global_batch(self) -> int:
        config = self.engine_state["ds_config"]
        return config["train_micro_batch_size_per_gpu"] * config["gradient_accumulation_steps"] * self.dp_size

    @property
    def optimizer_settings(self) -> set[str]:
        """Their names, such as `betas`."""
        state = self._load(min(self.folder.glob("*_optim_states.pt")).name)[keys.OPTIMIZER_STATE_DICT]
        return set(state[keys.BASE_OPTIMIZER_STATE]["param_groups"][0])

    def missing_files(self, optimizer: bool = True) -> list[str]:
        names = [self._model_file(tp) for tp in range(self.tp_size)]
        if optimizer and self.has_optimizer:
            names += [self._optimizer_file(tp, dp) for tp in range(self.tp_size) for dp in range(self.dp_size)]
        return [f"{self.folder.name}/{name}" for name in names if not (self.folder / name).exists()]

    def has_rank(self, tp: int, dp: int) -> bool:
        return all((self.folder / name).exists() for name in (self._model_file(tp), self._optimizer_file(tp, dp)))

    def model_state(self, tp: int) -> dict[str, Any]:
        return self._load(self._model_file(tp))

    def optimizer_state(self, tp: int, dp: int) -> dict[str, Any]:
        return self._load(self._optimizer_file(tp, dp))[keys.OPTIMIZER_STATE_DICT]

    @cached_property
    def first_names(self) -> dict[str, str]:
        """For each name in the state dict, the first name of the same tensor: a tied weight has two."""
        firsts: dict[Any, str] = {}
        return {
            name: firsts.setdefault((weight.data_ptr(), weight.shape) if weight.numel() else name, name)
            for name, weight in self.engine_state["module"].items()
        }

    @cached_property
    def groups(self) -> dict[str, int]:
        """The parameter group of each weight that was trained."""
        return {name: group for group, shapes in enumerate(self.engine_state[keys.PARAM_SHAPES]) for name in shapes}

    def whole_shape(self, name: str) -> tuple[int, ...]:
        cut = self._map(name)
        return tuple(self.engine_state["module"][name].shape) if cut is None else cut.logical_shape

    def weight(self, name: str) -> Tensor:
        """A weight or a buffer, in the type that the model had."""
        return self._join(name, lambda tp: self.model_state(tp)["module"][name])

    def state(self, name: str, key: str) -> Tensor:
        """A trained weight's `MASTER_WEIGHTS`, or one of the optimizer's states for it, such as `exp_avg`."""
        return self._join(name, lambda tp: self._join_partitions(name, key, tp))

    def _join_partitions(self, name: str, key: str, tp: int) -> Tensor:
        group = self.groups[name]
        shapes = self.model_state(tp)[keys.PARAM_SHAPES][group]
        if (tp, group) not in self._spans:
            self._spans[tp, group] = flat_spans(shapes, self.optimizer_state(tp, 0), group)
        span = self._spans[tp, group][name]
        parts, start = [], 0
        for partition in self._partitions(key, group, tp):
            parts.append(partition[overlap(range(start, start + len(partition)), span)[0]].detach())
            start += len(partition)
        return torch.cat(parts).view(shapes[name])

    def _partitions(self, key: str, group: int, tp: int) -> Iterator[Tensor]:
        for dp in range(self.dp_size):
            saved = self.optimizer_state(tp, dp)
            yield saved[key][group] if key == MASTER_WEIGHTS else saved[keys.BASE_OPTIMIZER_STATE]["state"][group][key]

    def _join(self, name: str, read_shard: Callable[[int], Tensor]) -> Tensor:
        if (cut := self._map(name)) is None:
            return read_shard(0)
        whole = None
        # Not `cut.rebuild`, which refuses copies that differ in the last bit. Here the first rank's copy wins.
        for tp, pieces in sorted(cut.pieces_by_rank.items(), reverse=True):
            shard = read_shard(tp).flatten().clone()  # the pieces' offsets count from the start of a storage
            whole = shard.new_empty(cut.numel) if whole is None else whole
            for piece in pieces:
                piece.source_view(whole).copy_(piece.dest_view(shard))
        assert whole is not None
        return whole.view(cut.logical_shape)

    def _map(self, name: str) -> ParamAffineMap | None:
        """None for a tensor that every TP rank holds whole."""
        name = self.first_names[name]
        if self.tp_size == 1 or name in self.engine_state[keys.BUFFER_NAMES]:
            return None
        if (entry := self.maps.get(f"^{re.escape(name)}$")) is not None:
            cut = ParamAffineMap.from_dict(entry)
            if all(piece.scale == 1 for pieces in cut.pieces_by_rank.values() for piece in pieces):
                return cut
        raise ValueError(
            f"its shards do not say how {name} was split. Resume it with the DeepSpeed release and the layout that "
            "wrote it, and save the model with stage3_gather_16bit_weights_on_model_save set"
        )

    def _load(self, name: str) -> dict[str, Any]:
        if name not in self._loaded:
            self._loaded[name] = torch_load_mmap(self.folder / name, map_location="cpu", weights_only=False)
        return self._loaded[name]

    def _model_file(self, tp: int) -> str:
        return f"mp_rank_{tp:02d}_model_states.pt"

    def _optimizer_file(self, tp: int, dp: int) -> str:
        return f"{self._prefix}zero_pp_rank_{dp}_mp_rank_{tp:02d}_optim_states.pt"
