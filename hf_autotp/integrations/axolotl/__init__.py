"""The axolotl plug-in: `plugins: [hf_autotp.integrations.axolotl.AutoTPPlugin]`, with `tensor_parallel_size`."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name != "AutoTPPlugin":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from hf_autotp.integrations.axolotl.plugin import AutoTPPlugin
    except ImportError as error:  # axolotl would only log that, and train with its own tensor parallelism
        raise RuntimeError(f"hf_autotp's plug-in cannot be loaded: {error}") from error
    return AutoTPPlugin
