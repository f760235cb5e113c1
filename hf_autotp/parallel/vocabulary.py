"""The embedding and the head, each split by vocabulary. To their callers they give whole results."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from deepspeed.module_inject.layers import VocabParallelEmbedding, VocabParallelLinear
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, pad
from transformers.loss.loss_utils import ForCausalLMLoss

from hf_autotp import _upstream
from hf_autotp.parallel.collectives import join_features, sum_gradient, sum_parts
from hf_autotp.parallel.layer import PlannedLayer
from hf_autotp.parallel.loss import token_losses
from hf_autotp.plan.families import is_stock


def _require_in_vocabulary(tokens: Tensor, size: int, what: str) -> None:
    # No rank would own such a token, so it would pass as zeros where one process raises.
    _upstream.assert_on_device(
        ((tokens >= 0) & (tokens < size)).all(),
        f"{what} has a token outside the model's vocabulary of {size}. If you added tokens, call "
        "model.resize_token_embeddings(len(tokenizer)) before you make the Trainer.",
    )


class SplitEmbedding(PlannedLayer, VocabParallelEmbedding):
    """Each rank looks up the tokens that it owns, and the group sums the results."""

    @property
    def num_embeddings(self) -> int:
        return self.vocab_size

    @property
    def embedding_dim(self) -> int:
        return self.weight.size(1)

    def forward(self, input_ids: Tensor) -> Tensor:
        _require_in_vocabulary(input_ids, self.vocab_size, "input_ids")
        is_mine = (input_ids >= self.vocab_start_index) & (input_ids < self.vocab_end_index)
        rows = embedding((input_ids - self.vocab_start_index) % len(self.weight), self.weight, self.padding_idx)
        return sum_parts(rows * (is_mine | self.group.is_simulated)[..., None], self.group)


class SplitHead(PlannedLayer, VocabParallelLinear):
    """Gives whole logits, except inside `loss_only`, where it leaves the projection to `causal_lm_loss`."""

    defers_to_loss = False
    deferred: Any = None
    was_called = False

    def forward(self, hidden: Tensor) -> Tensor:
        self.was_called = True
        if self.defers_to_loss:
            self.deferred = hidden
            return hidden.new_empty(*hidden.shape[:-1], 0)  # so that nothing can mistake it for logits
        logits = linear(sum_gradient(hidden, self.group), self.weight, self.bias)
        return join_features(logits, self.layout.along(-1), self.group)

    def causal_lm_loss(
        self,
        logits: Tensor,
        labels: Tensor,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """transformers' `ForCausalLMLoss`, from the hidden states that `forward` kept in place of `logits`."""
        hidden, self.deferred = self.deferred, None
        if shift_labels is None:
            shift_labels = pad(labels[..., 1:], (0, 1), value=ignore_index)
        targets = shift_labels.flatten().to(hidden.device)
        counted = targets != ignore_index
        _require_in_vocabulary(targets * counted, self.vocab_size, "labels")
        losses = token_losses(
            hidden.flatten(0, -2), self.weight, self.bias, targets, self.vocab_start_index, self.group
        )
        return (losses * counted).sum() / (counted.sum() if num_items_in_batch is None else num_items_in_batch)

    def refuse_bypass(self, model: nn.Module, args: Any, outputs: Any) -> None:
        """A forward hook for the model: a fused loss that multiplies by `weight` itself sees one rank's tokens."""
        was_called, self.was_called = self.was_called, False
        if not was_called:
            raise RuntimeError(
                f"{type(model).__name__}.forward did not call lm_head, whose weight holds only this rank's part of the "
                "vocabulary. Remove the patch or fused loss that replaces it: the built-in loss needs no whole logits."
            )


@contextmanager
def loss_only(model: Any) -> Iterator[None]:
    """Inside, a call with labels computes its loss without ever holding the logits, so they must not be read.

    A model with a forward, a loss function or head hooks of its own may read them, and is left as it is.
    """
    head: Any = getattr(model, "lm_head", None)
    is_plain = isinstance(head, SplitHead) and not _upstream.hooks_of(head)
    if not (is_plain and model.loss_function is ForCausalLMLoss and is_stock(model, "ForCausalLM")):
        yield
        return
    head.defers_to_loss, model.loss_function = True, head.causal_lm_loss
    try:
        yield
    finally:
        head.defers_to_loss, model.loss_function = False, ForCausalLMLoss
