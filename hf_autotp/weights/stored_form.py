"""Gives weights the names and pieces that their family stores them in, which may differ from their modules'."""

import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from hf_autotp import _upstream
from hf_autotp.overrides import shadowed


class WeightReader(NamedTuple):
    outline: dict[str, Tensor]  # on the meta device
    read: Callable[[str], Tensor]


class StoredForm:
    """The names and shapes that a model's weights have in its files. `outline` has them by their modules' names."""

    def __init__(self, model: PreTrainedModel, outline: Mapping[str, Tensor]) -> None:
        self._model, self._full = model, outline
        # A weight stored in parts or merged with others (experts, say) is converted together with its layer.
        self.is_by_layer = _upstream.converts_weights(model)
        # Each conversion walks the full model, so one of everything finds out whether any is needed.
        stored = self._revert(dict(outline))
        self._is_as_held = not self.is_by_layer and all(stored.get(name) is like for name, like in outline.items())
        self.batches = [tuple(names) for _, names in groupby(outline, _layer_of if self.is_by_layer else None)]
        converted = {names: self.convert({name: outline[name] for name in names}) for names in self.batches}
        self.outline = {name: like for likes in converted.values() for name, like in likes.items()}
        self.batch_of = {name: names for names, likes in converted.items() for name in likes}

    def convert(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return weights if self._is_as_held else self._revert(weights)

    def _revert(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        # A conversion may transpose a weight whose shape is not that of the model's parameter, which is a shard here.
        with shadowed(self._model, get_parameter=self._full.__getitem__):
            return revert_weight_conversion(self._model, weights)


def in_stored_form(source: WeightReader, config_file: Path) -> WeightReader:
    """Converts weights as `save_pretrained` would, if the config is that of one of transformers' own classes."""
    if (model := _skeleton(config_file)) is None or not source.outline.keys() <= model.state_dict().keys():
        return source
    form = StoredForm(model, source.outline)

    @lru_cache(maxsize=1)
    def convert(names: tuple[str, ...]) -> dict[str, Tensor]:
        return form.convert({name: source.read(name) for name in names})

    return WeightReader(form.outline, lambda name: convert(form.batch_of[name])[name])


def _skeleton(config_file: Path) -> Any:
    try:
        model_class = getattr(transformers, json.loads(config_file.read_bytes())["architectures"][0])
        with torch.device("meta"):
            return _upstream.from_config(model_class, model_class.config_class.from_json_file(config_file))
    except Exception:  # from_pretrained takes the modules' names too, so nothing here may stand in a rescue's way
        return None


def _layer_of(name: str) -> str:
    return match[0] if (match := re.match(r".*?\.\d+\.", name)) else ""
