"""Has `from_pretrained` give deferred weights. It still finds the files, matches the names and fills what is missing.

That happens inside `deferring()`, and while a ZeRO-3 config of ours is in force. There it takes the place of
`zero.Init`, under which a script's changes to the weights are lost, TP fails, and a load on one rank hangs. A
quantized model is also deferred under any config with TP, since each rank would otherwise convert all of it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import copy, deepcopy
from enum import Enum, auto
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from transformers import FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.deepspeed import HfDeepSpeedConfig, deepspeed_config, is_deepspeed_zero3_enabled

from hf_autotp import _upstream
from hf_autotp.config.resolve import is_zero3, tp_size_of
from hf_autotp.deferred import HOST, Deferred, Values, values_of

DEQUANTIZING = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}  # for checkpoints that train only dequantized


class _Deferral(Enum):
    """The tensors of one load that are deferred."""

    NONE = auto()
    ON_HOST = auto()
    FOUR_BIT = auto()  # all, which seem to be on the GPU, where transformers puts a 4-bit model unasked


_callers: list[object] = []  # not a context variable, because transformers loads on several threads
_loads: list[_Deferral] = []
_our_configs: WeakSet[Any] = WeakSet()
_as_built: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()


@contextmanager
def deferring() -> Iterator[None]:
    _wrap_loader()
    _callers.append(object())
    try:
        yield
    finally:
        _callers.pop()


def defer_under(config: HfDeepSpeedConfig) -> None:
    """Defers the reading of weights for as long as this HfDeepSpeedConfig is the one in force, if it divides them."""
    if is_zero3(config.config) or _has_tp(config.config):
        _wrap_loader()
        _our_configs.add(config)


def is_tp_in_force() -> bool:
    return any(map(_has_tp, _in_force()))


def _has_tp(config: dict[str, Any]) -> bool:
    return (tp_size_of(config) or 1) > 1


def _in_force() -> list[dict[str, Any]]:
    return [config.config for config in _our_configs if config.config is deepspeed_config()]


def _defers() -> bool:
    return bool(_callers) or any(map(is_zero3, _in_force()))


@cache
def _wrap_loader() -> None:
    _upstream.wrap_loader(_load, _read, _convert, _reserve, lambda: is_deepspeed_zero3_enabled() and not _defers())


def _deferral_of(quantizer: Any, device_map: Mapping[str, Any] | None) -> _Deferral:
    if quantizer is None:
        return _Deferral.ON_HOST if _defers() else _Deferral.NONE
    if not (_defers() or is_tp_in_force()):
        return _Deferral.NONE
    config, devices = quantizer.quantization_config, set((device_map or {}).values())
    if getattr(config, "load_in_4bit", False) and len(devices) == 1 and "disk" not in devices:
        return _Deferral.FOUR_BIT
    # Any other quantizer's tensor classes would take a deferred weight's placeholder for its values.
    is_dequantized = quantizer.pre_quantized and config.quant_method in DEQUANTIZING and config.dequantize
    return _Deferral.ON_HOST if is_dequantized else _Deferral.NONE


def _reserve(
    reserve: Callable[..., None], model: nn.Module, expanded_device_map: Mapping[str, Any], hf_quantizer: Any
) -> None:
    if _deferral_of(hf_quantizer, expanded_device_map) is not _Deferral.FOUR_BIT:
        reserve(model, expanded_device_map, hf_quantizer)


def _load(
    load: Callable[..., Any], model: nn.Module, state_dict: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    with ExitStack() as stack:
        _loads.append(_deferral_of(load_config.hf_quantizer, load_config.device_map))
        stack.callback(_loads.pop)
        if _loads[-1] is _Deferral.FOUR_BIT:
            from hf_autotp.four_bit.stand_in import quantizing_later

            stack.enter_context(quantizing_later())
        outcome = load(model, state_dict, load_config, *args, **kwargs)
        if _loads[-1] is not _Deferral.NONE:  # a save would try to undo them, though it has the plain weights
            _upstream.forget_conversions(model, _is_quantizers)
        return outcome


def _deferral() -> _Deferral:
    return _loads[-1] if _loads else _deferral_of(None, None)


def _read(read: Callable[..., Tensor], tensor: Any, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
    place = HOST if device is None else torch.device(device)
    if _deferral() is _Deferral.NONE or (_deferral() is _Deferral.ON_HOST and place != HOST):
        return read(tensor, device, dtype)
    mapped = tensor[...]  # which reads nothing yet, from safetensors or from a .bin file
    return Deferred.of(mapped.shape, Values(lambda: mapped, dtype or mapped.dtype, device=place))


def _convert(convert: Callable[..., Any], converter: Any, name: str, **context: Any) -> dict[str, Any]:
    """Has a weight that is put together from several (fused experts, say) or dequantized converted when it is read."""
    if _deferral() is _Deferral.NONE or _reads_nothing(converter):
        return convert(converter, name, **context)
    converter.collected_tensors = converter.materialize_tensors()
    if all(isinstance(part, Deferred) for parts in converter.collected_tensors.values() for part in parts):
        # Some conversions look at the model's shapes, which are shards' by the time of the read.
        if (model := context["model"]) not in _as_built:
            _as_built[model] = _skeleton_of(model)
        later = partial(convert, layer_name=name, model=_as_built[model], config=_as_built[model].config)
        with suppress(NotImplementedError, RuntimeError):  # it needs values, or it fails and transformers says why
            weights, quantize = _Conversion(later, converter).deferred(), converter.quantization_operation
            return weights if quantize is None else quantize.convert(weights, model=model)
    return convert(converter, name, **context)


def _reads_nothing(converter: Any) -> bool:
    """Tells a quantizer's own conversion that we have put off, or that has only to cast a weight with no scales."""
    return _is_quantizers(converter) and (_deferral() is _Deferral.FOUR_BIT or len(converter.collected_tensors) == 1)


def _is_quantizers(converter: Any) -> bool:
    return all(hasattr(operation, "hf_quantizer") for operation in converter.operations)


def _skeleton_of(model: nn.Module) -> nn.Module:
    likes = {each: torch.empty(each.shape, dtype=each.dtype, device="meta") for each in model.parameters()}
    return deepcopy(model, {id(weight): nn.Parameter(like, requires_grad=False) for weight, like in likes.items()})


class _Conversion:
    def __init__(self, convert: Callable[[Any], dict[str, Any]], converter: Any) -> None:
        self._convert, self._converter = convert, converter
        self._parts = [part for parts in converter.collected_tensors.values() for part in parts]

    def deferred(self) -> dict[str, Tensor]:
        outline = self._run(lambda part: torch.empty(part.shape, dtype=part.dtype, device="meta"))
        device = self._parts[0].device
        return {
            target: Deferred.of(like.shape, Values(partial(self._make, target, like), like.dtype, device=device))
            for target, like in outline.items()
        }

    def _make(self, target: str, like: Tensor) -> Tensor:
        if not (_is_quantizers(self._converter) and all(part.ndim > 2 for part in self._parts)):
            return self._run(values_of)[target]
        # Fused experts are dequantized one by one, since that takes several times the memory of its result.
        full = torch.empty_like(like, device=self._parts[0].device)
        for expert in range(len(full)):
            full[expert] = self._run(partial(_one_expert, expert))[target].detach()[0]
        return full

    def _run(self, read: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        twin = copy(self._converter)  # since a conversion uses up its tensors
        twin.collected_tensors = {key: list(map(read, parts)) for key, parts in twin.collected_tensors.items()}
        return {target: each[0] if isinstance(each, list) else each for target, each in self._convert(twin).items()}


def _one_expert(expert: int, part: Any) -> Tensor:
    return part.promised.read(part=lambda full: full[expert : expert + 1])
