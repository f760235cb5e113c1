"""Refuses the changes to a model under which its shards would compute something else."""

from collections.abc import Collection

from torch import nn

from hf_autotp import _upstream
from hf_autotp.deferred import Deferred
from hf_autotp.errors import RefusalError
from hf_autotp.sharding.families import WITHOUT_TP
from hf_autotp.sharding.quantization import is_params4bit


def require_plain(module: nn.Module, name: str) -> None:
    """Refuses a quantised, wrapped or already distributed layer, which has more to it than the weights we would cut."""
    are_plain = (type(weight) in (nn.Parameter, Deferred) or is_params4bit(weight) for weight in module.parameters())
    if "forward" in vars(module) or not all(are_plain):
        raise RefusalError(
            f"{name} is not a plain layer, so it cannot be split. Load the model without device_map, "
            f"distributed_config or a quantization other than bitsandbytes' in 4 bits. {WITHOUT_TP}"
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
