"""The DeepSpeed settings that were given to `accelerate launch`, as flags or in its YAML file."""

import os
from pathlib import Path
from typing import Any

import psutil
import yaml
from accelerate.commands.config.config_args import default_config_file
from accelerate.commands.launch import launch_command_parser
from accelerate.utils import parse_flag_from_env

from hf_autotp.config.reading import ConfigSource, Entries, read_text
from hf_autotp.errors import RefusalError

_VARIABLES = {
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "gradient_accumulation_steps",
    "ACCELERATE_GRADIENT_CLIPPING": "gradient_clipping",
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": "zero_optimization.stage",
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "zero_optimization.offload_optimizer.device",
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_NVME_PATH": "zero_optimization.offload_optimizer.nvme_path",
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "zero_optimization.offload_param.device",
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_NVME_PATH": "zero_optimization.offload_param.nvme_path",
}


def launcher_sources() -> dict[str, ConfigSource]:
    """Returns each piece of config under the name of its origin, if the launcher was told to use DeepSpeed."""
    if not parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        return {}
    sources: dict[str, ConfigSource] = {"accelerate launch": _flags()}
    if (file := os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")).lower() != "none":
        sources[f"accelerate's deepspeed_config_file {file}"] = file
    return sources | _inline_settings()


def _flags() -> dict[str, Any]:
    config: dict[str, Any] = {}
    for variable, path in _VARIABLES.items():
        value = os.environ.get(variable)
        if value is not None and (value.lower() != "none" or path.endswith(".device")):
            *sections, key = path.split(".")
            section = config
            for name in sections:
                section = section.setdefault(name, {})
            section[key] = value
    return config


def _inline_settings() -> dict[str, ConfigSource]:
    """Reads the settings in accelerate's YAML file, since it passes on only the names of those with no flag."""
    parser = launch_command_parser()
    own_keys = {"", *vars(parser.parse_args(["script"]))}
    dropped = set(os.environ.get("ACCELERATE_CONFIG_DS_FIELDS", "").split(",")) - own_keys
    if not dropped:
        return {}
    for ancestor in psutil.Process().parents():
        if (arguments := _launch_arguments(ancestor)) is not None:
            file = Path(ancestor.cwd(), parser.parse_args(arguments).config_file or default_config_file)
            block = yaml.load(read_text(file), _Loader)["deepspeed_config"]
            inline = Entries((key, value) for key, value in block.items() if str(key).lower() in dropped)
            inline.repeated = block.repeated
            return {f"deepspeed_config in {file}": inline}
    raise RefusalError(
        f"accelerate's YAML file sets {', '.join(sorted(dropped))} under deepspeed_config, but that file cannot be "
        "found from this process. Move those keys to a JSON file, and name it as deepspeed_config_file."
    )


def _launch_arguments(process: psutil.Process) -> list[str] | None:
    try:
        words = process.cmdline()
    except psutil.Error:
        return None
    for index, word in enumerate(words):
        if Path(word).name in ("accelerate-launch", "accelerate.commands.launch"):
            return words[index + 1 :]
        if word == "launch" and index > 0 and "accelerate" in Path(words[index - 1]).name:
            return words[index + 1 :]
    return None


class _Loader(yaml.SafeLoader):
    """Keeps repeated keys in sight."""


_Loader.add_constructor(
    yaml.resolver.BaseResolver.DEFAULT_MAPPING_TAG,
    lambda loader, node: Entries(loader.construct_pairs(node, deep=True)),
)
