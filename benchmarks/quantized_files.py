"""Rewrites a saved model's files as an FP8 or an MXFP4 checkpoint, in the form in which such models are published."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

FP8_LARGEST, MX_BLOCK = 448, 32


def as_fp8(name: str, weight: Tensor, block: int) -> dict[str, Tensor]:
    """Gives a layer's projections one scale for each square block."""
    if not name.endswith("_proj.weight"):
        return {name: weight}
    blocks = weight.float().unflatten(1, (-1, block)).unflatten(0, (-1, block))
    scales = blocks.abs().amax((1, 3), keepdim=True) / FP8_LARGEST
    return {name: (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape), f"{name}_scale_inv": scales[:, 0, :, 0]}


def as_mxfp4(name: str, weight: Tensor, block: int) -> dict[str, Tensor]:
    """Gives GPT-OSS's experts random codes, and scales that make them about as large as initial weights."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}
    experts, inputs, outputs = weight.shape
    codes = torch.randint(256, (experts, outputs, inputs // MX_BLOCK, MX_BLOCK // 2), dtype=torch.uint8)
    return {f"{name}_blocks": codes, f"{name}_scales": torch.randint(119, 123, codes.shape[:-1], dtype=torch.uint8)}


def quantize_files(folder: Path, method: str, block: int = 128) -> None:
    convert, places = {"fp8": as_fp8, "mxfp4": as_mxfp4}[method], {}
    for file in sorted(folder.glob("*.safetensors")):
        parts = (convert(name, weight.clone(), block) for name, weight in load_file(file).items())
        tensors = {name: tensor.contiguous() for part in parts for name, tensor in part.items()}
        save_file(tensors, file, {"format": "pt"})
        places |= dict.fromkeys(tensors, file.name)
    if (index := folder / "model.safetensors.index.json").exists():
        index.write_text(json.dumps({"metadata": {}, "weight_map": places}))
    settings = {"quant_method": method} | ({"weight_block_size": [block, block]} if method == "fp8" else {})
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))
