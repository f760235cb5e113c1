"""Has a sharded head score tokens for TRL, which would score them from the head's weight without calling it."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled
from trl.trainer.utils import add_fused_lm_head

from hf_autotp.errors import RefusalError
from hf_autotp.kernels.variants import LogitTransform
from hf_autotp.parallel.loss import Scoring
from hf_autotp.parallel.scattered import feeding_head
from hf_autotp.parallel.vocabulary import VocabParallelHead, deferring_logits, heads_in, score_deferred
from hf_autotp.sharding.peft import layers_behind
from hf_autotp.trl import _upstream


def add_scoring_head(model: PreTrainedModel, **options: Any) -> None:
    """Stands in for TRL's `add_fused_lm_head`."""
    add_fused_lm_head(model, **options)
    slot = model.get_output_embeddings()
    if hasattr(slot, "token_adapter"):  # PEFT's wrapper for trained tokens
        if is_deepspeed_zero3_enabled() and not heads_in(slot):
            raise RefusalError(
                "Under ZeRO-3 TRL cannot score with a head that has trainable_token_indices, as a tied one has after "
                "tokens are added. Use ZeRO stage 1 or 2, or set autotp_size above 1."
            )
        vars(slot)["bias"] = layers_behind(slot, 0)[0].bias  # TRL asks for it, and the wrapper has only the weight
    if heads_in(slot):
        forward = _upstream.with_kernel(model.forward, partial(_score, slot), lambda *weights: nullcontext())
        model.forward = MethodType(_feeding_head_if_fused(forward.__func__), model)


def _feeding_head_if_fused(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def wrapper(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with feeding_head() if kwargs.get("fused_lm_head") else nullcontext():
            return forward(model, *args, **kwargs)

    return wrapper


def logit_transform(scale: float, cap: float | None, temperature: float) -> LogitTransform:
    """Returns what TRL does to logits: it scales them, caps them, and divides them by the temperature."""
    return LogitTransform(temperature / scale, None if cap is None else cap / temperature)


def refuse_padded_vocabulary(vocab_size: int | None, head: VocabParallelHead) -> None:
    if vocab_size not in (None, head.spec.total):
        raise RefusalError("A split head cannot leave out the tokens above unpadded_vocab_size. Set autotp_size=1.")


@torch.compiler.disable
def _score(
    slot: nn.Module,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    cap: float | None,
    scale: float,
    wanted: Collection[str],
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    """Takes and gives what TRL's `ChunkedLogProbFunction` does. `slot` is the head, or PEFT's wrapper of it."""
    if support_ids is not None or score_ids is not None:
        raise RefusalError("A split head takes no support_ids or score_ids. Set autotp_size=1 to use them.")
    heads = heads_in(slot)
    refuse_padded_vocabulary(vocab_size, heads[0])
    with deferring_logits(heads):
        slot(hidden)
    scoring = Scoring(targets, logit_transform(scale, cap, temperature), with_statistics=set(wanted) != {"log_probs"})
    losses, statistics = score_deferred(heads, scoring)
    if statistics is None:
        return -losses, None, None, None, None, None
    mean_logits = statistics.logit_sum / heads[0].spec.total
    return -losses, statistics.entropy, statistics.log_sum_of_squares, mean_logits, statistics.is_likeliest, None
