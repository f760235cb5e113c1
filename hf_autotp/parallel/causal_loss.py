"""Has a causal language model compute its own loss through the sharded head, without logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from hf_autotp import _upstream
from hf_autotp.kernels.logit_transform import LogitTransform
from hf_autotp.overrides import temporarily
from hf_autotp.parallel.loss import Scoring
from hf_autotp.parallel.vocabulary import VocabParallelHead, deferring_logits, heads_in, score_deferred
from hf_autotp.sharding.families import Family, is_stock
from hf_autotp.sharding.peft import without_adapters
from hf_autotp.sharding.plan import Plan


@contextmanager
def chunked_loss(model: nn.Module, plan: Plan) -> Iterator[None]:
    """Has a call with labels compute its loss without ever holding the logits, which must then not be read.

    A model that lacks the capability is left as it is. So is one that has since been given a forward, a loss function
    or head hooks of its own, which may read them.
    """
    core = without_adapters(model)
    if not (plan.capabilities.chunked_loss and _has_stock_loss(core)):
        yield
        return
    heads = heads_in(core.lm_head)
    loss_function = partial(_causal_lm_loss, heads, _logit_transform(plan.family, core.config))
    with temporarily(core, loss_function=loss_function), deferring_logits(heads):
        yield


def _has_stock_loss(model: PreTrainedModel) -> bool:
    """Tells whether the model's logits go from its sharded head to transformers' loss, and nowhere else."""
    if not is_stock(model, "ForCausalLM") or model.loss_function is not ForCausalLMLoss:
        return False
    head = getattr(model, "lm_head", None)
    return isinstance(head, nn.Module) and bool(heads_in(head)) and not any(map(_upstream.hooks_of, head.modules()))


def _logit_transform(family: Family, config: PreTrainedConfig) -> LogitTransform:
    divisor = getattr(config, family.logit_divisor) if family.logit_divisor else None
    cap = getattr(config, family.logit_cap) if family.logit_cap else None
    return LogitTransform(divisor or 1, cap or None)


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
    """Computes transformers' `ForCausalLMLoss` from the hidden states that a head has kept in place of `logits`."""
    if shift_labels is None:
        shift_labels = pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.flatten().to(logits.device)
    counted = targets != ignore_index
    losses = score_deferred(heads, Scoring(targets * counted, transform))[0]
    # Not a product, whose gradient would be NaN for a batch with no targets.
    return torch.where(counted, losses, 0).sum() / (counted.sum() if num_items_in_batch is None else num_items_in_batch)
