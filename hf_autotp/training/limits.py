"""Refuses the trainers under which a run would not equal one process."""

import transformers

from hf_autotp._upstream import shape_of
from hf_autotp.config.normalise import Config
from hf_autotp.engine.updater import Updater
from hf_autotp.errors import RefusalError
from hf_autotp.training.loss_mean import overrides

_TRLS = "SFTTrainer", "DPOTrainer", "KTOTrainer", "RewardTrainer", "GRPOTrainer", "RLOOTrainer", "DistillationTrainer"


def check_trainer(kind: type) -> None:
    """Refuses TRL's trainers under the bare `AutoTPMixin`: they read the head's weight, and most run further models."""
    of_trl = (base for base in kind.__mro__ if base.__module__.startswith("trl.") and base.__name__.endswith("Trainer"))
    if (theirs := next(of_trl, None)) is None:
        return
    if theirs.__name__ not in _TRLS or not theirs.__module__.startswith("trl.trainer."):
        raise TypeError(unsupported_trl_trainer(theirs.__name__))
    if not any(base.__module__.startswith("hf_autotp.trl.") for base in kind.__mro__):
        raise TypeError(
            f"AutoTPMixin alone cannot split TRL's {theirs.__name__}. Among the bases of {kind.__name__}, put "
            f"hf_autotp.trl.{theirs.__name__} in its place."
        )


def unsupported_trl_trainer(name: str) -> str:
    return (
        f"TRL's {name} does not work with autotp_size above 1. hf_autotp.trl has {', '.join(_TRLS)}. Import "
        f"{name} and its config from trl, and train with ZeRO alone."
    )


def check_optimizer_sources(trainer: transformers.Trainer, config: Config) -> None:
    """Refuses a script's own way to make an optimizer or a scheduler beside the config's, which would replace it."""
    own_ways = {
        "optimizer": {"create_optimizer", "create_optimizer_and_scheduler", "get_optimizer_cls_and_kwargs"},
        "scheduler": {"create_scheduler"},
    }
    for section, methods in own_ways.items():
        found = [method for method in sorted(methods) if overrides(trainer, {method})]
        if section == "optimizer" and trainer.optimizer_cls_and_kwargs is not None:
            found.append("optimizer_cls_and_kwargs")
        if found and section in config:
            raise RefusalError(
                f'The trainer has its own {found[0]}, and the DeepSpeed config has an "{section}" section, which would '
                "replace it. Keep one."
            )


def require_all_optimized(updater: Updater, clip: float) -> None:
    """Refuses trainable weights outside the optimizer, whose gradients one process would count in the clipping."""
    trainable = (weight for weight in updater.names if weight.requires_grad and shape_of(weight).numel())
    left_out = (updater.names[weight] for weight in trainable if weight not in updater.buffers.fragments)
    if clip > 0 and (name := next(left_out, None)):
        raise RefusalError(
            f"{name} is trainable, but not in the optimizer. One process would count its gradient in max_grad_norm, "
            "and ZeRO would not. Freeze it with requires_grad_(False), or add it to the optimizer."
        )
