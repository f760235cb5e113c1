"""Computes what the loss needs of a chunk of logits, and their gradient, with no fp32 copy of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_autotp.kernels.variants import LogitTransform

_BLOCK = 4096  # logits that a program holds at a time


def summary(logits: Tensor, targets: Tensor, transform: LogitTransform, with_statistics: bool) -> Tensor:
    tokens, width = logits.shape
    result = logits.new_empty(tokens, 7 if with_statistics else 2, dtype=torch.float32)
    _summarise[tokens,](logits, targets.contiguous(), result, width, *transform, with_statistics, _BLOCK, num_warps=16)
    return result.T


def logit_gradient(
    logits: Tensor, targets: Tensor, transform: LogitTransform, log_sum: Tensor, gradient: Tensor, *entropy: Tensor
) -> Tensor:
    tokens, width = logits.shape
    by_token = [values.contiguous() for values in (targets, log_sum, gradient, *entropy)]
    grid, absent = (tokens, -(-width // _BLOCK)), [] if entropy else [None, None]
    _differentiate[grid](logits, *by_token, *absent, width, *transform, _BLOCK, num_warps=8)
    return logits


@triton.jit
def load_transformed(logits: tl.tensor, inside: tl.tensor, divisor: tl.constexpr, cap: tl.constexpr) -> tl.tensor:
    transformed = tl.load(logits, inside, other=0).to(tl.float32) / divisor
    if cap is not None:
        transformed = cap * (2 * tl.sigmoid(2 * transformed / cap) - 1)  # tanh
    return transformed


@triton.jit
def _summarise(
    logits: tl.tensor,
    targets: tl.tensor,
    results: tl.tensor,
    width: tl.constexpr,
    divisor: tl.constexpr,
    cap: tl.constexpr,
    with_statistics: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Reads one token's logits twice: for the largest, and then, from the cache, for the sums."""
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    row, result, target = (
        logits + token * width,
        results + token * (7 if with_statistics else 2),
        tl.load(targets + token),
    )
    peaks, places = tl.full([block], float("-inf"), tl.float32), lane
    for start in range(0, width, block):
        inside = start + lane < width
        logit = load_transformed(row + start + lane, inside, divisor, cap)
        is_higher = inside & (logit > peaks)
        peaks, places = tl.where(is_higher, logit, peaks), tl.where(is_higher, start + lane, places)
    largest = tl.max(peaks)

    zeros = tl.zeros([block], tl.float32)
    odds_sum, square_sum, weighted_sum, logit_sum = zeros, zeros, zeros, zeros
    for start in range(0, width, block):
        inside = start + lane < width
        logit = load_transformed(row + start + lane, inside, divisor, cap)
        odds = tl.where(inside, tl.exp(logit - largest), 0)
        odds_sum += odds
        if with_statistics:
            square_sum += odds * odds
            weighted_sum += odds * (logit - largest)
            logit_sum += logit
    total = tl.sum(odds_sum)
    tl.store(result, tl.log(total) + largest)
    tl.store(result + 1, load_transformed(row + target, (target >= 0) & (target < width), divisor, cap))
    if with_statistics:
        tl.store(result + 2, tl.log(total) - tl.sum(weighted_sum) / total)
        tl.store(result + 3, tl.sqrt(tl.sum(square_sum)) / total)
        tl.store(result + 4, tl.sum(logit_sum))
        tl.store(result + 5, largest)
        tl.store(result + 6, (tl.min(tl.where(peaks == largest, places, width)) == target).to(tl.float32))


@triton.jit
def _differentiate(
    logits: tl.tensor,
    targets: tl.tensor,
    log_sums: tl.tensor,
    gradients: tl.tensor,
    entropies: tl.tensor,
    entropy_gradients: tl.tensor,
    width: tl.constexpr,
    divisor: tl.constexpr,
    cap: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    place, inside = logits + token * width + column, column < width
    transformed = load_transformed(place, inside, divisor, cap)
    log_softmax, gradient = transformed - tl.load(log_sums + token), tl.load(gradients + token)
    scale = gradient
    if entropies is not None:
        scale = gradient - tl.load(entropy_gradients + token) * (log_softmax + tl.load(entropies + token))
    result = tl.exp(log_softmax) * scale - tl.where(column == tl.load(targets + token), gradient, 0)
    if cap is not None:
        result *= 1 - (transformed / cap) * (transformed / cap)
    tl.store(place, result / divisor, inside)
