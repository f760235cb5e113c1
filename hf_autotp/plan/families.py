"""The architectures whose split is proven equal to one process, and the check that a model really is one."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from hf_autotp import _upstream

# Pre-norm decoders that share Llama's module names and differ in biases, q/k norms and attention windows.
FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}

_UNSPLIT = "To train it with ZeRO alone, set autotp_size=1."


def find_backbone(model: nn.Module) -> str:
    """The name of the model's decoder stack. Raises unless that stack is a supported family's own code."""
    if hasattr(model, "peft_config"):
        raise ValueError(f"PEFT adapters cannot be split with autotp_size above 1. {_UNSPLIT}")
    stacks = [name for name, module in model.named_modules() if _is_family_class(module, "Model")]
    if len(stacks) != 1 or model.get_submodule(stacks[0]) is not getattr(model, "base_model", None):
        raise ValueError(
            f"{type(model).__name__} cannot be split: autotp_size above 1 supports transformers' own "
            f"{', '.join(FAMILIES.values())} models. {_UNSPLIT}"
        )
    layers = model.get_submodule(stacks[0]).get_submodule("layers")
    for layer in layers.children():
        for part, kind in (("", "DecoderLayer"), ("self_attn", "Attention"), ("mlp", "MLP")):
            module = layer.get_submodule(part)
            # Once use_liger_kernel has run, the process builds every model with Liger's MLP, which has the same layers.
            if not _is_family_class(module, kind) and type(module).__name__ != "LigerSwiGLUMLP":
                raise ValueError(
                    f"The model has a {type(module).__name__} in place of transformers' own {kind}, so its split is "
                    f"unknown. Load the model without patches. {_UNSPLIT}"
                )
    return stacks[0]


def require_plain(model: nn.Module, name: str, kind: type[nn.Module]) -> None:
    """A quantised, wrapped or already distributed layer has more to it than the weight that we would cut."""
    module = model.get_submodule(name)
    if type(module) is not kind or type(module.weight) is not nn.Parameter or "forward" in vars(module):
        raise ValueError(
            f"{name} is a {type(module).__name__}, not a plain {kind.__name__}, so it cannot be split. Load the model "
            f"without quantization_config, distributed_config, device_map or adapters. {_UNSPLIT}"
        )


def require_unobserved(model: nn.Module, names: Iterable[str]) -> None:
    """A hook inside the layers would get a shard where it expects the whole, and nothing would tell it so."""
    for name in names:
        for inner, module in model.get_submodule(name).named_modules(prefix=name):
            if any(
                not getattr(hook, "__module__", "").startswith("transformers.") for hook in _upstream.hooks_of(module)
            ):
                raise ValueError(
                    f"{inner} has a hook, which would see only one rank's tokens or features. Use "
                    "output_hidden_states=True instead, or add the hook after you make the Trainer if shards will do."
                )


def require_unshared(model: nn.Module, may_tie: Iterable[str], split: Iterable[str]) -> None:
    """Apart from a tied embedding and head, a weight that is cut for one layer would be wrong for any other."""
    tied = {f"{name}.weight" for name in may_tie}
    cut = {model.get_submodule(name).weight for name in split}
    first_names: dict[nn.Parameter, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(parameter, name)
        if parameter in cut and first != name and {first, name} != tied:
            raise ValueError(f"{name} and {first} are one weight, so it cannot be split. Untie them. {_UNSPLIT}")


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
