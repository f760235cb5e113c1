"""What the kernels in fused/ compute. None of these is differentiated."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from hf_autotp.kernels.logit_transform import IDENTITY, LogitTransform


def rotate(features: Tensor, heads: int, cos: Tensor, sin: Tensor, backwards: bool) -> Tensor:
    """Turns each token's first `heads` in place: features [..., F], contiguous; cos, sin [rows or 1, positions, D]"""
    turned = features.view(-1, *cos.shape[:2], features.size(-1))[..., : heads * cos.size(2)].unflatten(-1, (heads, -1))
    first, second = sin[:, :, None].chunk(2, -1)
    cos, sin = cos[:, :, None], torch.cat([second, -first] if backwards else [-first, second], -1)
    turned.copy_(torch.addcmul(turned * cos, turned.roll(first.size(-1), -1), sin))
    return features


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


def swiglu_backward(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of gate and up, side by side in one tensor; and `swiglu` again, which need thus not be kept."""
    active = silu(gate)
    return torch.cat([torch.ops.aten.silu_backward(gradient * up, gate), gradient * active], -1), active.mul_(up)


def summary(logits: Tensor, targets: Tensor, transform: LogitTransform, describes: bool) -> Tensor:
    """A rank's logits [T, V/n], taken as if there were no others -> [2, T]: the log-sum-exp; the target's logit, or 0.

    `describes` adds five rows: the entropy, the probabilities' norm, the logits' sum, the largest, and whether the
    first of the largest is the target.
    """
    logits = transform.apply(logits.float())
    is_mine = (targets >= 0) & (targets < logits.size(1))
    largest, likeliest = logits.max(1)
    below = logits - largest[:, None]
    odds = below.exp() if describes else below.exp_()
    total = odds.sum(1)
    rows = [total.log() + largest, torch.where(is_mine, logits.gather(1, (targets * is_mine)[:, None])[:, 0], 0)]
    if describes:
        entropy = total.log() - below.mul_(odds).sum(1) / total
        rows += [entropy, torch.linalg.vector_norm(odds, dim=1) / total, logits.sum(1), largest, likeliest == targets]
    return torch.stack(rows)


def logit_gradient(
    logits: Tensor, targets: Tensor, transform: LogitTransform, log_sum: Tensor, gradient: Tensor, *entropy: Tensor
) -> Tensor:
    """It may overwrite `logits` [T, V/n]. The others are [T]; `entropy` is nothing, or that and its gradient."""
    transformed = transform.apply(logits.float())
    log_softmax, scale = transformed - log_sum[:, None], gradient[:, None]
    if entropy:
        scale = scale - entropy[1][:, None] * (log_softmax + entropy[0][:, None])
    is_mine = (targets >= 0) & (targets < logits.size(1))
    result = (
        log_softmax.exp_().mul_(scale).scatter_add_(1, (targets * is_mine)[:, None], -(gradient * is_mine)[:, None])
    )
    return (result if transform == IDENTITY else result.mul_(transform.slope(transformed))).to(logits.dtype)
