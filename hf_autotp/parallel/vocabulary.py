"""The embedding and the head, each split by vocabulary. To their callers they give whole results."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from hf_autotp import _upstream
from hf_autotp.mesh import Group
from hf_autotp.overrides import shadowed, temporarily
from hf_autotp.parallel.collectives import sum_parts
from hf_autotp.parallel.layer import PlannedLayer
from hf_autotp.parallel.linear import GatheredLinear
from hf_autotp.parallel.loss import Scoring, score_tokens
from hf_autotp.parallel.shard_guard import GuardedParameter
from hf_autotp.parallel.statistics import Statistics
from hf_autotp.plan.layout import Layout


def _require_in_vocabulary(tokens: Tensor, size: int, what: str) -> None:
    # No rank would own such a token, so it would pass as zeros where one process raises.
    _upstream.assert_on_device(
        ((tokens >= 0) & (tokens < size)).all(),
        f"{what} has a token outside the model's vocabulary of {size}. If you added tokens, call "
        "model.resize_token_embeddings(len(tokenizer)) before you make the Trainer.",
    )


class VocabularyLayer(PlannedLayer):
    tokens: range  # whose rows this rank holds
    adapt: Callable[[Tensor], Tensor] | None = None  # gives the weight with an adapter's rows in it

    @classmethod
    def convert(cls, module: Any, layouts: Mapping[str, Layout], group: Group) -> Self:
        module.tokens = layouts["weight"].spans[group.rank]
        return super().convert(module, layouts, group)

    @contextmanager
    def _using_weight(self) -> Iterator[None]:
        with _upstream.as_plain_tensors():
            weight = self.weight if self.adapt is None else self.adapt(self.weight)
            with shadowed(self, weight=weight):
                yield


class SplitEmbedding(VocabularyLayer):
    """Each rank looks up the tokens that it owns, and the group sums the results."""

    @classmethod
    def cut(cls, module: Any, layout: Layout, group: Group) -> Self:
        return cls.convert(module, {"weight": layout}, group)

    @torch.compiler.disable
    def forward(self, input_ids: Tensor) -> Tensor:
        _require_in_vocabulary(input_ids, self.num_embeddings, "input_ids")
        is_mine = (input_ids >= self.tokens.start) & (input_ids < self.tokens.stop)
        has_padding = self.padding_idx is not None and self.padding_idx in self.tokens
        own_padding = self.padding_idx - self.tokens.start if has_padding else None
        with self._using_weight(), temporarily(self, padding_idx=own_padding):
            rows = super().forward((input_ids - self.tokens.start) % len(self.tokens))  # which may scale them
        return sum_parts(rows * (is_mine | self.group.is_simulated)[..., None], self.group)


class SplitHead(VocabularyLayer, GatheredLinear):
    """Gives whole logits, except inside `deferring_logits`, where it leaves the projection to `score_deferred`."""

    defers = False
    deferred: Any = None
    was_called = False

    @torch.compiler.disable
    def forward(self, hidden: Tensor, scoring: Scoring | None = None) -> Any:
        """Scoring is a call of the module too, so that ZeRO-3 gathers the weight."""
        self.was_called = True
        if scoring is None and self.defers:
            self.deferred = hidden
            return hidden.new_empty(*hidden.shape[:-1], 0)  # so that nothing can mistake it for logits
        with self._using_weight():
            if scoring is None:
                return super().forward(hidden)
            own = scoring._replace(targets=scoring.targets - self.tokens.start)
            return score_tokens(hidden.flatten(0, -2), self.weight, self.bias, own, self.group)


def heads_in(slot: nn.Module) -> list[SplitHead]:
    """With PEFT's modules_to_save there is one for each adapter."""
    return [part for part in slot.modules() if isinstance(part, SplitHead)]


@contextmanager
def deferring_logits(heads: list[SplitHead]) -> Iterator[None]:
    with ExitStack() as stack:
        for head in heads:
            stack.enter_context(temporarily(head, defers=True))
        yield


def score_deferred(heads: list[SplitHead], scoring: Scoring) -> tuple[Tensor, Statistics | None]:
    """Each target's loss, from the hidden states that the head which was called has kept."""
    head = next(head for head in heads if head.deferred is not None)
    hidden, head.deferred = head.deferred, None
    _require_in_vocabulary(scoring.targets, head.layout.total, "labels")
    return head(hidden, scoring)


def refuse_bypass(heads: list[SplitHead], model: nn.Module, args: Any, outputs: Any) -> None:
    """A forward hook for the model: a fused loss that multiplies by a head's weight itself sees one rank's tokens."""
    if not any(head.was_called for head in heads):
        raise RuntimeError(
            f"{type(model).__name__}.forward did not call lm_head, whose weight holds only this rank's part of the "
            "vocabulary. Remove the patch or fused loss that replaces it: the built-in loss needs no whole logits."
        )
    for head in heads:
        head.was_called = False


def guard_weights(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, VocabularyLayer):
            layer.weight.__class__ = GuardedParameter
