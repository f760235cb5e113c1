"""Decides what is cast to 16 bits: the weights that transformers would cast, and the inputs that enter the model."""

from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.runtime.keep_in_fp32 import keep_in_fp32_pattern, tensors_to_keep_in_fp32
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import lookup
from hf_autotp.errors import RefusalError
from hf_autotp.parallel.hooks import Call, Hooks
from hf_autotp.parallel.layer import ShardedLayer


def kept_in_fp32(model: nn.Module, dtype: torch.dtype, config: Config) -> dict[Tensor, str]:
    """Returns the weights, with their names, that the model's class or the config keeps in fp32."""
    pattern = keep_in_fp32_pattern(model, lookup(config, "data_types.keep_in_fp32_modules"), dtype)
    matches = [] if pattern is None else tensors_to_keep_in_fp32(model, pattern)
    return {weight: name for name, weight, is_buffer in matches if not is_buffer}


def require_keepable(kept: dict[Tensor, str], zero3_config: Config) -> None:
    if kept and lookup(zero3_config, "zero_optimization.offload_param.device") == "cpu":
        raise RefusalError(
            f"{next(iter(kept.values()))} must stay in fp32, which ZeRO-3 cannot do with offload_param. Delete that, "
            'or to round the weight all the same, set "data_types": {"keep_in_fp32_modules": []}.'
        )


class InputCast:
    """Casts floating-point inputs where a script hands them to the model, or to a part of it outside its layers.

    So what only the loss reads keeps its digits. Labels and single numbers do too: torch takes them in any type.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, hooks: Hooks) -> None:
        self._dtype = dtype
        self._outermost: nn.Module | None = None  # of the calls that are running
        self._model = model
        for module in dict.fromkeys([model, *_entrances(model)]):
            hooks.before(module, self._enter, with_kwargs=True, prepend=True)
            hooks.after(module, self._leave, always_call=True)

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        if self._outermost is not None and module is not self._model:
            return None
        self._outermost = module
        dtype = self._dtype if module is self._model or isinstance(module, PreTrainedModel) else _type_of(module)
        return _cast(args, dtype), {key: each if "label" in key else _cast(each, dtype) for key, each in kwargs.items()}

    @torch.compiler.disable
    def _leave(self, module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        if module is self._outermost:
            self._outermost = None


def _entrances(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the transformers models, and torch's own layers outside their backbones, such as a head."""
    if isinstance(module, PreTrainedModel):
        yield module
        if any(isinstance(child, nn.ModuleList) for child in module.children()):
            return
    elif isinstance(module, nn.Linear | nn.LayerNorm | nn.Conv1d | nn.Conv2d) and not isinstance(module, ShardedLayer):
        yield module
    for child in module.children():
        if not (isinstance(child, nn.ModuleList) and type(module).__module__.startswith("transformers.")):
            yield from _entrances(child)


def _type_of(layer: nn.Module) -> torch.dtype:
    return next((weight.dtype for weight in layer.parameters()), torch.float32)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() and value.ndim > 0 else value
    if type(value) in (list, tuple):
        return type(value)(_cast(each, dtype) for each in value)
    if type(value) is dict:
        return {key: _cast(each, dtype) for key, each in value.items()}
    return value
