"""The architectures whose split is proven equal to one process, and the check that a model really is one."""

from typing import Any

from torch import nn

# Pre-norm decoders that share Llama's module names and differ in biases, q/k norms and attention windows.
FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}

WITHOUT_TP = "To train it with ZeRO alone, set autotp_size=1."


def find_backbone(model: nn.Module) -> str:
    """The name of the model's decoder stack. Raises unless that stack is a supported family's own code."""
    if hasattr(model, "peft_config"):
        raise ValueError(f"PEFT adapters cannot be split with autotp_size above 1. {WITHOUT_TP}")
    stacks = [name for name, module in model.named_modules() if _is_family_class(module, "Model")]
    if len(stacks) != 1 or model.get_submodule(stacks[0]) is not getattr(model, "base_model", None):
        raise ValueError(
            f"{type(model).__name__} cannot be split: autotp_size above 1 supports transformers' own "
            f"{', '.join(FAMILIES.values())} models. {WITHOUT_TP}"
        )
    layers = model.get_submodule(stacks[0]).get_submodule("layers")
    for layer in layers.children():
        for part, kind in (("", "DecoderLayer"), ("self_attn", "Attention"), ("mlp", "MLP")):
            module = layer.get_submodule(part)
            # Once use_liger_kernel has run, the process builds every model with Liger's MLP, which has the same layers.
            if not _is_family_class(module, kind) and type(module).__name__ != "LigerSwiGLUMLP":
                raise ValueError(
                    f"The model has a {type(module).__name__} in place of transformers' own {kind}, so its split is "
                    f"unknown. Load the model without patches. {WITHOUT_TP}"
                )
    return stacks[0]


def is_stock(module: nn.Module, kind: str) -> bool:
    """Whether `module` is a family's own class of this kind, with the forward that it was written with."""
    return _is_family_class(module, kind) and is_unpatched(module.forward)


def is_unpatched(function: Any) -> bool:
    """Whether `function`, and all that it wraps, is as transformers left it. Names do not tell: wrappers copy them."""
    # transformers has the `kernels` package wrap some of its functions, and turn others into callable objects.
    origin = function.__globals__["__name__"] if hasattr(function, "__globals__") else type(function).__module__
    wrapped = getattr(function, "__wrapped__", None)
    return origin.startswith(("transformers.", "kernels.")) and (wrapped is None or is_unpatched(wrapped))


def _is_family_class(module: nn.Module, kind: str) -> bool:
    origin = type(module).__module__, type(module).__name__
    return any(
        origin == (f"transformers.models.{model_type}.modeling_{model_type}", prefix + kind)
        for model_type, prefix in FAMILIES.items()
    )
