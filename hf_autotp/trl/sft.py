"""Adapts TRL's trainer for supervised fine-tuning."""

import warnings
from collections.abc import Mapping
from dataclasses import fields
from functools import wraps
from typing import Any

import trl
from torch import Tensor
from transformers.utils import is_peft_available

from hf_autotp.run.targets import count_targets
from hf_autotp.training.arguments import TrainingArguments
from hf_autotp.trl import _upstream
from hf_autotp.trl.building import loading_shard_by_shard
from hf_autotp.trl.configs import SFTConfig
from hf_autotp.trl.head import add_scoring_head
from hf_autotp.trl.metrics import TrlRunState, TrueMetrics


class SFTTrainer(TrueMetrics, trl.SFTTrainer):
    """A `trl.SFTTrainer` that shards the model over `args.autotp_size` ranks. All ranks must call its methods."""

    @wraps(trl.SFTTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, model: Any, args: Any = None, *others: Any, **options: Any) -> None:
        if isinstance(args, TrainingArguments) and not isinstance(args, SFTConfig):  # TRL would make them its own
            args = SFTConfig(**{field.name: getattr(args, field.name) for field in fields(args) if field.init})
        self._autotp = TrlRunState(self, _sizes_of)
        ours: dict[str, object] = {"add_fused_lm_head": add_scoring_head}
        if is_peft_available():
            ours["get_peft_model"] = _adapt
        with loading_shard_by_shard(args), _upstream.replacing_in("sft_trainer", **ours):
            super().__init__(model, args, *others, **options)


def _sizes_of(inputs: Mapping[str, Tensor]) -> dict[str, int]:
    """Returns what each of a micro-batch's metrics is a mean over."""
    return dict.fromkeys(["entropy", "mean_token_accuracy"], int(count_targets(inputs, shifts=True)))


def _adapt(model: Any, config: Any, **options: Any) -> Any:
    """Wraps the model in its adapter.

    TRL trains added tokens' rows and a copy of the head. If the head is tied, PEFT cannot run the two together.
    """
    from peft import get_peft_model

    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    if is_tied and getattr(config, "trainable_token_indices", None) and "lm_head" in (config.modules_to_save or ()):
        warnings.warn(
            "lm_head is left out of modules_to_save: it is tied, and shares the trained tokens.", stacklevel=2
        )
        config.modules_to_save = [name for name in config.modules_to_save if name != "lm_head"] or None
    return get_peft_model(model, config, **options)
