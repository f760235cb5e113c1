"""The embedding and the head, each split by vocabulary. To their callers they give whole results."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.loss.loss_utils import ForCausalLMLoss

from hf_autotp import _upstream
from hf_autotp.mesh import Group
from hf_autotp.overrides import temporarily
from hf_autotp.parallel.collectives import sum_parts
from hf_autotp.parallel.layer import PlannedLayer
from hf_autotp.parallel.linear import GatheredLinear
from hf_autotp.parallel.loss import UNCHANGED, Squash, token_losses
from hf_autotp.plan.adapters import without_adapters
from hf_autotp.plan.families import family_of, is_stock
from hf_autotp.plan.layout import Layout


def _require_in_vocabulary(tokens: Tensor, size: int, what: str) -> None:
    # No rank would own such a token, so it would pass as zeros where one process raises.
    _upstream.assert_on_device(
        ((tokens >= 0) & (tokens < size)).all(),
        f"{what} has a token outside the model's vocabulary of {size}. If you added tokens, call "
        "model.resize_token_embeddings(len(tokenizer)) before you make the Trainer.",
    )


class SplitEmbedding(PlannedLayer):
    """Each rank looks up the tokens that it owns, and the group sums the results."""

    tokens: range

    @classmethod
    def cut(cls, module: Any, layout: Layout, group: Group) -> Self:
        module.tokens = layout.spans[group.rank]
        return cls.convert(module, {"weight": layout}, group)

    def forward(self, input_ids: Tensor) -> Tensor:
        _require_in_vocabulary(input_ids, self.num_embeddings, "input_ids")
        is_mine = (input_ids >= self.tokens.start) & (input_ids < self.tokens.stop)
        has_padding = self.padding_idx is not None and self.padding_idx in self.tokens
        with temporarily(self, padding_idx=self.padding_idx - self.tokens.start if has_padding else None):
            rows = super().forward((input_ids - self.tokens.start) % len(self.tokens))  # which may scale them
        return sum_parts(rows * (is_mine | self.group.is_simulated)[..., None], self.group)


class SplitHead(GatheredLinear):
    """Gives whole logits, except inside `loss_only`, where it leaves the projection to the loss."""

    defers_to_loss = False
    deferred: Any = None
    was_called = False

    def forward(self, hidden: Tensor, targets: Tensor | None = None, squash: Squash = UNCHANGED) -> Tensor:
        """With `targets`, gives each one's loss. That is a call of the module so that ZeRO-3 gathers the weight."""
        self.was_called = True
        if targets is not None:
            first_token = self.layout.spans[self.group.rank].start
            return token_losses(hidden, self.weight, self.bias, targets - first_token, squash, self.group)
        if self.defers_to_loss:
            self.deferred = hidden
            return hidden.new_empty(*hidden.shape[:-1], 0)  # so that nothing can mistake it for logits
        return super().forward(hidden)


def refuse_bypass(heads: list[SplitHead], model: nn.Module, args: Any, outputs: Any) -> None:
    """A forward hook for the model: a fused loss that multiplies by a head's weight itself sees one rank's tokens."""
    if not any(head.was_called for head in heads):
        raise RuntimeError(
            f"{type(model).__name__}.forward did not call lm_head, whose weight holds only this rank's part of the "
            "vocabulary. Remove the patch or fused loss that replaces it: the built-in loss needs no whole logits."
        )
    for head in heads:
        head.was_called = False


@contextmanager
def loss_only(model: nn.Module) -> Iterator[None]:
    """Inside, a call with labels computes its loss without ever holding the logits, so they must not be read.

    An unproven model, or one with a forward, a loss function or head hooks of its own, may read them, and is left
    as it is.
    """
    core = without_adapters(model)
    parts = list(core.lm_head.modules()) if isinstance(getattr(core, "lm_head", None), nn.Module) else []
    heads = [part for part in parts if isinstance(part, SplitHead)]  # with modules_to_save, one for each adapter
    is_plain = heads and not any(map(_upstream.hooks_of, parts))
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
    core.loss_function = partial(_causal_lm_loss, heads, Squash(divisor or 1, cap or None))
    for head in heads:
        head.defers_to_loss = True
    try:
        yield
    finally:
        core.loss_function = ForCausalLMLoss
        for head in heads:
            head.defers_to_loss = False


def _causal_lm_loss(
    heads: list[SplitHead],
    squash: Squash,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """transformers' `ForCausalLMLoss`, from the hidden states that a head has kept in place of `logits`."""
    head = next(head for head in heads if head.deferred is not None)
    hidden, head.deferred = head.deferred, None
    if shift_labels is None:
        shift_labels = pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.flatten().to(hidden.device)
    counted = targets != ignore_index
    _require_in_vocabulary(targets * counted, head.layout.total, "labels")
    losses = head(hidden.flatten(0, -2), targets=targets, squash=squash)
    # Not a product, whose gradient would be NaN for a batch with no targets.
    return torch.where(counted, losses, 0).sum() / (counted.sum() if num_items_in_batch is None else num_items_in_batch)
