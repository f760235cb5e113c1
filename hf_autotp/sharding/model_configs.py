"""Loads a model's config by its name, and finds the configs inside one."""

import runpy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from hf_autotp.errors import RefusalError


def parts_of(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """Returns the config itself, and all that it holds."""
    inner = (value for value in vars(config).values() if isinstance(value, PreTrainedConfig))
    return [config, *(part for value in inner for part in parts_of(value))]


def text_config_of(config: PreTrainedConfig) -> PreTrainedConfig:
    try:
        return config.get_text_config()
    except ValueError:  # it has one for an encoder and another for a decoder
        return config


def experts_per_token(config: PreTrainedConfig) -> int | None:
    """Returns how many routed experts each token goes to, under any of the families' names for that."""
    names = "num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "moe_top_k", "top_k_experts"
    return next((count for name in names if isinstance(count := getattr(config, name, None), int)), None)


def positions_of(config: PreTrainedConfig) -> int | None:
    """Returns the most tokens that a config allows a row, with any scaling of RoPE."""
    text = text_config_of(config)
    positions, rope = getattr(text, "max_position_embeddings", None), getattr(text, "rope_parameters", None) or {}
    if not isinstance(positions, int) or positions < 1:
        return None
    return max(positions, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", positions)))


# The heads that take token labels.
_CLASSES = {
    "AutoModelForCausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "AutoModelForSeq2SeqLM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "AutoModelForImageTextToText": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    "AutoModelForMaskedLM": transformers.MODEL_FOR_MASKED_LM_MAPPING,
}


@dataclass(frozen=True)
class ModelSource:
    model: str  # a Hub name, a folder, a config file, or a model type
    trust_remote_code: bool = False
    scripts: Sequence[Path] = ()  # that call register_family
    settings: Mapping[str, Any] = field(default_factory=dict)  # in place of a model type's defaults

    def load(self) -> tuple[Any, Any]:
        """Returns the model's class with a language-modelling head, and its config."""
        for script in self.scripts:
            runpy.run_path(str(script))
        try:
            if self.model in transformers.CONFIG_MAPPING and not Path(self.model).exists():
                config = AutoConfig.for_model(self.model, **self.settings)
            else:
                config = AutoConfig.from_pretrained(self.model, trust_remote_code=self.trust_remote_code)
        except ValueError as error:  # transformers' word for a config that it does not know
            raise RefusalError(error) from error
        return self._class_for(config), config

    def _class_for(self, config: PreTrainedConfig) -> type[PreTrainedModel]:
        remote = getattr(config, "auto_map", {}) if self.trust_remote_code else {}
        if references := [remote[auto] for auto in _CLASSES if auto in remote]:
            folder = Path(self.model).parent if Path(self.model).is_file() else self.model
            return get_class_from_dynamic_module(references[0], str(folder))
        return language_model_class(config)


def language_model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    mapped = (mapping[type(config)] for mapping in _CLASSES.values() if type(config) in mapping)
    # A vision-language model's causal class takes only the text part of its config.
    if not (classes := sorted(mapped, key=lambda kind: kind.config_class is not type(config))):
        raise RefusalError(f"a model of type {config.model_type} has no language-modelling head to train")
    return next((kind for kind in classes if kind.__name__ in (config.architectures or ())), classes[0])
