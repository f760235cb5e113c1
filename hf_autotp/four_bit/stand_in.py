"""Has transformers' 4-bit loading give weights that are not read or quantized until they are needed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import bitsandbytes
import torch
from bitsandbytes.functional import QuantState
from torch import Tensor, nn
from transformers.integrations.bitsandbytes import Bnb4bitDeserialize, Bnb4bitQuantize
from transformers.pytorch_utils import Conv1D

from hf_autotp import _upstream
from hf_autotp.deferred import Deferred, Values, is_unread, placeholder, values_of
from hf_autotp.overrides import temporarily

Quantize = Callable[[torch.device], bitsandbytes.nn.Params4bit]

_SETTINGS = "blocksize", "compress_statistics", "quant_type", "quant_storage"
_STATISTICS = {"absmax": torch.float32, "quant_map": torch.float32}  # that a state dict has beside a weight
_NESTED_STATISTICS = {"absmax": torch.uint8, "nested_absmax": torch.float32, "nested_quant_map": torch.float32}


@dataclass(kw_only=True)
class _Bytes(Values):
    """The packed values of a weight. Loading them also gives the state that they need."""

    quantize: Quantize
    state: QuantState | None = None

    def load(self) -> Tensor:
        if self.loaded is None:
            weight = self.quantize(self.device)
            self.loaded, self.state = weight.data, weight.quant_state
        return self.loaded


class Params4bit(Deferred, bitsandbytes.nn.Params4bit):
    """Becomes bitsandbytes' parameter at its first use. It has that one's name, by which PEFT knows it."""

    promised: _Bytes
    unpacked_shape: torch.Size

    @property
    def quant_state(self) -> QuantState:
        self.become(self.promised.load())
        return self.quant_state

    def become(self, data: Tensor) -> None:
        self.promised.load()
        state = self.promised.state
        self.__class__ = bitsandbytes.nn.Params4bit
        del self.promised, self.unpacked_shape
        self.data, self.quant_state = data, state  # type: ignore[misc]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _stand_in(self.shape, vars(self) | {"promised": replace(self.promised, loaded=None)})


def _stand_in(shape: torch.Size, attributes: Mapping[str, Any]) -> Params4bit:
    values = attributes["promised"]
    weight: Any = Tensor._make_subclass(Params4bit, placeholder(shape, values.dtype, values.device))
    vars(weight).update(attributes)
    return weight


@contextmanager
def quantizing_later() -> Iterator[None]:
    """Replaces transformers' two ways to a 4-bit weight, for a load whose stored tensors are deferred."""
    with temporarily(Bnb4bitQuantize, convert=_quantize_later), temporarily(Bnb4bitDeserialize, convert=_read_later):
        yield


def fresh_stand_in(layer: Any, weight: Any) -> Params4bit:
    """Returns the weight of a 4-bit layer, from the one that it is to be quantized from."""
    settings = {name: getattr(layer.weight, name) for name in _SETTINGS}
    values = weight.promised if is_unread(weight) else Values(weight.detach, weight.dtype, device=weight.device)
    is_transposed = issubclass(layer.source_cls, Conv1D)

    def quantize(device: torch.device) -> bitsandbytes.nn.Params4bit:
        full = values.read(device)
        return bitsandbytes.nn.Params4bit(full.T if is_transposed else full, **settings).to(device)

    return _stand_in_for(layer, quantize, values)


def _quantize_later(operation: object, weights: dict[str, Any], model: nn.Module, **context: Any) -> dict[str, Tensor]:
    layers = {name: model.get_submodule(name.removesuffix(".weight")) for name in weights}
    firsts = {name: each[0] if isinstance(each, list) else each for name, each in weights.items()}
    return {name: fresh_stand_in(layers[name], weight) for name, weight in firsts.items()}


def _read_later(
    operation: object, stored: dict[str, list[Any]], model: nn.Module, full_layer_name: str, **context: Any
) -> dict[str, Any]:
    if len(stored) == 1:  # it is not quantized
        return stored
    statistics = {name: tensor for name, (tensor,) in stored.items()}
    values = statistics.pop("weight").promised

    def read(device: torch.device) -> bitsandbytes.nn.Params4bit:
        state = {name: values_of(tensor) for name, tensor in statistics.items()}
        return bitsandbytes.nn.Params4bit.from_prequantized(values.read(device), state, device=device)

    return {"weight": _stand_in_for(model.get_submodule(full_layer_name.removesuffix(".weight")), read, values)}


def _stand_in_for(layer: Any, quantize: Quantize, origin: Values) -> Params4bit:
    settings, shape = {name: getattr(layer.weight, name) for name in _SETTINGS}, (layer.out_features, layer.in_features)
    storage, device = settings["quant_storage"], origin.device
    values = _Bytes(lambda: quantize(device).data, storage, origin.seed, device=device, quantize=quantize)
    _upstream.mark_as_initialised(layer)
    _upstream.set_state_saver(layer, partial(_save_state, layer))
    own = {"promised": values, "unpacked_shape": torch.Size(shape), "bnb_quantized": True, "module": None}
    return _stand_in(torch.Size([-(-shape[0] * shape[1] // (2 * storage.itemsize)), 1]), settings | own)


def _save_state(layer: Any, state: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
    """Lists a layer's tensors without quantizing its weight, since PEFT and transformers ask just for their names.

    The statistics have their shapes once they are read.
    """
    if not isinstance(weight := layer.weight, Params4bit):
        _upstream.state_saver_of(type(layer))(layer, state, prefix, keep_vars)
        return
    _upstream.state_saver_of(nn.Linear)(layer, state, prefix, keep_vars)
    statistics = _STATISTICS | (_NESTED_STATISTICS if weight.compress_statistics else {})
    for name, dtype in (statistics | {f"quant_state.bitsandbytes__{weight.quant_type}": torch.uint8}).items():
        values = Values(partial(_statistic, weight, name), dtype, device=weight.device)
        state[f"{prefix}weight.{name}"] = Deferred.of([1], values)


def _statistic(weight: Params4bit, name: str) -> Tensor:
    return weight.quant_state.as_dict(packed=True)[name]
