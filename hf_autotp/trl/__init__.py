"""TRL's SFT and DPO trainers with tensor parallelism: change one import and set `autotp_size`."""

from typing import NoReturn

from hf_autotp.trl import _upstream  # noqa: F401  First, so that a missing or unsuitable TRL is named.
from hf_autotp.trl.configs import DPOConfig, SFTConfig
from hf_autotp.trl.dpo import DPOTrainer
from hf_autotp.trl.sft import SFTTrainer

__all__ = ["DPOConfig", "DPOTrainer", "SFTConfig", "SFTTrainer"]


def __getattr__(name: str) -> NoReturn:
    import trl

    from hf_autotp.training.limits import unsupported_trl_trainer

    trainer = name.removesuffix("Config").removesuffix("Trainer") + "Trainer"
    if name.endswith(("Config", "Trainer")) and trainer in dir(trl):
        raise ImportError(unsupported_trl_trainer(trainer))  # `from` would drop the message of an AttributeError
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
