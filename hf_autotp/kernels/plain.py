"""Computes in plain PyTorch what the kernels in fused/ do. None of these is differentiated."""

from math import log

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_autotp.kernels.fp8_rows import E4M3, LARGEST, SMALLEST_PEAK, aligned, new_rows, scales_in, values_in
from hf_autotp.kernels.routes import list_routes as list_routes
from hf_autotp.kernels.routes import sum_rows as sum_rows
from hf_autotp.kernels.routes import tally_routes as tally_routes
from hf_autotp.kernels.variants import IDENTITY, Activation, Divergence, LogitTransform, Rope


def rotate(features: Tensor, heads: int, rope: Rope, backwards: bool) -> Tensor:
    """Rotates each token's first `heads` in place. `features` is [..., F], and contiguous."""
    rows, positions, width = rope.cos.shape
    by_token = features.view(-1, rows, positions, features.size(-1))
    rotated = by_token[..., : heads * rope.head_width].unflatten(-1, (heads, -1))[..., :width]
    shape, dim = ((-1, 2), -1) if rope.is_interleaved else ((2, -1), -2)  # `dim` runs over the two of a pair
    pairs, cos, sin = (each.unflatten(-1, shape) for each in (rotated, rope.cos[:, :, None], rope.sin[:, :, None]))
    first, second = sin.unbind(dim)
    sin = torch.stack([second, -first] if backwards else [-first, second], dim)
    pairs.copy_(torch.addcmul(pairs * cos, pairs.flip(dim), sin))
    return features


def glu(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return activation.apply(gate).mul_(up)


def glu_backward(gradient: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    """Returns gate's and up's gradients side by side in one tensor, and `glu` again, which need thus not be kept."""
    active = activation.apply(gate)
    if activation is Activation.SILU:
        gate_gradient = torch.ops.aten.silu_backward(gradient * up, gate)
    else:
        gate_gradient = torch.ops.aten.gelu_backward(gradient * up, gate, approximate=activation.approximation)
    return torch.cat([gate_gradient, gradient * active], -1), active.mul_(up)


def scaled_glu_backward(
    gradient: Tensor, gate: Tensor, up: Tensor, scales: Tensor, activation: Activation
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns what `glu_backward` does for `glu` times a scale for each row, and the scales' gradient in fp32."""
    both, product = glu_backward(gradient, gate, up, activation)
    of_scales = (gradient.float() * product).sum(1)
    return both.mul_(scales[:, None]), product.mul_(scales[:, None]), of_scales


def norm(
    hidden: Tensor, weight: Tensor, offset: int, eps: float, inverse_rms: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the RMSNorm of `hidden` [T, heads, D] times `offset + weight`, and 1/RMS as [T, heads, 1] in fp32.

    A norm of more features than these is given its `inverse_rms`.
    """
    if inverse_rms is None:
        inverse_rms = (hidden.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (hidden * inverse_rms * (offset + weight.float())).to(hidden.dtype).contiguous(), inverse_rms


def norm_dot(gradient: Tensor, hidden: Tensor, weight: Tensor, offset: int) -> Tensor:
    """Returns the sum over the features that a norm's backward pass needs, as [T, heads, 1] in fp32."""
    return (gradient * (offset + weight.float()) * hidden).sum(-1, keepdim=True)


def norm_backward(
    gradient: Tensor, hidden: Tensor, weight: Tensor, offset: int, inverse_rms: Tensor, mean_dot: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `hidden` and `weight`. A norm of more features is given the mean of their `norm_dot`."""
    if mean_dot is None:
        mean_dot = norm_dot(gradient, hidden, weight, offset) / hidden.size(-1)
    normalised = hidden * inverse_rms
    hidden_gradient = inverse_rms * (gradient * (offset + weight.float()) - normalised * inverse_rms * mean_dot)
    return hidden_gradient.to(hidden.dtype), (gradient * normalised).sum((0, 1)).to(weight.dtype)


def summary(logits: Tensor, targets: Tensor, transform: LogitTransform, with_statistics: bool) -> Tensor:
    """Returns the log-sum-exp and the target's logit or 0, [2, T], from this rank's logits alone, [T, V/n].

    `with_statistics` adds five rows: the entropy, the probabilities' norm, the logits' sum, the largest, and whether
    the first of the largest is the target.
    """
    logits = transform.apply(logits.float())
    is_mine = (targets >= 0) & (targets < logits.size(1))
    largest, likeliest = logits.max(1)
    below = logits - largest[:, None]
    odds = below.exp() if with_statistics else below.exp_()
    total = odds.sum(1)
    rows = [total.log() + largest, torch.where(is_mine, logits.gather(1, (targets * is_mine)[:, None])[:, 0], 0)]
    if with_statistics:
        entropy = total.log() - below.mul_(odds).sum(1) / total
        rows += [entropy, torch.linalg.vector_norm(odds, dim=1) / total, logits.sum(1), largest, likeliest == targets]
    return torch.stack(rows)


def logit_gradient(
    logits: Tensor, targets: Tensor, transform: LogitTransform, log_sum: Tensor, gradient: Tensor, *entropy: Tensor
) -> Tensor:
    """Returns the gradient of `logits` [T, V/n], which it may overwrite.

    The others are [T]; `entropy` is nothing, or that and its gradient.
    """
    transformed = transform.apply(logits.float())
    log_softmax, scale = transformed - log_sum[:, None], gradient[:, None]
    if entropy:
        scale = scale - entropy[1][:, None] * (log_softmax + entropy[0][:, None])
    is_mine = (targets >= 0) & (targets < logits.size(1))
    result = (
        log_softmax.exp_().mul_(scale).scatter_add_(1, (targets * is_mine)[:, None], -(gradient * is_mine)[:, None])
    )
    return (result if transform == IDENTITY else result.mul_(transform.slope(transformed))).to(logits.dtype)


def divergence_sums(student: Tensor, teacher: Tensor, kind: Divergence, log_sums: Tensor) -> Tensor:
    """Returns this rank's part of the divergence, the pull and the student's entropy, [3, T].

    The logits are [T, V/n], and `log_sums` [2, T] has their log-sum-exps over all ranks.
    """
    log_p = kind.student.apply(student.float()) - log_sums[0, :, None]
    log_q = kind.teacher.apply(teacher.float()) - log_sums[1, :, None]
    divergence, pull = _divergence_terms(log_p, log_q, kind.beta)
    return torch.stack([divergence.sum(1), pull.sum(1), -(log_p.exp() * log_p).sum(1)])


def divergence_gradient(
    student: Tensor, teacher: Tensor, kind: Divergence, log_sums: Tensor, total_pull: Tensor, gradient: Tensor
) -> Tensor:
    """Returns the gradient of the student's logits, which it may overwrite. The last two are [T]."""
    transformed = kind.student.apply(student.float())
    log_p = transformed - log_sums[0, :, None]
    _, pull = _divergence_terms(log_p, kind.teacher.apply(teacher.float()) - log_sums[1, :, None], kind.beta)
    result = (pull - log_p.exp() * total_pull[:, None]) * gradient[:, None]
    return (result * kind.student.slope(transformed)).to(student.dtype)


def _divergence_terms(log_p: Tensor, log_q: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    if beta == 1:
        pull = log_p.exp() * (log_p - log_q)
        return pull, pull
    if beta == 0:
        return log_q.exp() * (log_q - log_p), -log_q.exp()
    log_m = torch.logaddexp(log_q + log(beta), log_p + log(1 - beta))
    pull = (1 - beta) * log_p.exp() * (log_p - log_m)
    return pull + beta * log_q.exp() * (log_q - log_m), pull


def to_fp8(matrix: Tensor) -> Tensor:
    """Returns [T, F] in the form of fp8_rows.py, each row with the least scale that lets FP8 hold it."""
    rows, matrix = new_rows(matrix, *matrix.shape).zero_(), matrix.float()
    peaks = matrix.abs().amax(1, keepdim=True).clamp(min=SMALLEST_PEAK)
    mantissas, _ = peaks.frexp()  # from 0.5 to 1, where 448 is 0.875 * 512
    scales = scales_in(rows).copy_(peaks / mantissas / torch.where(mantissas > LARGEST / 512, 256, 512))
    values_in(rows)[:, : matrix.size(1)] = (matrix / scales).to(E4M3)
    return rows


def norm_with_fp8(hidden: Tensor, weight: Tensor, offset: int, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns what `norm` does for [T, 1, D], and its output in FP8 too."""
    output, inverse_rms = norm(hidden, weight, offset, eps)
    return output, inverse_rms, to_fp8(output[:, 0])


def glu_in_fp8(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return to_fp8(glu(gate, up, activation))


def glu_backward_in_fp8(gradient: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    both, product = glu_backward(gradient, gate, up, activation)
    return to_fp8(both), to_fp8(product)


def transposed_fp8(rows: Tensor, factors: Tensor | None) -> Tensor:
    """Returns the values of rows in FP8, each row's times its factor [T, 1], as [F, T]. Zeros pad both sizes."""
    values = values_in(rows).float() * (1 if factors is None else factors)
    return pad(values.T, (0, aligned(len(rows)) - len(rows))).to(E4M3).contiguous()
