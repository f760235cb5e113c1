"""Computes cross-entropy from hidden states and a vocabulary-parallel head, a chunk of tokens at a time.

DeepSpeed's version waits for the GPU several times a chunk and checks the layout with a collective at every call.
This one never waits, and communicates once: two numbers a token, or seven with the statistics.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from hf_autotp.kernels.autograd import differentiable_gradients
from hf_autotp.kernels.choice import kernels_for
from hf_autotp.kernels.variants import LogitTransform
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import (
    all_gather,
    all_gather_rows,
    copy_to_tp_region,
    join_pieces,
    reduce_scatter_rows,
    split_into_pieces,
)
from hf_autotp.parallel.matmul.pieces import piece_length
from hf_autotp.parallel.matmul.products import input_gradient_of, output_of, weight_gradient_of
from hf_autotp.parallel.scattered import Scattered


class Statistics(NamedTuple):
    """Figures about each token's distribution, [T] each. Only the entropy has a gradient."""

    entropy: Tensor
    log_sum_of_squares: Tensor  # of the probabilities
    logit_sum: Tensor
    is_likeliest: Tensor  # the target; of equal logits the first counts, as in argmax


def join_parts(parts: Tensor, log_shares: Tensor) -> Statistics:
    """Joins the ranks' `parts` [n, 5, T] from the kernel `summary`.

    `log_shares` [n, T] is the log-probability on each.
    """
    entropy, norm, logit_sum, largest, is_likeliest = parts.unbind(1)
    return Statistics(
        entropy=(log_shares.exp() * (entropy - log_shares)).sum(0),
        log_sum_of_squares=(2 * (log_shares + norm.log())).logsumexp(0),
        logit_sum=logit_sum.sum(0),
        is_likeliest=is_likeliest.gather(0, largest.argmax(0, keepdim=True))[0].bool(),
    )


CHUNK_LOGITS = 2**27  # at most 256 MiB in bf16: enough rows for an efficient matmul at any vocabulary size
KEPT_LOGITS = 2**29  # for backward, which computes the others again


class Scoring(NamedTuple):
    """A request for what the loss needs of the logits, in place of the logits themselves."""

    targets: Tensor  # [T]
    transform: LogitTransform
    with_statistics: bool = False
    offset: Tensor | None = None  # [V], which is added to the logits before the transform


def score_tokens(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scoring: Scoring, group: Group
) -> tuple[Tensor, Statistics | None]:
    """Returns minus the log-probability of each target: hidden [T, H], weight [V/n, H] -> [T] in fp32.

    The targets and the offset count from this rank's first token.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        hidden, bias = copy_to_tp_region(hidden.to(weight.dtype), group), _with_offset(bias, scoring, weight)
        losses, *statistics = _cross_entropy(hidden, weight, bias, scoring, group, torch.is_grad_enabled(), False)
    return losses, Statistics(*statistics) if statistics else None


def score_scattered(
    hidden: Scattered, weight: Tensor, bias: Tensor | None, scoring: Scoring, group: Group
) -> tuple[Tensor, Statistics | None]:
    """Returns what `score_tokens` does, and gathers the tokens a piece at a time. It scores those left out too."""
    shard, places, bias = hidden.origin.shard[0], hidden.places.flatten(), _with_offset(bias, scoring, weight)
    length, tokens = piece_length(len(shard), shard.size(1), group.size), len(shard) * group.size
    targets = scoring.targets.new_zeros(tokens).index_copy_(0, places, scoring.targets)
    results = []
    with torch.autocast(shard.device.type, enabled=False):
        for piece, own in zip(shard.split(length), split_into_pieces(targets[:, None], length, group), strict=True):
            of_piece = scoring._replace(targets=own.flatten())
            results.append(_cross_entropy(piece.to(weight.dtype), weight, bias, of_piece, group, False, True))
    losses, *statistics = (join_pieces(each, tokens, group).gather(0, places) for each in zip(*results, strict=True))
    return losses, Statistics(*statistics) if statistics else None


def _with_offset(bias: Tensor | None, scoring: Scoring, weight: Tensor) -> Tensor | None:
    if scoring.offset is None:
        return bias
    return (scoring.offset if bias is None else bias + scoring.offset).to(weight.dtype)


def token_chunks(tokens: int, vocabulary: int) -> list[slice]:
    rows = 2 ** (max(1, CHUNK_LOGITS // vocabulary).bit_length() - 1)  # a power of two fills the GPU's tiles
    return [slice(start, start + rows) for start in range(0, tokens, rows)]


class HeadGradients:
    """The gradients of a head's input, weight and bias, which grow by a chunk of tokens at a time."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, are_needed: Sequence[bool]) -> None:
        self._hidden, self._weight = hidden, weight
        self.results = (
            torch.empty_like(hidden),
            torch.zeros_like(weight) if are_needed[1] else None,
            torch.zeros_like(bias) if bias is not None and are_needed[2] else None,
        )

    def add(self, chunk: slice, logit_gradient: Tensor) -> None:
        of_hidden, of_weight, of_bias = self.results
        input_gradient_of(logit_gradient, self._weight, out=of_hidden[chunk])
        if of_weight is not None:
            weight_gradient_of(logit_gradient, self._hidden[chunk], add_to=of_weight)
        if of_bias is not None:
            of_bias += logit_gradient.sum(0)


class _CrossEntropy(torch.autograd.Function):
    """Saves one log-sum-exp a token, and the logits of the first chunks and the last.

    Given only this rank's tokens, it gathers the others in each pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scoring: Scoring,
        group: Group,
        keeps: bool,
        gathers: bool,
    ) -> tuple[Tensor, ...]:
        hidden = all_gather_rows(inputs, group) if gathers else inputs
        targets, transform, with_statistics, _ = scoring
        mine, ctx.kept = hidden.new_empty(7 if with_statistics else 2, len(hidden), dtype=torch.float32), {}
        for chunk in token_chunks(len(hidden), len(weight)):
            logits = output_of(hidden[chunk], weight, bias)
            mine[:, chunk] = kernels_for(hidden.device).summary(logits, targets[chunk], transform, with_statistics)
            if keeps and (chunk.stop * len(weight) <= KEPT_LOGITS or chunk.stop >= len(hidden)):
                ctx.kept[chunk.start] = logits
        parts = all_gather(mine, group)
        log_sums, target_logits = parts[:, 0], parts[:, 1]  # [n, T] each
        log_sum = log_sums.logsumexp(0)
        statistics = join_parts(parts[:, 2:], log_sums - log_sum) if with_statistics else ()
        ctx.save_for_backward(inputs, weight, bias, targets, log_sum, *statistics[:1])
        ctx.mark_non_differentiable(*statistics[1:])
        ctx.set_materialize_grads(False)  # the entropy is mostly only logged
        ctx.transform, ctx.group, ctx.gathers = transform, group, gathers
        return log_sum - target_logits.sum(0), *statistics

    @staticmethod
    def backward(
        ctx: Any, gradient: Tensor | None, entropy_gradient: Tensor | None = None, *_: None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, log_sum, *entropy = ctx.saved_tensors
        if torch.is_grad_enabled() and ctx.group.size == 1 and gradient is not None:
            formula = partial(_plain_losses, targets, ctx.transform)
            return *differentiable_gradients(formula, (hidden, weight, bias), gradient), None, None, None, None
        hidden = all_gather_rows(hidden, ctx.group) if ctx.gathers else hidden
        by_token = [log_sum, torch.zeros_like(log_sum) if gradient is None else gradient]
        if entropy_gradient is not None:
            by_token += [*entropy, entropy_gradient]
        differentiate = kernels_for(hidden.device).logit_gradient
        gradients = HeadGradients(hidden, weight, bias, ctx.needs_input_grad)
        for chunk in token_chunks(len(hidden), len(weight)):
            logits = ctx.kept.pop(chunk.start) if chunk.start in ctx.kept else output_of(hidden[chunk], weight, bias)
            logit_gradient = differentiate(
                logits, targets[chunk], ctx.transform, *(values[chunk] for values in by_token)
            )
            del logits
            gradients.add(chunk, logit_gradient)
        of_hidden, *of_layer = gradients.results
        of_inputs = reduce_scatter_rows(of_hidden, ctx.group) if ctx.gathers else of_hidden
        return of_inputs, *of_layer, None, None, None, None


def _plain_losses(targets: Tensor, transform: LogitTransform, *layer: Any) -> Tensor:
    return cross_entropy(transform.apply(output_of(*layer).float()), targets, reduction="none")


_cross_entropy = torch.compiler.disable(_CrossEntropy.apply)
