"""TRL's trainers with tensor parallelism: change one import and set `autotp_size`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hf_autotp.trl import _upstream  # noqa: F401  First, so that a missing or unsuitable TRL is named.
from hf_autotp.trl.configs import (
    DistillationConfig,
    DPOConfig,
    GRPOConfig,
    KTOConfig,
    RewardConfig,
    RLOOConfig,
    SFTConfig,
)
from hf_autotp.trl.dpo import DPOTrainer
from hf_autotp.trl.kto import KTOTrainer
from hf_autotp.trl.reward import RewardTrainer
from hf_autotp.trl.sft import SFTTrainer

if TYPE_CHECKING:
    from hf_autotp.trl.distillation import DistillationTrainer
    from hf_autotp.trl.reinforcement import GRPOTrainer, RLOOTrainer

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "DistillationConfig",
    "DistillationTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "KTOConfig",
    "KTOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
]

# These are imported at their first use. TRL's modules for them import vLLM, if it is installed.
_ONLINE = {"DistillationTrainer": "distillation", "GRPOTrainer": "reinforcement", "RLOOTrainer": "reinforcement"}


def __getattr__(name: str) -> Any:
    import trl

    from hf_autotp.training.limits import unsupported_trl_trainer

    if name in _ONLINE:
        return getattr(import_module(f"{__name__}.{_ONLINE[name]}"), name)
    trainer = name.removesuffix("Config").removesuffix("Trainer") + "Trainer"
    if name.endswith(("Config", "Trainer")) and trainer in dir(trl):
        raise ImportError(unsupported_trl_trainer(trainer))  # `from` would drop the message of an AttributeError
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
