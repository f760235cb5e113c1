"""Computes a student's divergence from a teacher over two vocabulary-parallel heads, a chunk of tokens at a time.

With p the student's probabilities and q the teacher's, the divergence is a sum over the vocabulary. So is a second
term u, the pull, which gives the gradient of the student's logits: u - p * sum(u).

    beta        divergence                                  pull
    0           q log(q / p)                                -q
    1           p log(p / q)                                p log(p / q)
    between     beta q log(q / m) + (1 - beta) p log(p / m) (1 - beta) p log(p / m),  m = beta q + (1 - beta) p

The ranks join both log-sum-exps in each chunk, and add up their sums once.
"""

from math import log
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_autotp.kernels.variants import LogitTransform
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_gather, all_reduce, copy_to_tp_region
from hf_autotp.parallel.loss import CHUNK_LOGITS, HeadGradients, token_chunks
from hf_autotp.parallel.matmul.products import output_of
from hf_autotp.sharding.spec import ShardSpec

DIVERGENCE_LOGITS = CHUNK_LOGITS // 2  # of a chunk, which is held several times over in fp32


class Projection(NamedTuple):
    """A rank's logits, before they are computed."""

    hidden: Tensor  # [T, H]
    weight: Tensor  # [V/n, H]
    bias: Tensor | None
    transform: LogitTransform

    def logits(self, chunk: slice) -> Tensor:
        return self.transform.apply(output_of(self.hidden[chunk], self.weight, self.bias).float())


class Teaching(NamedTuple):
    """A request to a student's head for its divergence from a teacher, in place of its logits."""

    teacher: Projection
    transform: LogitTransform  # the student's
    beta: float


def divergence_from(
    teaching: Teaching, hidden: Tensor, weight: Tensor, bias: Tensor | None, spec: ShardSpec, group: Group
) -> tuple[Tensor, Tensor]:
    """Returns each token's divergence, and the student's entropy, which has no gradient. Both are [T], in fp32."""
    chunks = token_chunks(len(hidden), max(spec.sizes), DIVERGENCE_LOGITS)  # the same on all ranks
    with torch.autocast(hidden.device.type, enabled=False):
        return _divergence(copy_to_tp_region(hidden.to(weight.dtype), group), weight, bias, teaching, chunks, group)


class _Divergence(torch.autograd.Function):
    """Saves three numbers a token, and computes the logits again in backward."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        teaching: Teaching,
        chunks: list[slice],
        group: Group,
    ) -> tuple[Tensor, Tensor]:
        student = Projection(hidden, weight, bias, teaching.transform)
        log_sums, own_sums = (hidden.new_empty(rows, len(hidden), dtype=torch.float32) for rows in (2, 3))
        for chunk in chunks:
            log_p, log_q = student.logits(chunk), teaching.teacher.logits(chunk)
            log_sums[:, chunk] = all_gather(torch.stack([log_p.logsumexp(1), log_q.logsumexp(1)]), group).logsumexp(0)
            log_p -= log_sums[0, chunk, None]
            log_q -= log_sums[1, chunk, None]
            p = log_p.exp()
            terms, pull = _terms(p, log_p, log_q, teaching.beta)
            own_sums[:, chunk] = torch.stack([terms.sum(1), pull.sum(1), -p.mul_(log_p).sum(1)])
        divergence, total_pull, entropy = (each.clone() for each in all_reduce(own_sums, group))
        ctx.save_for_backward(hidden, weight, bias, log_sums, total_pull)
        ctx.mark_non_differentiable(entropy)
        ctx.teaching, ctx.chunks = teaching, chunks
        return divergence, entropy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, log_sums, total_pull = ctx.saved_tensors
        teacher, transform, beta = ctx.teaching
        student = Projection(hidden, weight, bias, transform)
        gradients = HeadGradients(hidden, weight, bias, ctx.needs_input_grad)
        for chunk in ctx.chunks:
            log_p, log_q = student.logits(chunk), teacher.logits(chunk)
            factor = gradient[chunk, None] * transform.slope(log_p)
            log_p -= log_sums[0, chunk, None]
            log_q -= log_sums[1, chunk, None]
            p = log_p.exp()
            pull = _terms(p, log_p, log_q, beta)[1]
            gradients.add(chunk, pull.addcmul_(p, -total_pull[chunk, None]).mul_(factor).to(weight.dtype))
        return *gradients.results, None, None, None


def _terms(p: Tensor, log_p: Tensor, log_q: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Returns the terms of the divergence and of the pull, as in the table above."""
    if beta == 1:
        terms = (log_p - log_q).mul_(p)
        return terms, terms
    q = log_q.exp()
    if beta == 0:
        return (log_q - log_p).mul_(q), q.neg_()
    log_m = torch.logaddexp(log_q + log(beta), log_p + log(1 - beta))
    pull = (log_p - log_m).mul_(p).mul_(1 - beta)
    return pull.addcmul(q, log_q - log_m, value=beta), pull


_divergence = torch.compiler.disable(_Divergence.apply)
