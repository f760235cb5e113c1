"""The configs inside a config."""

from typing import Any

from transformers import PreTrainedConfig


def parts_of(config: Any) -> list[Any]:
    """The config itself, and all that it holds."""
    inner = (value for value in vars(config).values() if isinstance(value, PreTrainedConfig))
    return [config, *(part for value in inner for part in parts_of(value))]


def text_config_of(config: Any) -> Any:
    try:
        return config.get_text_config()
    except ValueError:  # it has one for an encoder and another for a decoder
        return config
