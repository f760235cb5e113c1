"""Has a causal language model compute its own loss through the split head, without logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.loss.loss_utils import ForCausalLMLoss

from hf_autotp import _upstream
from hf_autotp.kernels.logit_transform import LogitTransform
from hf_autotp.overrides import temporarily
from hf_autotp.parallel.loss import Scoring
from hf_autotp.parallel.vocabulary import VocabParallelHead, deferring_logits, heads_in, score_deferred
from hf_autotp.sharding.families import family_of, is_stock
from hf_autotp.sharding.peft import without_adapters


@contextmanager
def loss_only(model: nn.Module) -> Iterator[None]:
    """Inside, a call with labels computes its loss without ever holding the logits, so they must not be read.

    An unproven model, or one with a forward, a loss function or head hooks of its own, may read them, and is left
    as it is.
    """
    core = without_adapters(model)
    heads = heads_in(core.lm_head) if isinstance(getattr(core, "lm_head", None), nn.Module) else []
    is_plain = heads and not any(map(_upstream.hooks_of, core.lm_head.modules()))
    if not (
        is_plain
        and core.loss_function is ForCausalLMLoss
        and is_stock(core, "ForCausalLM")
        and family_of(core).is_proven
    ):
        yield
        return
    family = family_of(core)
    divisor, cap = (key and getattr(core.config, key) for key in (family.logit_divisor, family.logit_cap))
    loss_function = partial(_causal_lm_loss, heads, LogitTransform(divisor or 1, cap or None))
    with temporarily(core, loss_function=loss_function), deferring_logits(heads):
        yield


def _causal_lm_loss(
    heads: list[VocabParallelHead],
    transform: LogitTransform,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """transformers' `ForCausalLMLoss`, from the hidden states that a head has kept in place of `logits`."""
    if shift_labels is None:
        shift_labels = pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.flatten().to(logits.device)
    counted = targets != ignore_index
    losses = score_deferred(heads, Scoring(targets * counted, transform))[0]
    # Not a product, whose gradient would be NaN for a batch with no targets.
    return torch.where(counted, losses, 0).sum() / (counted.sum() if num_items_in_batch is None else num_items_in_batch)
