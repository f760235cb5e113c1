"""Puts the weights of a sharded or partitioned model together again."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_autotp import _upstream
from hf_autotp._upstream import shape_of
from hf_autotp.deferred import values_of
from hf_autotp.engine.zero3 import has_partitions, join_partitions
from hf_autotp.mesh import Group, Mesh
from hf_autotp.parallel.collectives import gather_in_pieces
from hf_autotp.parallel.layer import Sharding, shardings_of
from hf_autotp.sharding.peft import adapter_configs, saves_adapters
from hf_autotp.weights.stored_form import StoredForm

Splits = Mapping[Tensor, Sharding]


def holders_of(model: nn.Module, mesh: Mesh) -> Group | Mesh:
    """Returns the ranks that it takes to put the weights together."""
    return mesh if has_partitions(model) else mesh.tp


def full_state_dict(
    model: nn.Module, mesh: Mesh, keep: bool, names: Collection[str] | None = None
) -> dict[str, Tensor]:
    """Returns the full weights, on the host of each rank that wants to `keep` them. All their holders must call it.

    A device holds one full tensor at a time. Tied weights stay one tensor, so that they are written once. If `names`
    are given, the other weights are on the meta device.
    """
    if not any(holders_of(model, mesh).all_gather(keep)):
        return {}
    shardings, state = shardings_of(model), _outline(model)
    full_tensors: dict[Tensor, Tensor] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if names is None or name in names:
            if tensor not in full_tensors:
                full = _gather(tensor, shardings)
                # A copy, because ZeRO makes every weight a view of one flat buffer.
                full_tensors[tensor] = full.to("cpu", copy=True) if keep else state[name]
            state[name] = full_tensors[tensor]
    return state if keep else {}


def adapter_names(model: PreTrainedModel) -> set[str] | None:
    """Names the weights that PEFT would store for LoRA adapters. Any other model may need all, and gives None."""
    if not saves_adapters(model) or any(config.peft_type != "LORA" for config in adapter_configs(model)):
        return None
    from peft import get_peft_model_state_dict

    outline = _outline(model)
    with warnings.catch_warnings(action="ignore"):  # they come again when it saves
        stored = {
            like for name in model.peft_config for like in get_peft_model_state_dict(model, outline, name).values()
        }
    return {name for name, like in outline.items() if like in stored}


def can_stream(model: nn.Module) -> bool:
    """Tells whether the model's files are what transformers' own `save_pretrained` makes of a plain state dict."""
    return (
        getattr(type(model), "save_pretrained", None) is PreTrainedModel.save_pretrained
        and getattr(model, "hf_quantizer", None) is None
        and not adapter_configs(model)
    )


class FullWeights:
    """The tensors that `save_pretrained` would write. Each is gathered when its turn comes, and then let go."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._shardings = shardings_of(model)
        self._shards = model.state_dict(keep_vars=True)
        self._form = StoredForm(model, _upstream.stored_weights(model, _outline(model)))
        self.outline = self._form.outline

    def gather(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors, a large one as several runs of its rows. All holders must run through it."""
        for names in self._form.batches:
            for weights in self._read(names):
                yield from self._form.convert(weights).items()

    def _read(self, names: tuple[str, ...]) -> Iterator[dict[str, Tensor]]:
        if self._form.is_by_layer or (sharding := self._shardings.get(self._shards[names[0]])) is None:
            yield {name: _gather(self._shards[name], self._shardings) for name in names}
        else:
            pieces = gather_in_pieces(own_shard(self._shards[names[0]]), sharding.spec, sharding.group)
            yield from ({names[0]: piece} for piece in pieces)


def full_shape_of(tensor: Tensor, shardings: Splits) -> tuple[int, ...]:
    return shardings[tensor].full_shape(tensor) if tensor in shardings else tuple(_upstream.shape_of(tensor))


def _outline(model: nn.Module) -> dict[str, Tensor]:
    """Returns the full model's state dict, on the meta device."""
    shardings, tensors = shardings_of(model), model.state_dict(keep_vars=True)
    likes = {t: torch.empty(full_shape_of(t, shardings), dtype=t.dtype, device="meta") for t in tensors.values()}
    return {name: likes[tensor] for name, tensor in tensors.items()}


def own_shard(tensor: Tensor) -> Tensor:
    return join_partitions(tensor) if _upstream.is_partitioned(tensor) else values_of(tensor)


def _gather(tensor: Tensor, shardings: Splits) -> Tensor:
    return shardings[tensor].gather(own_shard(tensor)) if tensor in shardings else own_shard(tensor)


@dataclass(frozen=True)
class ParameterCounts:
    total: int
    outside_embeddings: int
    by_rank: tuple[int, ...]  # of a TP group


def count_parameters(model: nn.Module, tp_size: int) -> ParameterCounts:
    shardings = shardings_of(model)
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    total, outside_embeddings, by_rank = 0, 0, [0] * tp_size
    for parameter in model.parameters():
        sharding = shardings.get(parameter)
        full = shape_of(parameter).numel() if sharding is None else prod(sharding.full_shape(parameter))
        total += full
        outside_embeddings += 0 if parameter in tables else full
        for rank in range(tp_size):
            by_rank[rank] += full if sharding is None else full // sharding.spec.total * sharding.spec.sizes[rank]
    return ParameterCounts(total, outside_embeddings, tuple(by_rank))
