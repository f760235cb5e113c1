"""Puts a checkpoint's shards into a running engine, whichever layout wrote them. Each rank reads for itself."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from deepspeed.checkpoint import constants as keys
from torch import Tensor

from hf_autotp import _upstream
from hf_autotp.checkpoint.shards import MASTER_WEIGHTS, Shards, affine_maps, flat_spans, overlap
from hf_autotp.mesh import Mesh
from hf_autotp.parallel.layer import split_layers
from hf_autotp.weights.export import whole_shape_of

_LOSS_SCALING = keys.LOSS_SCALER, "dynamic_loss_scale", "overflow"
_OF_THIS_RUN = "params", "param_names", "fused", "foreach", "capturable"  # among a parameter group's entries


class Restorer:
    """Its methods raise a ValueError that says what does not fit, and none of them waits for another rank."""

    def __init__(self, engine: Any, shards: Shards, mesh: Mesh) -> None:
        self._engine, self._shards, self._mesh = engine, shards, mesh
        self._layers = split_layers(engine.module)
        self._tensors = engine.module.state_dict(keep_vars=True)
        self._shapes = _upstream.flat_buffer_shapes(engine)
        self._has_my_cut = (shards.tp_size, shards.maps) == (
            mesh.tp.size,
            affine_maps(getattr(engine.module, keys.UNIVERSAL_CHECKPOINT_INFO, None)),
        )

    @torch.no_grad()
    def load_weights(self) -> None:
        """Trained and frozen weights, and buffers."""
        self._check_weights()
        if not self._has_my_cut:
            self._require_all_files(optimizer=False)
        for name in self._shards.first_names:
            if self._has_my_cut:
                self._tensors[name].copy_(self._shards.model_state(self._mesh.tp.rank)["module"][name])
            else:
                self._tensors[name].copy_(self._cut(name, self._shards.weight(name)))

    def load_optimizer(self, learning_rates: Sequence[float] | None = None) -> None:
        """Master weights, optimizer state and the engine's counters."""
        optimizer, mesh = self._engine.optimizer, self._mesh
        self._check_groups()
        state = optimizer.state_dict()
        if self._has_my_partition(state):
            saved = self._shards.optimizer_state(mesh.tp.rank, mesh.dp.rank)
            # A copy, or an optimizer on the host would go on using the mapped file.
            masters, states = saved[MASTER_WEIGHTS], deepcopy(saved[keys.BASE_OPTIMIZER_STATE]["state"])
        else:
            self._require_all_files(optimizer=True)
            saved = self._shards.optimizer_state(0, 0)
            masters, states = self._repartition(saved, state)
        groups = self._merge_groups(saved, state)
        if learning_rates is not None:
            groups = [_with_rate(group, rate) for group, rate in zip(groups, learning_rates, strict=True)]
        if type(optimizer.optimizer).__module__.startswith("deepspeed."):  # its Adams count steps in an int
            states = {i: {k: int(v) if k == "step" else v for k, v in each.items()} for i, each in states.items()}
        state |= {MASTER_WEIGHTS: masters, keys.BASE_OPTIMIZER_STATE: {"state": states, "param_groups": groups}}
        if self._engine.fp16_enabled() and self._shards.engine_state["ds_config"].get("fp16", {}).get("enabled"):
            state |= {key: saved[key] for key in _LOSS_SCALING}
        optimizer.load_state_dict([state] * mesh.dp.size, load_optimizer_states=True, load_from_fp32_weights=True)

        for counter in ("global_steps", "global_samples", "skipped_steps"):
            setattr(self._engine, counter, self._shards.engine_state[counter])
        self._load_scheduler()

    def _has_my_partition(self, state: Mapping[str, Any]) -> bool:
        shards, tp, dp = self._shards, self._mesh.tp.rank, self._mesh.dp.rank
        if not (self._has_my_cut and shards.dp_size == self._mesh.dp.size and shards.has_rank(tp, dp)):
            return False

        def arrangement(shapes: list[Any], optimizer_state: Mapping[str, Any]) -> Any:
            spans = [flat_spans(each, optimizer_state, group) for group, each in enumerate(shapes)]
            return spans, [partition.shape for partition in optimizer_state[MASTER_WEIGHTS]]

        saved = arrangement(shards.model_state(tp)[keys.PARAM_SHAPES], shards.optimizer_state(tp, dp))
        return saved == arrangement(self._shapes, state)

    def _repartition(self, saved: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[list[Tensor], dict[int, Any]]:
        """This rank's part of each group's master weights and states, cut from one whole tensor at a time."""
        masters, states = [], dict[int, Any]()
        for group, settings in enumerate(self._engine.optimizer.optimizer.param_groups):
            (flat,) = settings["params"]
            spans = flat_spans(self._shapes[group], state, group)
            masters.append(self._partition(MASTER_WEIGHTS, spans, len(flat)))
            for key, value in saved[keys.BASE_OPTIMIZER_STATE]["state"].get(group, {}).items():
                is_elementwise = self._is_elementwise(key, value, len(saved[MASTER_WEIGHTS][group]))
                new_value = self._partition(key, spans, len(flat)) if is_elementwise else deepcopy(value)
                states.setdefault(group, {})[key] = new_value
        return masters, states

    def _partition(self, key: str, spans: Mapping[str, range], size: int) -> Tensor:
        partition = torch.zeros(size, dtype=torch.float32, device="cpu")
        mine = range(self._mesh.dp.rank * size, (self._mesh.dp.rank + 1) * size)
        for name, span in spans.items():
            in_partition, in_shard = overlap(mine, span)
            if in_shard.stop > in_shard.start:
                partition[in_partition] = self._cut(name, self._shards.state(name, key)).flatten()[in_shard]
        return partition

    def _cut(self, name: str, whole: Tensor) -> Tensor:
        layer = self._layers.get(self._tensors[name])
        return whole if layer is None else layer.layout.cut(whole, self._mesh.tp.rank)

    def _is_elementwise(self, key: str, value: Any, elements: int) -> bool:
        """Whether a state has a value for each element of a partition. Otherwise it must be one for all, as `step`."""
        if value is None or isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0):
            return False
        if type(value) is Tensor and value.is_floating_point() and value.ndim == 1 and len(value) >= elements:
            return True
        raise ValueError(f"the optimizer's state {key!r} cannot be cut anew (it may be quantized). {self._old_layout}")

    def _merge_groups(self, saved: Mapping[str, Any], state: Mapping[str, Any]) -> list[dict[str, Any]]:
        """As in one process, the checkpoint's learning rate and other settings win over the arguments."""
        old_groups, groups = (each[keys.BASE_OPTIMIZER_STATE]["param_groups"] for each in (saved, state))
        return [
            group | {key: value for key, value in old.items() if key not in _OF_THIS_RUN}
            for old, group in zip(old_groups, groups, strict=True)
        ]

    def _load_scheduler(self) -> None:
        scheduler, saved = self._engine.lr_scheduler, self._shards.engine_state["lr_scheduler"]
        if (scheduler is None) != (saved is None):
            raise ValueError(
                f"its run had {'no' if saved is None else 'a'} scheduler in the DeepSpeed config, unlike this one. "
                "Use the scheduler that it was trained with"
            )
        if scheduler is not None:
            scheduler.load_state_dict(saved)

    def _check_weights(self) -> None:
        saved, way_out = self._shards.first_names, "Pass the model that it was trained with"
        # A PEFT checkpoint leaves out the frozen base model.
        may_lack_frozen = bool(getattr(self._engine.module, "peft_config", None))
        needed = {name for name, tensor in self._tensors.items() if tensor.requires_grad or not may_lack_frozen}
        if unmatched := (needed - saved.keys()) | (saved.keys() - self._tensors.keys()):
            raise ValueError(f"{min(unmatched)} is in only one of the checkpoint and the model. {way_out}")
        for name in saved:
            shape = whole_shape_of(self._tensors[name], self._layers)
            if (old_shape := self._shards.whole_shape(name)) != shape:
                raise ValueError(f"{name} has the shape {old_shape} in it, but {shape} in the model. {way_out}")

    def _check_groups(self) -> None:
        groups = {name: group for group, shapes in enumerate(self._shapes) for name in shapes}
        if changed := groups.items() ^ self._shards.groups.items():
            raise ValueError(
                f"{min(changed)[0]} was frozen, trained or grouped otherwise than in this run. Train the same weights "
                "in the same optimizer groups, or start from the checkpoint's weights with from_pretrained"
            )

    def _require_all_files(self, optimizer: bool) -> None:
        if missing := self._shards.missing_files(optimizer):
            raise ValueError(
                f"{missing[0]} is on another node's disk, and this layout needs all shards on every node. Copy the "
                f"nodes' {self._shards.folder.name} folders into one on each node, or on a shared file system. "
                f"{self._old_layout}, with each node in its old place"
            )

    @property
    def _old_layout(self) -> str:
        tp, dp = self._shards.tp_size, self._shards.dp_size
        return f"The checkpoint resumes as it is with autotp_size={tp} on {tp * dp} processes"


def _with_rate(group: dict[str, Any], rate: float) -> dict[str, Any]:
    """Some optimizers keep the rate in a tensor."""
    return group | {"lr": torch.full_like(group["lr"], rate) if isinstance(group["lr"], Tensor) else rate}
