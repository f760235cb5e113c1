"""Changes to a supported model under which its split would compute something else."""

from collections.abc import Iterable

from torch import nn

from hf_autotp import _upstream
from hf_autotp.deferred import Deferred
from hf_autotp.plan.families import WITHOUT_TP


def require_unquantised(model: nn.Module, purpose: str) -> None:
    if (method := getattr(model, "quantization_method", None)) is not None:
        raise ValueError(
            f"A quantised model ({getattr(method, 'value', method)}) cannot {purpose}. Load it without "
            "quantization_config, or train it with autotp_size=1 at ZeRO stage 1 or 2."
        )


def require_plain(model: nn.Module, name: str, kind: type[nn.Module]) -> None:
    """A quantised, wrapped or already distributed layer has more to it than the weight that we would cut."""
    module = model.get_submodule(name)
    if type(module) is not kind or type(module.weight) not in (nn.Parameter, Deferred) or "forward" in vars(module):
        raise ValueError(
            f"{name} is a {type(module).__name__}, not a plain {kind.__name__}, so it cannot be split. Load the model "
            f"without quantization_config, distributed_config or device_map. {WITHOUT_TP}"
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
        if parameter in cut and first != name and not {first, name} <= tied:
            raise ValueError(f"{name} and {first} are one weight, so it cannot be split. Untie them. {WITHOUT_TP}")
