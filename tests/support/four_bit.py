"""Stored models, and their 4-bit forms as bitsandbytes alone makes them in one process."""

import bitsandbytes
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from trl_data import store

SETTINGS = {
    "nf4, twice": {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "nf4": {"bnb_4bit_quant_type": "nf4"},
    "fp4, twice": {"bnb_4bit_use_double_quant": True},
    "fp4": {},
}
# At TP 2 the MLP's shards end on half blocks, and at TP 4 on quarters, for which bitsandbytes has no kernel.
WIDE = {"hidden_size": 64, "intermediate_size": 320, "head_dim": 16}


def config(settings="nf4, twice", **changes):
    return transformers.BitsAndBytesConfig(load_in_4bit=True, **SETTINGS[settings] | changes)


def load(folder, settings="nf4, twice", loader=transformers.AutoModelForCausalLM.from_pretrained, **options):
    """`settings` is None for a model that is stored in 4 bits."""
    model = loader(folder, **options if settings is None else options | {"quantization_config": config(settings)})
    return without_repacking(model)


def without_repacking(model):
    """On some CPUs, evaluation would repack the weights for a bf16 kernel."""
    for module in model.modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = False
    return model


def store_in_4_bits(folder, settings="nf4, twice", name="llama", **changes):
    load(store(folder / "original", name, **changes), settings).save_pretrained(folder / "4-bit")
    return str(folder / "4-bit")


@torch.no_grad()
def with_the_rest_rounded(model, settings="nf4, twice"):
    """Gives fused experts and Falcon's layers, which transformers leaves out, the values that 4 bits would."""
    chosen = config(settings)
    options = {"compress_statistics": chosen.bnb_4bit_use_double_quant, "quant_type": chosen.bnb_4bit_quant_type}
    for module in model.modules():
        if type(module).__name__.endswith(("Experts", "FalconLinear")):
            for weight in (each for name, each in module.named_parameters() if "bias" not in name):
                for matrix in weight.view(-1, *weight.shape[-2:]):
                    matrix.copy_(dequantize_4bit(*quantize_4bit(matrix.flatten(), **options)).view_as(matrix))
    return model
