"""The architectures whose split is proven equal to one process, and the check that a model really is one."""

from dataclasses import dataclass
from typing import Any

from torch import nn

WITHOUT_TP = "To train it with ZeRO alone, set autotp_size=1."


@dataclass(frozen=True)
class Family:
    """A pre-norm decoder, by the names of its classes and modules. The defaults are Llama's."""

    prefix: str  # of its classes
    layer: str = "DecoderLayer"
    embedding: str = "embed_tokens"
    attention: str = "self_attn"
    query_key_value: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # or one layer that has all three, head by head
    attention_output: str = "o_proj"
    mlp_inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    mlp_output: str = "down_proj"
    final_norm: str = "norm"
    rotates_whole_heads: bool = True


FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "qwen2": Family("Qwen2"),
    "qwen3": Family("Qwen3"),
    "gpt_neox": Family(
        "GPTNeoX",
        layer="Layer",
        embedding="embed_in",
        attention="attention",
        query_key_value=("query_key_value",),
        attention_output="dense",
        mlp_inputs=("dense_h_to_4h",),
        mlp_output="dense_4h_to_h",
        final_norm="final_layer_norm",
        rotates_whole_heads=False,
    ),
}


def find_backbone(model: nn.Module) -> tuple[Any, Family]:
    """The model's decoder stack and its family. Raises unless that stack is a supported family's own code."""
    stacks = [(module, family) for module in model.modules() if (family := family_of(module, "Model"))]
    if len(stacks) != 1 or stacks[0][0] is not getattr(model, "base_model", None):
        raise ValueError(
            f"{type(model).__name__} cannot be split: autotp_size above 1 supports transformers' own "
            f"{', '.join(family.prefix for family in FAMILIES.values())} models. {WITHOUT_TP}"
        )
    stack, family = stacks[0]
    for layer in stack.get_submodule("layers").children():
        for part, kind in (("", family.layer), (family.attention, "Attention"), ("mlp", "MLP")):
            module = layer.get_submodule(part)
            # Once use_liger_kernel has run, the process builds every model with Liger's MLP, which has the same layers.
            if not family_of(module, kind) and type(module).__name__ != "LigerSwiGLUMLP":
                raise ValueError(
                    f"The model has a {type(module).__name__} in place of transformers' own {kind}, so its split is "
                    f"unknown. Load the model without patches, and name only single layers in PEFT's modules_to_save. "
                    f"{WITHOUT_TP}"
                )
    return stack, family


def is_stock(module: nn.Module, kind: str) -> bool:
    """Whether `module` is a family's own class of this kind, with the forward that it was written with."""
    return family_of(module, kind) is not None and is_unpatched(module.forward)


def is_unpatched(function: Any) -> bool:
    """Whether `function`, and all that it wraps, is as transformers left it. Names do not tell: wrappers copy them."""
    # transformers has the `kernels` package wrap some of its functions, and turn others into callable objects.
    origin = function.__globals__["__name__"] if hasattr(function, "__globals__") else type(function).__module__
    wrapped = getattr(function, "__wrapped__", None)
    return origin.startswith(("transformers.", "kernels.")) and (wrapped is None or is_unpatched(wrapped))


def family_of(module: nn.Module, kind: str) -> Family | None:
    """The family whose own class of this kind `module` is."""
    origin = type(module).__module__, type(module).__name__
    for model_type, family in FAMILIES.items():
        if origin == (f"transformers.models.{model_type}.modeling_{model_type}", family.prefix + kind):
            return family
    return None
