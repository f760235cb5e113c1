"""Puts a split model's weights together again."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from hf_autotp import _upstream
from hf_autotp.mesh import Group
from hf_autotp.parallel.layer import PlannedLayer, split_layers


def whole_state_dict(model: nn.Module, group: Group, keep: bool) -> dict[str, Tensor]:
    """The whole weights, on the host of each rank that wants to `keep` them. All ranks of the group must call it.

    A device holds one whole tensor at a time. Tied weights stay one tensor, so that they are written once.
    """
    if not any(group.collect(keep)):
        return {}
    layers = split_layers(model)
    state: dict[str, Tensor] = {}
    first_names: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if (first_name := first_names.setdefault(tensor, name)) != name:
            whole = state.get(first_name, tensor)
        else:
            whole = _gather(tensor, layers)
        if keep:
            # A copy, because ZeRO makes every weight a view of one flat buffer.
            state[name] = whole.to("cpu", copy=first_name == name)
    return state


def can_stream(model: nn.Module) -> bool:
    """Whether the model's files are what transformers' own `save_pretrained` makes of a plain state dict."""
    return (
        getattr(type(model), "save_pretrained", None) is PreTrainedModel.save_pretrained
        and getattr(model, "hf_quantizer", None) is None
        and not getattr(model, "peft_config", None)
    )


class WholeWeights:
    """The tensors that `save_pretrained` would write. Each is gathered when its turn comes, and then let go."""

    def __init__(self, model: Any) -> None:
        self._model, self._layers = model, split_layers(model)
        self._shards = model.state_dict(keep_vars=True)
        stand_ins = {
            shard: shard.new_empty(whole_shape_of(shard, self._layers), device="meta")
            for shard in self._shards.values()
        }
        stored = _upstream.stored_weights(model, {name: stand_ins[shard] for name, shard in self._shards.items()})
        # A weight stored in parts or merged with others (experts, say) is converted together with its decoder layer.
        by_layer = _upstream.converts_weights(model)
        self._batches = [list(names) for _, names in groupby(stored, _layer_of if by_layer else None)]
        self.outline = dict(self._converted(stored.__getitem__))

    def gather(self) -> Iterator[tuple[str, Tensor]]:
        """All ranks of the TP group must run through it."""
        return self._converted(lambda name: _gather(self._shards[name], self._layers))

    def _converted(self, read: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        for names in self._batches:
            yield from revert_weight_conversion(self._model, {name: read(name) for name in names}).items()


def whole_shape_of(tensor: Tensor, layers: Mapping[Tensor, PlannedLayer]) -> tuple[int, ...]:
    return layers[tensor].whole_shape(tensor) if tensor in layers else tuple(tensor.shape)


def _gather(tensor: Tensor, layers: Mapping[Tensor, PlannedLayer]) -> Tensor:
    return layers[tensor].gather(tensor.detach()) if tensor in layers else tensor.detach()


def _layer_of(name: str) -> str:
    return match[0] if (match := re.match(r".*?\.\d+\.", name)) else ""
