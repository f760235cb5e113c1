"""Declares for each family of models what neither its structure nor its TP plan can tell."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_autotp.errors import RefusalError
from hf_autotp.sharding.styles import STYLES, Style

WITHOUT_TP = "To train it with ZeRO alone, set autotp_size=1."


@dataclass(frozen=True)
class Family:
    styles: Mapping[str, Style] = field(default_factory=dict)  # by the ends of the modules' names
    is_tested: bool = False  # whether our tests compare it with one process, so that it needs no dry run
    sequence_parallel: bool | None = None  # None leaves it to the structure and the dry run


def _gathered(*blocks: str) -> Family:
    """Declares blocks that look usual, but cannot work on a part of their heads or features."""
    return Family({f"{block}.*": Style.GATHERED for block in blocks})


_TESTED = """
    llama mistral mixtral qwen2 qwen3 qwen3_moe deepseek_v3 falcon glm4 gpt_neox gpt_oss olmo2 phi3 gemma2 gemma3_text
    granite t5
"""

FAMILIES = {
    **dict.fromkeys(_TESTED.split(), Family(is_tested=True, sequence_parallel=True)),
    "codegen": _gathered("attn"),  # packs its heads in four groups
    "gemma3n_text": _gathered("mlp"),  # keeps the features that stand out among all
    "mobilebert": Family({"predictions.decoder": Style.REPLICATED}),  # multiplies by the head's weight itself
    "mpnet": _gathered("attn"),  # is given a bias for all heads, by position
    "neomme": _gathered("output_projection"),  # a gate on the heads, by the names of an MLP
    # These take the heads' width from their input.
    **dict.fromkeys(["fsmt", "led", "pegasus_x", "trocr"], _gathered("self_attn", "encoder_attn")),
}
_registered: dict[str, Family] = {}


def register_family(model_type: str, plan: Mapping[str, str] | None = None, *, sequence_parallel: bool = False) -> None:
    """Declares how an architecture is sharded, where its structure misleads. All ranks must call it.

    The declaration is compared with one process at start-up, like a plan that was inferred.

    Args:
        model_type: That of the language model's config.
        plan: Styles by the ends of modules' names, with `*` for any text: `{"mlp.w13": "packed_colwise"}`. The styles
            are those of transformers' TP plans. Modules that are left out keep the inferred one.
        sequence_parallel: Whether the layers treat each token alone outside their attention, mixers and MLPs.
    """
    if not isinstance(model_type, str):
        raise TypeError(f"model_type is {model_type!r:.60}. Give the text that config.model_type holds.")
    if not isinstance(plan, Mapping | None):
        raise TypeError(f"plan is {plan!r:.60}. Give a dict from modules' names to styles.")
    for end, word in (plan or {}).items():
        if word not in STYLES:
            raise RefusalError(f"The plan gives {end} the style {word!r}. Use one of {', '.join(STYLES)}.")
    styles = {end: STYLES[word] for end, word in (plan or {}).items()}
    _registered[model_type] = Family(styles, sequence_parallel=sequence_parallel)


def family_of(model: PreTrainedModel) -> Family:
    """Returns a transformers model's family. Remote code may use a built-in type's name for another architecture."""
    if (model_type := model.config.model_type) in _registered:
        return _registered[model_type]
    return FAMILIES.get(model_type, Family()) if home_of(model).startswith("transformers.models.") else Family()


def home_of(model: nn.Module) -> str:
    """Returns the Python module that defines the model's architecture, also for a user's subclass."""
    if type(model).__module__.startswith("transformers_modules."):  # remote code
        return type(model).__module__
    homes = (kind.__module__ for kind in type(model).__mro__ if "forward" in vars(kind))
    return next((home for home in homes if home.startswith("transformers.models.")), type(model).__module__)


def is_stock(module: nn.Module, kind: str) -> bool:
    """Tells whether `module` is transformers' own class of this kind, with the forward that it was written with."""
    is_own = type(module).__module__.startswith("transformers.models.") and type(module).__name__.endswith(kind)
    return is_own and is_unpatched(module.forward)


def is_unpatched(function: Any) -> bool:
    """Tells whether `function`, and all that it wraps, is as transformers left it.

    Names do not tell: wrappers copy them.
    """
    # transformers has the `kernels` package wrap some of its functions, and turn others into callable objects.
    origin = function.__globals__["__name__"] if hasattr(function, "__globals__") else type(function).__module__
    wrapped = getattr(function, "__wrapped__", None)
    return origin.startswith(("transformers.", "kernels.")) and (wrapped is None or is_unpatched(wrapped))
