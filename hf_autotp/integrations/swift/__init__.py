"""The ms-swift plug-in. A file that `--external_plugins` names calls `register`."""

from functools import partial
from typing import Any

from hf_autotp import _upstream  # noqa: F401  First, so that an unsuitable dependency is named.
from hf_autotp.integrations.loading import leaving_weights_unread
from hf_autotp.integrations.swift.features import SWIFT
from hf_autotp.overrides import temporarily

__all__ = ["register"]

_TRAINER_MODULE = f"{__name__}.trainer"


def register(
    *,
    autotp_check: bool = True,
    autotp_fp8: bool = False,
    autotp_deal_experts: bool = True,
    autotp_offload_activations: bool = False,
    autotp_keep_attention: bool = False,
    autotp_async_save: bool = False,
    autotp_keep_global_batch: bool = False,
) -> None:
    """Has `swift sft` and `swift pt` train with hf_autotp if they get `--deepspeed_autotp_size` or `--deepspeed`.

    The arguments are those of `hf_autotp.TrainingArguments`. ms-swift's other commands stay as they are.
    """
    from swift.trainers import TrainerFactory

    options = {
        "autotp_check": autotp_check,
        "autotp_fp8": autotp_fp8,
        "autotp_deal_experts": autotp_deal_experts,
        "autotp_offload_activations": autotp_offload_activations,
        "autotp_keep_attention": autotp_keep_attention,
        "autotp_async_save": autotp_async_save,
        "autotp_keep_global_batch": autotp_keep_global_batch,
    }
    TrainerFactory.get_training_args = partial(_training_arguments, TrainerFactory.get_training_args, options)


def _training_arguments(make: Any, options: dict[str, bool], args: Any) -> Any:
    """Starts the job, at the first place where all of ms-swift's settings are known and no model is loaded."""
    from swift.arguments.base_args import base_args
    from swift.trainers import TrainerFactory

    if args.deepspeed_autotp_size is None and not args.deepspeed:
        return make(args)
    SWIFT.check_release()
    SWIFT.check_settings(args)
    TrainerFactory.TRAINER_MAPPING["causal_lm"] = f"{_TRAINER_MODULE}.AutoTPTrainer"
    TrainerFactory.TRAINING_ARGS_MAPPING["causal_lm"] = f"{_TRAINER_MODULE}.AutoTPArguments"
    base_args.get_model_processor = leaving_weights_unread()(base_args.get_model_processor)
    ours = options | {"autotp_size": args.deepspeed_autotp_size}
    with temporarily(args, _prepare_training_args=lambda arguments: arguments.update(ours)):
        return make(args)
