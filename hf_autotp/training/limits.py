"""Refuses the trainers under which a run would not equal one process."""


def check_trainer(kind: type) -> None:
    """Refuses TRL's trainers under the bare `AutoTPMixin`: they read the head's weight, and most run further models."""
    of_trl = (base for base in kind.__mro__ if base.__module__.startswith("trl.") and base.__name__.endswith("Trainer"))
    if (theirs := next(of_trl, None)) is None:
        return
    if theirs.__module__ not in ("trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"):
        raise TypeError(unsupported_trl_trainer(theirs.__name__))
    if not any(base.__module__.startswith("hf_autotp.trl.") for base in kind.__mro__):
        raise TypeError(
            f"AutoTPMixin alone cannot split TRL's {theirs.__name__}. Among the bases of {kind.__name__}, put "
            f"hf_autotp.trl.{theirs.__name__} in its place."
        )


def unsupported_trl_trainer(name: str) -> str:
    return (
        f"TRL's {name} does not work with autotp_size above 1. hf_autotp.trl has SFTTrainer and DPOTrainer. Import "
        f"{name} and its config from trl, and train with ZeRO alone."
    )
