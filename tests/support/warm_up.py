"""Work that every rank would repeat. The server that they fork from does it once."""

from functools import cache
from importlib import import_module, metadata

import transformers
from deepspeed.utils import nvtx
from models import MODELS

for module in ("trl_cases", "hf_autotp.loop.setup", "hf_autotp.training.mixin", "hf_autotp.training.arguments"):
    import_module(module)
for config in MODELS.values():
    transformers.MODEL_MAPPING.get(transformers.CONFIG_MAPPING[config["model_type"]], None)  # imports its code
for module in (  # which an engine imports when it is made
    "runtime.zero.muon.muon_optimizer",
    "runtime.quantization",
    "module_inject.auto_ep",
    "module_inject.auto_ep_layer",
):
    import_module(f"deepspeed.{module}")
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")  # compiles all patterns

# transformers and accelerate parse packages' metadata for each DeepSpeed config.
metadata.version, metadata.metadata = cache(metadata.version), cache(metadata.metadata)
for package in ("accelerate", "deepspeed", "torch", "transformers"):
    metadata.version(package), metadata.metadata(package)
nvtx.enable_nvtx = False  # marks for a GPU's profiler
