"""Computes in plain PyTorch what the kernels in fused/ do. None of these is differentiated."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from hf_autotp.kernels.logit_transform import IDENTITY, LogitTransform


def rotate(features: Tensor, heads: int, cos: Tensor, sin: Tensor, backwards: bool) -> Tensor:
    """Rotates each token's first `heads` in place.

    features is [..., F], contiguous; cos and sin are [rows or 1, positions, D].
    """
    by_token = features.view(-1, *cos.shape[:2], features.size(-1))
    rotated = by_token[..., : heads * cos.size(2)].unflatten(-1, (heads, -1))
    first, second = sin[:, :, None].chunk(2, -1)
    cos, sin = cos[:, :, None], torch.cat([second, -first] if backwards else [-first, second], -1)
    rotated.copy_(torch.addcmul(rotated * cos, rotated.roll(first.size(-1), -1), sin))
    return features


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


def swiglu_backward(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Returns gate's and up's gradients side by side in one tensor, and `swiglu` again, which need thus not be kept."""
    active = silu(gate)
    return torch.cat([torch.ops.aten.silu_backward(gradient * up, gate), gradient * active], -1), active.mul_(up)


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
