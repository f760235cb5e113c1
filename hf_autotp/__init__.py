"""Tensor parallelism for the HuggingFace Trainer: change one import and set `autotp_size`.

Each name is imported at its first use, so that `hf-autotp --help` need not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_autotp.errors import RefusalError
    from hf_autotp.loop.setup import initialize
    from hf_autotp.planner.planning import plan_layouts
    from hf_autotp.run.load_model import load_model
    from hf_autotp.sharding.families import register_family
    from hf_autotp.training.arguments import Seq2SeqTrainingArguments, TrainingArguments
    from hf_autotp.training.frozen import shard_frozen_model
    from hf_autotp.training.mixin import AutoTPMixin, Seq2SeqTrainer, Trainer
    from hf_autotp.weights.editing import full_gradients, full_weights

__all__ = [
    "AutoTPMixin",
    "RefusalError",
    "Seq2SeqTrainer",
    "Seq2SeqTrainingArguments",
    "Trainer",
    "TrainingArguments",
    "full_gradients",
    "full_weights",
    "initialize",
    "load_model",
    "plan_layouts",
    "register_family",
    "shard_frozen_model",
]

_HOMES = {
    "AutoTPMixin": "training.mixin",
    "RefusalError": "errors",
    "Seq2SeqTrainer": "training.mixin",
    "Seq2SeqTrainingArguments": "training.arguments",
    "Trainer": "training.mixin",
    "TrainingArguments": "training.arguments",
    "full_gradients": "weights.editing",
    "full_weights": "weights.editing",
    "initialize": "loop.setup",
    "load_model": "run.load_model",
    "plan_layouts": "planner.planning",
    "register_family": "sharding.families",
    "shard_frozen_model": "training.frozen",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES and name != "callbacks":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module("hf_autotp._upstream")  # first, so that an unsuitable dependency is named before it breaks
    module = import_module(f"hf_autotp.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return [*globals(), *__all__]
