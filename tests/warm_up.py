"""Work that every rank would repeat. The server that they fork from does it once."""

import gc
from functools import cache
from importlib import import_module, metadata

for module in ("cases", "hf_autotp.loop.setup", "hf_autotp.training.trainers", "hf_autotp.training.arguments"):
    import_module(module)
import_module("deepspeed.runtime.zero.muon.muon_optimizer")
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")  # compiles all patterns

metadata.version = cache(metadata.version)  # transformers parses two packages' metadata for each DeepSpeed config
gc.set_threshold(100_000)
