"""Reads full tensors out of DeepSpeed's shards, ours or the stock Trainer's, in one process and one at a time.

The shards describe their own cut with the affine maps of DeepSpeed's universal checkpoints. Its converter reads the
same maps, but knows only Adam's states, drops frozen weights, and needs room on disk for a second copy.
"""

import fnmatch
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from deepspeed.checkpoint import constants as keys
from deepspeed.checkpoint.affine import ParamAffineMap
from torch import Tensor

from hf_autotp.checkpoint.manifest import DamageError, files_of, read_manifest
from hf_autotp.checkpoint.unpickling import load_shard
from hf_autotp.checkpoint.zero_state import MASTER_WEIGHTS, ZeroState
from hf_autotp.engine.buffers import Fragment, partition_fragment
from hf_autotp.errors import RefusalError

MISSED_STEPS = "missed_steps"  # a key in the shards
# Without TP, these come with a frozen 4-bit weight's place in the state dict. They are the base model's, as it is.
_BASE_STATISTIC = re.compile(r".*\.weight\.((nested_)?(absmax|quant_map)|quant_state\.bitsandbytes__\w+)")


def shard_folder(checkpoint: Path) -> Path | None:
    """Returns the `global_step*` folder that the manifest lists. The stock Trainer's output folder can have several."""
    manifest = read_manifest(checkpoint)
    paths = checkpoint.glob("global_step*") if manifest is None else (Path(name).parent for name in manifest.names)
    steps = [int(match[1]) for path in paths if (match := re.fullmatch(r"global_step(\d+)", path.name))]
    return checkpoint / f"global_step{max(steps)}" if steps else None


def shard_names(folder: Path) -> set[str]:
    """Returns the names of the checkpoint's own files in its `global_step*` folder."""
    if read_manifest(folder.parent) is None:  # the output folder of a stock run may hold many more
        return {path.name for path in folder.iterdir()}
    return {Path(name).name for name in files_of(folder.parent) if Path(name).parent.name == folder.name}


def is_from_zero3(folder: Path) -> bool:
    """Tells whether ZeRO-3 wrote this `global_step*` folder."""
    return bool(fnmatch.filter(shard_names(folder), "zero_pp_rank_*_model_states.pt"))


def open_shards(checkpoint: Path) -> "Shards":
    if (folder := shard_folder(checkpoint)) is None:
        raise RefusalError("it holds no DeepSpeed shards")
    return PartitionedShards(folder) if is_from_zero3(folder) else Shards(folder)


def affine_maps(description: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns each weight's map from a model's universal-checkpoint description, by a pattern for its name alone."""
    return (description or {}).get(keys.AFFINE_MAP, {}).get(keys.AFFINE_MAP_PARAMS, {})


class Shards:
    """A checkpoint's shards from ZeRO stages 0 to 2. The files are memory-mapped, so only the bytes in use are read."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._names, self._loaded = folder, shard_names(folder), dict[str, Any]()
        self._fragments: dict[tuple[int, int, int], dict[str, Fragment]] = {}  # by TP rank, DP rank and buffer
        if (any_model_file := min(fnmatch.filter(self._names, "*mp_rank_*_model_states.pt"), default=None)) is None:
            raise DamageError(f"{folder.name}/{self._model_file(0, 0)} is missing")
        self.engine_state = self._load(any_model_file)  # but for the weights, the same on all ranks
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
    def optimizer_groups(self) -> list[dict[str, Any]]:
        """Returns each parameter group's settings, such as `betas`."""
        return self._any_zero_state.groups

    def missing_files(self, optimizer: bool = True) -> list[str]:
        ranks = [(tp, dp) for tp in range(self.tp_size) for dp in range(self.dp_size)]
        names = list(dict.fromkeys(self._model_file(*rank) for rank in ranks))
        if optimizer and self.has_optimizer:
            names += [self._optimizer_file(*rank) for rank in ranks]
        return [f"{self.folder.name}/{name}" for name in names if name not in self._names]

    def has_rank(self, tp: int, dp: int) -> bool:
        return self._names >= {self._model_file(tp, dp), self._optimizer_file(tp, dp)}

    def model_state(self, tp: int, dp: int = 0) -> dict[str, Any]:
        return self._load(self._model_file(tp, dp))

    def zero_state(self, tp: int, dp: int) -> ZeroState:
        return ZeroState(self._load(self._optimizer_file(tp, dp))[keys.OPTIMIZER_STATE_DICT])

    @property
    def missed_steps(self) -> dict[str, int]:
        """Returns, for each weight that has had no gradient in some steps, how many those were."""
        return self.engine_state.get(MISSED_STEPS, {})

    @cached_property
    def first_names(self) -> dict[str, str]:
        """Maps each name in the state dict to the first name of the same tensor: a tied weight has two."""
        firsts: dict[Any, str] = {}
        return {
            name: firsts.setdefault((weight.data_ptr(), weight.shape) if weight.numel() else name, name)
            for name, weight in self.engine_state["module"].items()
            if not _BASE_STATISTIC.fullmatch(name)
        }

    @cached_property
    def groups(self) -> dict[str, int]:
        """Returns the parameter group of each weight that was trained."""
        return self._buffers

    def full_shape(self, name: str) -> tuple[int, ...]:
        cut = self._map(name)
        return tuple(self._shape(name, self.engine_state)) if cut is None else cut.logical_shape

    def weight(self, name: str) -> Tensor:
        """Returns a weight or a buffer, in the type that the model had."""
        return self._join(name, lambda tp: self.shard(name, tp))

    def shard(self, name: str, tp: int) -> Tensor:
        """Returns one TP rank's part of `weight`."""
        return self.model_state(tp)["module"][name]

    def state(self, name: str, key: str) -> Tensor:
        """Returns a trained weight's `MASTER_WEIGHTS`, or one of the optimizer's states for it, such as `exp_avg`."""

        def read_shard(tp: int) -> Tensor:
            parts = [self._state_fragment(name, key, tp, dp) for dp in range(self.dp_size)]
            return torch.cat(parts).view(self._shape(name, self.model_state(tp)))

        return self._join(name, read_shard)

    @cached_property
    def _buffers(self) -> dict[str, int]:
        return {name: buffer for buffer, shapes in enumerate(self.engine_state[keys.PARAM_SHAPES]) for name in shapes}

    @property
    def _any_zero_state(self) -> ZeroState:
        return ZeroState(self._load(min(fnmatch.filter(self._names, "*_optim_states.pt")))[keys.OPTIMIZER_STATE_DICT])

    def _shape(self, name: str, model_state: Mapping[str, Any]) -> torch.Size:
        return model_state["module"][name].shape

    def _state_fragment(self, name: str, key: str, tp: int, dp: int) -> Tensor:
        buffer, state = self._buffers[name], self.zero_state(tp, dp)
        if (tp, dp, buffer) not in self._fragments:
            shapes = self.model_state(tp, dp)[keys.PARAM_SHAPES][buffer]
            size = len((state if state.is_stage_3 else self.zero_state(tp, 0)).masters[buffer])
            self._fragments[tp, dp, buffer] = state.fragments(shapes, buffer, size, dp, self.dp_size)
        return state.tensor(key, buffer)[self._fragments[tp, dp, buffer][name].in_buffer]

    def _join(self, name: str, read_shard: Callable[[int], Tensor]) -> Tensor:
        if (cut := self._map(name)) is None:
            return read_shard(0)
        full = None
        # Not `cut.rebuild`, which refuses copies that differ in the last bit. Here the first rank's copy wins.
        for tp, pieces in sorted(cut.pieces_by_rank.items(), reverse=True):
            shard = read_shard(tp).flatten().clone()  # the pieces' offsets count from the start of a storage
            full = shard.new_empty(cut.numel) if full is None else full
            for piece in pieces:
                piece.source_view(full).copy_(piece.dest_view(shard))
        assert full is not None
        return full.view(cut.logical_shape)

    def _map(self, name: str) -> ParamAffineMap | None:
        """Returns how a tensor is sharded, or None if it is replicated."""
        name = self.first_names[name]
        if self.tp_size == 1 or name in self.engine_state[keys.BUFFER_NAMES]:
            return None
        if (entry := self.maps.get(f"^{re.escape(name)}$")) is not None:
            cut = ParamAffineMap.from_dict(entry)
            if all(piece.scale == 1 for pieces in cut.pieces_by_rank.values() for piece in pieces):
                return cut
        raise RefusalError(
            f"its shards do not say how {name} was split. Resume it with the DeepSpeed release and the layout that "
            "wrote it, and save the model with stage3_gather_16bit_weights_on_model_save set"
        )

    def _load(self, name: str) -> dict[str, Any]:
        if name not in self._loaded:
            self._loaded[name] = load_shard(self.folder / name)
        return self._loaded[name]

    def _model_file(self, tp: int, dp: int) -> str:
        return f"mp_rank_{tp:02d}_model_states.pt"

    def _optimizer_file(self, tp: int, dp: int) -> str:
        return f"{self._prefix}zero_pp_rank_{dp}_mp_rank_{tp:02d}_optim_states.pt"


class PartitionedShards(Shards):
    """A checkpoint's shards from ZeRO-3, where every rank has a model file.

    Its parameters are empty: a trained weight is its master copy.
    """

    def missing_files(self, optimizer: bool = True) -> list[str]:
        return super().missing_files(optimizer=True)

    @cached_property
    def first_names(self) -> dict[str, str]:
        tied = self.engine_state["shared_params"]
        stored = {*self._buffers, *self._frozen, *self.engine_state[keys.BUFFER_NAMES]}
        return {name: first for name in self.engine_state["module"] if (first := tied.get(name, name)) in stored}

    @cached_property
    def groups(self) -> dict[str, int]:
        state = self._any_zero_state
        return {name: state.group_of(buffer) for name, buffer in self._buffers.items()}

    def shard(self, name: str, tp: int) -> Tensor:
        if name in self.engine_state[keys.BUFFER_NAMES]:
            return super().shard(name, tp)
        parts = [self.partition(name, tp, dp) for dp in range(self.dp_size)]
        return torch.cat(parts).view(self._shape(name, self.model_state(tp)))

    def partition(self, name: str, tp: int, dp: int) -> Tensor:
        """Returns one rank's flat part of a parameter, without padding. It needs no other rank's files."""
        name, saved = self.first_names[name], self.model_state(tp, dp)
        if name in self._buffers:
            return self._state_fragment(name, MASTER_WEIGHTS, tp, dp).to(saved["module"][name].dtype)
        fragment = partition_fragment(self._shape(name, saved).numel(), dp, self.dp_size)
        return saved[keys.FROZEN_PARAM_FRAGMENTS][name][fragment.in_buffer]

    @property
    def _frozen(self) -> Mapping[str, torch.Size]:
        return self.engine_state.get(keys.FROZEN_PARAM_SHAPES) or {}

    def _shape(self, name: str, model_state: Mapping[str, Any]) -> torch.Size:
        if (name := self.first_names[name]) in self._buffers:
            return model_state[keys.PARAM_SHAPES][self._buffers[name]][name]
        return (
            model_state[keys.FROZEN_PARAM_SHAPES][name] if name in self._frozen else super()._shape(name, model_state)
        )

    def _model_file(self, tp: int, dp: int) -> str:
        return f"zero_pp_rank_{dp}_mp_rank_{tp:02d}_model_states.pt"
