"""Computes a student's divergence from a teacher over two vocabulary-parallel heads, a chunk of tokens at a time.

The ranks join both log-sum-exps in each chunk, and add up their sums over the vocabulary once. `Divergence` has the
formulas.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_autotp.kernels.choice import kernels_for
from hf_autotp.kernels.variants import Divergence
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_gather, all_reduce, copy_to_tp_region
from hf_autotp.parallel.loss import HeadGradients, token_chunks
from hf_autotp.parallel.matmul.products import output_of
from hf_autotp.sharding.spec import ShardSpec


class Teaching(NamedTuple):
    """A request to a student's head for its divergence from a teacher, in place of its logits."""

    kind: Divergence
    hidden: Tensor  # the teacher's, [T, H]
    weight: Tensor  # of its head, [V/n, H]
    bias: Tensor | None

    def logits(self, chunk: slice) -> Tensor:
        return output_of(self.hidden[chunk], self.weight, self.bias)


def divergence_from(
    teaching: Teaching, hidden: Tensor, weight: Tensor, bias: Tensor | None, spec: ShardSpec, group: Group
) -> tuple[Tensor, Tensor]:
    """Returns each token's divergence, and the student's entropy, which has no gradient. Both are [T], in fp32."""
    chunks = token_chunks(len(hidden), max(spec.sizes))  # the same on all ranks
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
        kernels, kind = kernels_for(hidden.device), teaching.kind
        log_sums, own_sums = (hidden.new_empty(rows, len(hidden), dtype=torch.float32) for rows in (2, 3))
        no_targets = hidden.new_full([len(hidden)], -1, dtype=torch.long)
        for chunk in chunks:
            student, teacher = output_of(hidden[chunk], weight, bias), teaching.logits(chunk)
            own_log_sums = [
                kernels.summary(logits, no_targets[chunk], transform, False)[0]
                for logits, transform in ((student, kind.student), (teacher, kind.teacher))
            ]
            log_sums[:, chunk] = all_gather(torch.stack(own_log_sums), group).logsumexp(0)
            own_sums[:, chunk] = kernels.divergence_sums(student, teacher, kind, log_sums[:, chunk])
        divergence, total_pull, entropy = (each.clone() for each in all_reduce(own_sums, group))
        ctx.save_for_backward(hidden, weight, bias, log_sums, total_pull)
        ctx.mark_non_differentiable(entropy)
        ctx.teaching, ctx.chunks = teaching, chunks
        return divergence, entropy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, log_sums, total_pull = ctx.saved_tensors
        differentiate, teaching = kernels_for(hidden.device).divergence_gradient, ctx.teaching
        gradients = HeadGradients(hidden, weight, bias, ctx.needs_input_grad)
        for chunk in ctx.chunks:
            logits = output_of(hidden[chunk], weight, bias), teaching.logits(chunk)
            by_token = log_sums[:, chunk], total_pull[chunk], gradient[chunk]
            gradients.add(chunk, differentiate(*logits, teaching.kind, *by_token))
        return *gradients.results, None, None, None


_divergence = torch.compiler.disable(_Divergence.apply)
