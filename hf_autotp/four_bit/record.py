"""Keeps beside an adapter how its base was quantized, which PEFT's own files do not tell."""

from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ValidationError
from torch import nn
from transformers import BitsAndBytesConfig

from hf_autotp.compressed import Compressed
from hf_autotp.errors import RefusalError
from hf_autotp.sharding.peft import adapter_configs
from hf_autotp.sharding.quantization import four_bit_models

QUANTIZATION_FILE = "adapter_quantization.json"


class Quantization(BaseModel):
    """All that decides the values of a 4-bit base."""

    quant_type: Literal["nf4", "fp4"]
    double_quant: bool
    dtype: Literal["float32", "bfloat16", "float16"]  # that it was loaded in
    skip_modules: list[str] | None
    with_overlooked: bool  # whether fused experts and linear layers with a class of their own were quantized too

    def load_options(self) -> dict[str, Any]:
        config = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=self.quant_type,
            bnb_4bit_use_double_quant=self.double_quant,
            llm_int8_skip_modules=self.skip_modules,
        )
        return {"quantization_config": config, "dtype": getattr(torch, self.dtype)}

    def __str__(self) -> str:
        return self.quant_type.upper() + (" with double quantization" if self.double_quant else "")


def quantization_of(model: nn.Module) -> Quantization | None:
    """Returns that of the 4-bit base under the model's adapters, if it has both."""
    if not (adapter_configs(model) and (bases := four_bit_models(model))):
        return None
    config = bases[0].config
    return Quantization.model_validate(
        {
            "quant_type": config.quantization_config.bnb_4bit_quant_type,
            "double_quant": config.quantization_config.bnb_4bit_use_double_quant,
            "dtype": str(config.dtype).removeprefix("torch."),
            "skip_modules": config.quantization_config.llm_int8_skip_modules,
            "with_overlooked": any(isinstance(weight, Compressed) for weight in model.parameters()),
        }
    )


def write_quantization(model: nn.Module, folder: Path) -> None:
    if (quantization := quantization_of(model)) is not None:
        (folder / QUANTIZATION_FILE).write_text(quantization.model_dump_json(indent=2) + "\n")


def read_quantization(folder: Path) -> Quantization | None:
    if not (file := folder / QUANTIZATION_FILE).exists():
        return None
    try:
        return Quantization.model_validate_json(file.read_text("utf-8-sig"))
    except (UnicodeError, ValidationError) as error:
        raise RefusalError(f"{QUANTIZATION_FILE} is damaged. Restore it, or add --unquantized ({error})") from error
