"""Cross-entropy from hidden states and a head split by vocabulary, a chunk of tokens at a time.

DeepSpeed's version waits for the GPU several times a chunk and checks the layout with a collective at every call.
This one never waits, and communicates once: two numbers a token.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_gather, sum_gradient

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


def token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, squash: Squash, group: Group
) -> Tensor:
    """Minus the log-probability of each target: hidden [T, H], weight [V/n, H], targets [T] -> [T] in fp32.

    Targets count from this rank's first token.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        return _cross_entropy(sum_gradient(hidden.to(weight.dtype), group), weight, bias, targets, squash, group)


def _chunks(tokens: int, vocabulary: int) -> list[slice]:
    rows = max(1, CHUNK_LOGITS // vocabulary)
    return [slice(start, start + rows) for start in range(0, tokens, rows)]


class _CrossEntropy(torch.autograd.Function):
    """Saves one log-sum-exp a token, and computes each chunk's logits again in backward."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, squash: Squash, group: Group
    ) -> Tensor:
        is_mine = (targets >= 0) & (targets < len(weight))
        columns = torch.where(is_mine, targets, 0)[:, None]
        mine = hidden.new_empty(2, len(hidden), dtype=torch.float32)
        for chunk in _chunks(len(hidden), len(weight)):
            logits = squash.apply(linear(hidden[chunk], weight, bias).float())
            mine[1, chunk] = logits.gather(1, columns[chunk])[:, 0]
            largest = logits.amax(1)
            mine[0, chunk] = logits.sub_(largest[:, None]).exp_().sum(1).log_() + largest
        mine[1] *= is_mine
        log_sums, target_logits = all_gather(mine, group).unbind(1)  # [n, T] each
        log_sum = log_sums.logsumexp(0)
        ctx.save_for_backward(hidden, weight, bias, columns, is_mine, log_sum)
        ctx.squash = squash
        return log_sum - target_logits.sum(0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, columns, is_mine, log_sum = ctx.saved_tensors
        _, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight) if needs_weight else None
        bias_gradient = torch.zeros_like(bias) if needs_bias else None
        for chunk in _chunks(len(hidden), len(weight)):
            logits = ctx.squash.apply(linear(hidden[chunk], weight, bias).float())
            scale = gradient[chunk, None] * ctx.squash.slope(logits)
            softmax = logits.sub_(log_sum[chunk, None]).exp_()
            softmax.scatter_add_(1, columns[chunk], -is_mine[chunk, None].float())
            logit_gradient = softmax.mul_(scale).to(weight.dtype)
            del logits, softmax, scale
            torch.mm(logit_gradient, weight, out=hidden_gradient[chunk])
            if weight_gradient is not None:
                weight_gradient.addmm_(logit_gradient.T, hidden[chunk])
            if bias_gradient is not None:
                bias_gradient += logit_gradient.sum(0)
        return hidden_gradient, weight_gradient, bias_gradient, None, None, None


_cross_entropy = torch.compiler.disable(_CrossEntropy.apply)
