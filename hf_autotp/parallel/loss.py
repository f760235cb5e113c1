"""Cross-entropy from hidden states and a head split by vocabulary, a chunk of tokens at a time.

DeepSpeed's version waits for the GPU several times a chunk and checks the layout with a collective at every call.
This one never waits, and communicates once: two numbers a token, or seven with the statistics.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_gather, sum_gradient
from hf_autotp.parallel.statistics import Statistics, describe_part, join_parts

CHUNK_LOGITS = 2**26  # 256 MiB in fp32: enough rows for an efficient matmul at any vocabulary size


class Squash(NamedTuple):
    """What a family does to its logits before the loss."""

    divisor: float = 1
    cap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        logits = logits if self.divisor == 1 else logits / self.divisor
        return logits if self.cap is None else self.cap * (logits / self.cap).tanh()

    def slope(self, squashed: Tensor) -> Tensor | float:
        return (1 if self.cap is None else 1 - (squashed / self.cap).square()) / self.divisor


UNCHANGED = Squash()


class Scoring(NamedTuple):
    """What is wanted of the logits, in place of themselves."""

    targets: Tensor  # [T]
    squash: Squash
    describes: bool = False  # whether the statistics are wanted too


def score_tokens(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scoring: Scoring, group: Group
) -> tuple[Tensor, Statistics | None]:
    """Minus the log-probability of each target: hidden [T, H], weight [V/n, H] -> [T] in fp32.

    Targets count from this rank's first token.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        losses, *statistics = _cross_entropy(sum_gradient(hidden.to(weight.dtype), group), weight, bias, scoring, group)
    return losses, Statistics(*statistics) if statistics else None


def _chunks(tokens: int, vocabulary: int) -> list[slice]:
    rows = max(1, CHUNK_LOGITS // vocabulary)
    return [slice(start, start + rows) for start in range(0, tokens, rows)]


class _CrossEntropy(torch.autograd.Function):
    """Saves one log-sum-exp a token, and computes each chunk's logits again in backward."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, scoring: Scoring, group: Group
    ) -> tuple[Tensor, ...]:
        targets, squash, describes = scoring
        is_mine = (targets >= 0) & (targets < len(weight))
        columns = torch.where(is_mine, targets, 0)[:, None]
        mine = hidden.new_empty(7 if describes else 2, len(hidden), dtype=torch.float32)
        for chunk in _chunks(len(hidden), len(weight)):
            logits = squash.apply(linear(hidden[chunk], weight, bias).float())
            if describes:
                mine[2:, chunk] = describe_part(logits, targets[chunk])
            mine[1, chunk] = logits.gather(1, columns[chunk])[:, 0]
            largest = logits.amax(1)
            mine[0, chunk] = logits.sub_(largest[:, None]).exp_().sum(1).log_() + largest
        mine[1] *= is_mine
        parts = all_gather(mine, group)
        log_sums, target_logits = parts[:, 0], parts[:, 1]  # [n, T] each
        log_sum = log_sums.logsumexp(0)
        statistics = join_parts(parts[:, 2:], log_sums - log_sum) if describes else ()
        ctx.save_for_backward(hidden, weight, bias, columns, is_mine, log_sum, *statistics[:1])
        ctx.mark_non_differentiable(*statistics[1:])
        ctx.set_materialize_grads(False)  # the entropy is mostly only logged
        ctx.squash = squash
        return log_sum - target_logits.sum(0), *statistics

    @staticmethod
    def backward(
        ctx: Any, gradient: Tensor | None, entropy_gradient: Tensor | None = None, *_: None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, columns, is_mine, log_sum, *entropy = ctx.saved_tensors
        gradient = torch.zeros_like(log_sum) if gradient is None else gradient
        _, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight) if needs_weight else None
        bias_gradient = torch.zeros_like(bias) if needs_bias else None
        for chunk in _chunks(len(hidden), len(weight)):
            logits = ctx.squash.apply(linear(hidden[chunk], weight, bias).float())
            slope, scale = ctx.squash.slope(logits), gradient[chunk, None]
            log_softmax = logits.sub_(log_sum[chunk, None])
            if entropy_gradient is not None:
                scale = scale - entropy_gradient[chunk, None] * (log_softmax + entropy[0][chunk, None])
            logit_gradient = log_softmax.exp_().mul_(scale)
            logit_gradient.scatter_add_(1, columns[chunk], -gradient[chunk, None] * is_mine[chunk, None])
            if ctx.squash != UNCHANGED:
                logit_gradient *= slope
            logit_gradient = logit_gradient.to(weight.dtype)
            del logits, log_softmax, slope, scale
            torch.mm(logit_gradient, weight, out=hidden_gradient[chunk])
            if weight_gradient is not None:
                weight_gradient.addmm_(logit_gradient.T, hidden[chunk])
            if bias_gradient is not None:
                bias_gradient += logit_gradient.sum(0)
        return hidden_gradient, weight_gradient, bias_gradient, None, None


_cross_entropy = torch.compiler.disable(_CrossEntropy.apply)
