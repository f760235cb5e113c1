"""Refuses the changes to a model under which its shards would compute something else."""

from collections.abc import Collection

from torch import nn

from hf_autotp import _upstream
from hf_autotp.deferred import Deferred
from hf_autotp.errors import RefusalError
from hf_autotp.sharding.families import WITHOUT_TP


def require_unquantised(model: nn.Module, purpose: str) -> None:
    if (method := getattr(model, "quantization_method", None)) is not None:
        raise RefusalError(
            f"A quantised model ({getattr(method, 'value', method)}) cannot {purpose}. Load it without "
            "quantization_config, or train it with autotp_size=1 at ZeRO stage 1 or 2."
        )


def require_plain(module: nn.Module, name: str) -> None:
    """Refuses a quantised, wrapped or already distributed layer, which has more to it than the weights we would cut."""
    if "forward" in vars(module) or any(type(weight) not in (nn.Parameter, Deferred) for weight in module.parameters()):
        raise RefusalError(
            f"{name} is not a plain layer, so it cannot be split. Load the model without quantization_config, "
            f"distributed_config or device_map. {WITHOUT_TP}"
        )


def require_unobserved(module: nn.Module, name: str) -> None:
    """Refuses a hook inside the layers, which would get a shard where it expects the full tensor, unwarned."""
    if (inner := find_hook(module, name)) is not None:
        raise RefusalError(
            f"{inner} has a hook, which would see only one rank's tokens or features. Use "
            "output_hidden_states=True instead, or add the hook after you make the Trainer if shards will do."
        )


def find_hook(module: nn.Module, name: str, apart_from: Collection[object] = ()) -> str | None:
    """Returns the name of the first module in this one that has a script's hook."""
    for inner, part in module.named_modules(prefix=name):
        hooks = (hook for hook in _upstream.hooks_of(part) if hook not in apart_from)
        if any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks):
            return inner
    return None
