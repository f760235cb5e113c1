"""Has `from_pretrained` give deferred weights. It still finds the files, matches the names and fills what is missing.

That happens inside `deferring()`, and while a ZeRO-3 config of ours is in force. There it takes the place of
`zero.Init`, under which a script's changes to the weights are lost, TP fails, and a load on one rank hangs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy, deepcopy
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig, deepspeed_config, is_deepspeed_zero3_enabled

from hf_autotp import _upstream
from hf_autotp.deferred import Deferred, Values, values_of

_callers: list[object] = []  # not a context variable, because transformers loads on several threads
_quantizers: list[object] = []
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
    """Defers the reading of weights for as long as this HfDeepSpeedConfig is the one in force."""
    _wrap_loader()
    _our_configs.add(config)


def _defers() -> bool:
    return bool(_callers) or any(config.config is deepspeed_config() for config in _our_configs)


@cache
def _wrap_loader() -> None:
    _upstream.wrap_loader(_load, _read, _convert, uses_zero_init=lambda: is_deepspeed_zero3_enabled() and not _defers())


def _load(
    load: Callable[..., Any], model: nn.Module, state_dict: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """Defers nothing for a quantizer, whose own tensor classes would take a deferred weight's placeholder."""
    if load_config.hf_quantizer is not None:
        _quantizers.append(load_config.hf_quantizer)
    try:
        return load(model, state_dict, load_config, *args, **kwargs)
    finally:
        if load_config.hf_quantizer is not None:
            _quantizers.pop()


def _read(read: Callable[..., Tensor], tensor: Any, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
    if not _defers() or _quantizers or str(device or "cpu") != "cpu":
        return read(tensor, device, dtype)
    mapped = tensor[...]  # which reads nothing yet, from safetensors or from a .bin file
    return Deferred.of(mapped.shape, Values(lambda: mapped, dtype or mapped.dtype))


def _convert(convert: Callable[..., Any], converter: Any, name: str, **context: Any) -> dict[str, Any]:
    """Has a weight that is put together from several (fused experts, say) converted when it is read."""
    if not _defers() or _quantizers:
        return convert(converter, name, **context)
    converter.collected_tensors = converter.materialize_tensors()
    if all(isinstance(part, Deferred) for parts in converter.collected_tensors.values() for part in parts):
        # Some conversions look at the model's shapes, which are shards' by the time of the read.
        if (model := context["model"]) not in _as_built:
            _as_built[model] = deepcopy(model)
        later = partial(convert, layer_name=name, model=_as_built[model], config=_as_built[model].config)
        with suppress(NotImplementedError, RuntimeError):  # it needs values, or it fails and transformers says why
            return _Conversion(later, converter).deferred()
    return convert(converter, name, **context)


class _Conversion:
    def __init__(self, convert: Callable[[Any], dict[str, Any]], converter: Any) -> None:
        self._convert, self._converter = convert, converter

    def deferred(self) -> dict[str, Tensor]:
        outline = self._run(lambda part: torch.empty(part.shape, dtype=part.dtype, device="meta"))
        return {
            target: Deferred.of(like.shape, Values(partial(self._make, target), like.dtype))
            for target, like in outline.items()
        }

    def _make(self, target: str) -> Tensor:
        return self._run(values_of)[target]

    def _run(self, read: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        twin = copy(self._converter)  # since a conversion uses up its tensors
        twin.collected_tensors = {key: list(map(read, parts)) for key, parts in twin.collected_tensors.items()}
        return {target: each[0] if isinstance(each, list) else each for target, each in self._convert(twin).items()}
