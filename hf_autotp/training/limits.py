"""Refuses the arguments and trainers under which a run would not equal one process."""

from typing import Any, NoReturn

from hf_autotp.engine.optimizers import check_configured_optimizer, check_optimizer_name


def check_arguments(args: Any) -> None:
    refusals = {
        "auto_find_batch_size": (args.auto_find_batch_size, "one rank would retry alone. Set the batch size yourself."),
        "fsdp": (args.fsdp, "DeepSpeed divides the model here. Leave it out."),
        "parallelism_config": (args.parallelism_config, "autotp_size sets the layout. Leave it out."),
        "accelerator_config.split_batches": (
            args.accelerator_config.split_batches,
            "per_device_train_batch_size is the micro-batch of one TP group. Leave it out.",
        ),
        "train_sampling_strategy='batch_rebalance'": (
            args.train_sampling_strategy == "batch_rebalance",
            "it takes every rank for a replica. Use 'group_by_length'.",
        ),
    }
    for setting, (is_set, reason) in refusals.items():
        if is_set:
            raise ValueError(f"{setting} does not work with hf_autotp: {reason}")
    check_configured_optimizer(args.deepspeed)
    check_optimizer_name(args.optim.value, f"optim={args.optim.value!r}")


def check_trainer(kind: type) -> None:
    """For a class with `AutoTPMixin` under TP. TRL's trainers read the head's weight, and most run further models."""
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


def refuse_stock_trainer(*_: Any) -> NoReturn:
    raise TypeError(
        "These arguments are hf_autotp.trl's, but the trainer is not, and TRL's own would take one rank's part of the "
        "vocabulary for all of it. Import the trainer from hf_autotp.trl too."
    )
