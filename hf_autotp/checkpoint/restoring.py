"""Puts a checkpoint's shards into a running engine, whichever layout wrote them. Each rank reads for itself."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.checkpoint import constants as keys
from torch import Tensor

from hf_autotp import _upstream
from hf_autotp.checkpoint.shards import PartitionedShards, Shards, affine_maps
from hf_autotp.checkpoint.zero_state import MASTER_WEIGHTS, ZeroState
from hf_autotp.engine.buffers import Fragment, partition_fragment
from hf_autotp.engine.groups import ORIGIN, Regrouping, origins_of
from hf_autotp.engine.zero3 import held_values
from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Mesh
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.progress import showing_progress
from hf_autotp.sharding.peft import adapter_configs
from hf_autotp.weights.gathering import full_shape_of

_LOSS_SCALING = keys.LOSS_SCALER, "dynamic_loss_scale", "overflow"
_OF_THIS_RUN = "params", "param_names", "fused", "foreach", "capturable", ORIGIN  # among a parameter group's entries


class Restorer:
    """Loads shards into an engine.

    Its methods raise a RefusalError for what does not fit, and wait for no other rank.
    """

    def __init__(self, engine: DeepSpeedEngine, shards: Shards, mesh: Mesh) -> None:
        self._engine, self._shards, self._mesh = engine, shards, mesh
        self._shardings = shardings_of(engine.module)
        self._tensors = engine.module.state_dict(keep_vars=True)
        self._shapes = _upstream.flat_buffer_shapes(engine)
        self._has_my_cut = (shards.tp_size, shards.maps) == (
            mesh.tp.size,
            affine_maps(getattr(engine.module, keys.UNIVERSAL_CHECKPOINT_INFO, None)),
        )

    @torch.no_grad()
    def load_weights(self) -> None:
        """Loads trained and frozen weights, and buffers."""
        self._check_weights()
        shards = self._shards
        if is_partitioned := self._engine.zero_optimization_stage() == 3:
            self._engine.optimizer.checkpoint_event_prologue()  # or gathered copies would keep the old values
            self._engine.optimizer.invalidate_secondary_tensor()
        has_my_partitions = isinstance(shards, PartitionedShards) and is_partitioned and self._has_my_files
        if not has_my_partitions and (isinstance(shards, PartitionedShards) or not self._has_my_cut):
            self._require_all_files(optimizer=False)
        load = self._load_own_partition if has_my_partitions else self._load_weight
        sizes = {name: held_values(self._tensors[name]).nbytes for name in shards.first_names}
        with showing_progress("Restoring weights", sum(sizes.values())) as advance:
            for name, size in sizes.items():
                load(name)
                advance(size)

    def load_optimizer(self, learning_rates: Sequence[float] | None = None) -> Regrouping:
        """Loads master weights, optimizer state and the engine's counters, and returns how the groups correspond."""
        optimizer, mesh = self._engine.optimizer, self._mesh
        live = ZeroState(optimizer.state_dict())
        regrouping = self._match_groups(live)
        if self._has_my_buffers(live):
            saved = self._shards.zero_state(mesh.tp.rank, mesh.dp.rank)
            masters, states = saved.masters, _copy_of(saved.states)
        else:
            self._require_all_files(optimizer=True)
            saved = self._shards.zero_state(0, 0)
            masters, states = self._repartition(saved, live, regrouping.sources)
        groups = _merge_groups([saved.groups[source] for source in regrouping.sources], live.groups)
        if learning_rates is not None:
            pairs = zip(groups, regrouping.sources, strict=True)
            groups = [_with_rate(group, learning_rates[source]) for group, source in pairs]
        if type(optimizer.optimizer).__module__.startswith("deepspeed."):  # its Adams count steps in an int
            states = {i: {k: int(v) if k == "step" else v for k, v in each.items()} for i, each in states.items()}
        state = live.replaced(masters, states, groups)
        if self._engine.fp16_enabled() and self._shards.engine_state["ds_config"].get("fp16", {}).get("enabled"):
            state |= {key: saved.entries[key] for key in _LOSS_SCALING}
        optimizer.load_state_dict([state] * mesh.dp.size, load_optimizer_states=True, load_from_fp32_weights=True)

        for counter in ("global_steps", "global_samples", "skipped_steps"):
            setattr(self._engine, counter, self._shards.engine_state[counter])
        self._load_scheduler(regrouping)
        return regrouping

    @property
    def _has_my_files(self) -> bool:
        """Tells whether a rank in this one's place, in a job of the same TP and DP sizes, wrote files that are here."""
        is_same_layout = self._has_my_cut and self._shards.dp_size == self._mesh.dp.size
        return is_same_layout and self._shards.has_rank(self._mesh.tp.rank, self._mesh.dp.rank)

    def _has_my_buffers(self, live: ZeroState) -> bool:
        def arrangement(shapes: list[Any], state: ZeroState) -> Any:
            order, lengths = [list(each.items()) for each in shapes], list(map(len, state.masters))
            gaps = state.entries.get(keys.PARAM_ALIGNMENT_PADDINGS) or ()
            return state.is_stage_3, order, lengths, [list(each) for each in gaps if any(each)]

        if not self._has_my_files:
            return False
        place = self._mesh.tp.rank, self._mesh.dp.rank
        saved = arrangement(self._shards.model_state(*place)[keys.PARAM_SHAPES], self._shards.zero_state(*place))
        return saved == arrangement(self._shapes, live)

    def _load_own_partition(self, name: str) -> None:
        assert isinstance(self._shards, PartitionedShards)
        place = self._mesh.tp.rank, self._mesh.dp.rank
        if _upstream.is_partitioned(self._tensors[name]):
            self._set_partition(name, self._shards.partition(name, *place))
        else:
            self._tensors[name].copy_(self._shards.model_state(*place)["module"][name])

    def _load_weight(self, name: str) -> None:
        shards, tp, dp = self._shards, self._mesh.tp, self._mesh.dp
        shard = shards.shard(name, tp.rank) if self._has_my_cut else self._cut(name, shards.weight(name))
        if _upstream.is_partitioned(self._tensors[name]):
            self._set_partition(name, shard.flatten()[partition_fragment(shard.numel(), dp.rank, dp.size).in_shard])
        else:
            self._tensors[name].copy_(shard)

    def _set_partition(self, name: str, values: Tensor) -> None:
        partition = _upstream.partition_of(self._tensors[name])
        if partition is not _upstream.stored_partition_of(self._tensors[name]):
            raise RefusalError(f"{name} is quantized in this run. Resume without zero_quantized_nontrainable_weights")
        partition[: len(values)].copy_(values)

    def _repartition(
        self, saved: ZeroState, live: ZeroState, sources: Sequence[int]
    ) -> tuple[list[Tensor], dict[int, Any]]:
        """Returns this rank's buffers of master weights and states, cut from one full tensor at a time."""
        masters, states, dp = [], dict[int, Any](), self._mesh.dp
        for buffer, shapes in enumerate(self._shapes):
            padded = (
                live.masters[buffer] if live.is_stage_3 else self._engine.optimizer.param_groups[buffer]["params"][0]
            )
            fragments = live.fragments(shapes, buffer, len(padded), dp.rank, dp.size)
            masters.append(self._fill_buffer(MASTER_WEIGHTS, fragments, len(padded)))
            # A group's buffers have the same kinds of state.
            old = saved.groups[sources[live.group_of(buffer)]]["params"][0]
            for key, value in saved.states.get(old, {}).items():
                is_elementwise = self._is_elementwise(key, value, len(saved.masters[old]))
                new_value = self._fill_buffer(key, fragments, len(padded)) if is_elementwise else deepcopy(value)
                states.setdefault(buffer, {})[key] = new_value
        return masters, states

    def _fill_buffer(self, key: str, fragments: Mapping[str, Fragment], size: int) -> Tensor:
        buffer = torch.zeros(size, dtype=torch.float32, device="cpu")
        with showing_progress(f"Restoring {key}", buffer.nbytes) as advance:
            for name, (in_buffer, in_shard) in fragments.items():
                if in_shard.stop > in_shard.start:
                    buffer[in_buffer] = self._cut(name, self._shards.state(name, key)).flatten()[in_shard]
                    advance(buffer[in_buffer].nbytes)
        return buffer

    def _cut(self, name: str, full: Tensor) -> Tensor:
        sharding = self._shardings.get(self._tensors[name])
        return full if sharding is None else sharding.spec.cut(full, self._mesh.tp.rank)

    def _is_elementwise(self, key: str, value: Any, elements: int) -> bool:
        """Tells whether a state has a value for each element of a partition.

        Otherwise it must be one for all, as `step`.
        """
        if value is None or isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0):
            return False
        if type(value) is Tensor and value.is_floating_point() and value.ndim == 1 and len(value) >= elements:
            return True
        raise RefusalError(
            f"the optimizer's state {key!r} cannot be cut anew (it may be quantized). {self._old_layout}"
        )

    def _load_scheduler(self, regrouping: Regrouping) -> None:
        scheduler, saved = self._engine.lr_scheduler, self._shards.engine_state["lr_scheduler"]
        if (scheduler is None) != (saved is None):
            raise RefusalError(
                f"its run had {'no' if saved is None else 'a'} scheduler in the DeepSpeed config, unlike this one. "
                "Use the scheduler that it was trained with"
            )
        if scheduler is not None:
            scheduler.load_state_dict(regrouping.rearranged(saved))

    def _check_weights(self) -> None:
        saved, way_out = self._shards.first_names, "Pass the model that it was trained with"
        # A PEFT checkpoint leaves out the frozen base model.
        may_lack_frozen = bool(adapter_configs(self._engine.module))
        needed = {name for name, tensor in self._tensors.items() if tensor.requires_grad or not may_lack_frozen}
        if unmatched := (needed - saved.keys()) | (saved.keys() - self._tensors.keys()):
            raise RefusalError(f"{min(unmatched)} is in only one of the checkpoint and the model. {way_out}")
        for name in saved:
            shape = full_shape_of(self._tensors[name], self._shardings)
            if (old_shape := self._shards.full_shape(name)) != shape:
                raise RefusalError(f"{name} has the shape {old_shape} in it, but {shape} in the model. {way_out}")

    def _match_groups(self, live: ZeroState) -> Regrouping:
        """Finds each parameter group's source. They may differ in the weights that a precision keeps in fp32."""
        saved, saved_groups = self._shards.groups, self._shards.optimizer_groups
        groups = {name: live.group_of(buffer) for buffer, shapes in enumerate(self._shapes) for name in shapes}
        origins, saved_origins = origins_of(live.groups), origins_of(saved_groups)
        ours = {name: origins[group] for name, group in groups.items()}
        if changed := ours.items() ^ {name: saved_origins[group] for name, group in saved.items()}.items():
            raise RefusalError(
                f"{min(changed)[0]} was frozen, trained or grouped otherwise than in this run. Train the same weights "
                "in the same optimizer groups, or start from the checkpoint's weights with from_pretrained"
            )
        sources = {group: saved[name] for name, group in groups.items()}
        return Regrouping(len(saved_groups), [sources[group] for group in range(len(live.groups))])

    def _require_all_files(self, optimizer: bool) -> None:
        if missing := self._shards.missing_files(optimizer):
            raise RefusalError(
                f"{missing[0]} is on another node's disk, and this layout needs all shards on every node. Copy the "
                f"nodes' {self._shards.folder.name} folders into one on each node, or on a shared file system. "
                f"{self._old_layout}, with each node in its old place"
            )

    @property
    def _old_layout(self) -> str:
        tp, dp = self._shards.tp_size, self._shards.dp_size
        stage = " under ZeRO-3" if isinstance(self._shards, PartitionedShards) else ""
        layout = f"The checkpoint resumes as it is with autotp_size={tp} on {tp * dp} processes{stage}"
        if tp == self._mesh.tp.size and not self._has_my_cut:  # its run kept a mixer or a tower replicated, say
            return (
                f"{layout}, and with autotp_check=False if it was split less than this run's model, or the other "
                "value of autotp_deal_experts if it is a mixture"
            )
        return layout


def _copy_of(states: Mapping[int, Mapping[str, Any]]) -> dict[int, Any]:
    """Copies the optimizer's states. On the host, it would otherwise go on using the mapped file."""
    copies: dict[int, Any] = {buffer: {} for buffer in states}
    sizes = {(buffer, key): getattr(value, "nbytes", 0) for buffer in states for key, value in states[buffer].items()}
    with showing_progress("Restoring the optimizer", sum(sizes.values())) as advance:
        for (buffer, key), size in sizes.items():
            copies[buffer][key] = deepcopy(states[buffer][key])
            advance(size)
    return copies


def _merge_groups(saved: Sequence[dict[str, Any]], live: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Takes the checkpoint's learning rate and other settings, which win over the arguments as in one process."""
    return [
        group | {key: value for key, value in old.items() if key not in _OF_THIS_RUN}
        for old, group in zip(saved, live, strict=True)
    ]


def _with_rate(group: dict[str, Any], rate: float) -> dict[str, Any]:
    """Returns a parameter group's settings with a new learning rate, which some optimizers keep in a tensor."""
    return group | {"lr": torch.full_like(group["lr"], rate) if isinstance(group["lr"], Tensor) else rate}
