"""Puts the weights of a split or partitioned model together again."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_autotp import _upstream
from hf_autotp.deferred import values_of
from hf_autotp.engine.partitions import has_partitions, join_partitions
from hf_autotp.mesh import Group, Mesh
from hf_autotp.parallel.collectives import gather_in_pieces
from hf_autotp.parallel.layer import Split, splits_of
from hf_autotp.plan.adapters import adapter_configs
from hf_autotp.weights.stored_form import StoredForm

Splits = Mapping[Tensor, Split]


def holders_of(model: nn.Module, mesh: Mesh) -> Group | Mesh:
    """The ranks that it takes to put the weights together."""
    return mesh if has_partitions(model) else mesh.tp


def whole_state_dict(
    model: nn.Module, mesh: Mesh, keep: bool, names: Collection[str] | None = None
) -> dict[str, Tensor]:
    """The whole weights, on the host of each rank that wants to `keep` them. All their holders must call it.

    A device holds one whole tensor at a time. Tied weights stay one tensor, so that they are written once. If `names`
    are given, the other weights are on the meta device.
    """
    if not any(holders_of(model, mesh).collect(keep)):
        return {}
    splits, state = splits_of(model), _outline(model)
    wholes: dict[Tensor, Tensor] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if names is None or name in names:
            if tensor not in wholes:
                whole = _gather(tensor, splits)
                # A copy, because ZeRO makes every weight a view of one flat buffer.
                wholes[tensor] = whole.to("cpu", copy=True) if keep else state[name]
            state[name] = wholes[tensor]
    return state if keep else {}


def adapter_names(model: Any) -> set[str] | None:
    """The weights that PEFT would store for LoRA adapters. None for any other model, which may need all of them."""
    if not (configs := adapter_configs(model)) or any(config.peft_type != "LORA" for config in configs):
        return None
    from peft import get_peft_model_state_dict

    outline = _outline(model)
    with warnings.catch_warnings(action="ignore"):  # they come again when it saves
        stored = {
            like for name in model.peft_config for like in get_peft_model_state_dict(model, outline, name).values()
        }
    return {name for name, like in outline.items() if like in stored}


def can_stream(model: nn.Module) -> bool:
    """Whether the model's files are what transformers' own `save_pretrained` makes of a plain state dict."""
    return (
        getattr(type(model), "save_pretrained", None) is PreTrainedModel.save_pretrained
        and getattr(model, "hf_quantizer", None) is None
        and not adapter_configs(model)
    )


class WholeWeights:
    """The tensors that `save_pretrained` would write. Each is gathered when its turn comes, and then let go."""

    def __init__(self, model: Any) -> None:
        self._splits = splits_of(model)
        self._shards = model.state_dict(keep_vars=True)
        self._form = StoredForm(model, _upstream.stored_weights(model, _outline(model)))
        self.outline = self._form.outline

    def gather(self) -> Iterator[tuple[str, Tensor]]:
        """A large tensor may come as several runs of its rows. All holders must run through it."""
        for names in self._form.batches:
            for weights in self._read(names):
                yield from self._form.convert(weights).items()

    def _read(self, names: tuple[str, ...]) -> Iterator[dict[str, Tensor]]:
        if self._form.is_by_layer or (split := self._splits.get(self._shards[names[0]])) is None:
            yield {name: _gather(self._shards[name], self._splits) for name in names}
        else:
            pieces = gather_in_pieces(own_shard(self._shards[names[0]]), split.layout, split.group)
            yield from ({names[0]: piece} for piece in pieces)


def whole_shape_of(tensor: Tensor, splits: Splits) -> tuple[int, ...]:
    return splits[tensor].whole_shape(tensor) if tensor in splits else tuple(_upstream.shape_of(tensor))


def _outline(model: nn.Module) -> dict[str, Tensor]:
    """The whole model's state dict, on the meta device."""
    splits, tensors = splits_of(model), model.state_dict(keep_vars=True)
    likes = {t: torch.empty(whole_shape_of(t, splits), dtype=t.dtype, device="meta") for t in tensors.values()}
    return {name: likes[tensor] for name, tensor in tensors.items()}


def own_shard(tensor: Tensor) -> Tensor:
    return join_partitions(tensor) if _upstream.is_partitioned(tensor) else values_of(tensor)


def _gather(tensor: Tensor, splits: Splits) -> Tensor:
    return splits[tensor].gather(own_shard(tensor)) if tensor in splits else own_shard(tensor)
