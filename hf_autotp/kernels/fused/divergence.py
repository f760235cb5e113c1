"""Computes a student's divergence from a teacher on a chunk of their logits, and its gradient, with no fp32 copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_autotp.kernels.fused.logits import load_transformed
from hf_autotp.kernels.variants import Divergence

_BLOCK = 4096  # logits that a program holds at a time


def divergence_sums(student: Tensor, teacher: Tensor, kind: Divergence, log_sums: Tensor) -> Tensor:
    tokens, width = student.shape
    sums = student.new_empty(tokens, 3, dtype=torch.float32)
    constants = width, *kind.student, *kind.teacher, kind.beta, _BLOCK
    _add_up[tokens,](student, teacher, log_sums.T.contiguous(), sums, *constants, num_warps=16)
    return sums.T


def divergence_gradient(
    student: Tensor, teacher: Tensor, kind: Divergence, log_sums: Tensor, total_pull: Tensor, gradient: Tensor
) -> Tensor:
    tokens, width = student.shape
    by_token = log_sums.T.contiguous(), total_pull.contiguous(), gradient.contiguous()
    constants = width, *kind.student, *kind.teacher, kind.beta, _BLOCK
    _differentiate[tokens, -(-width // _BLOCK)](student, teacher, *by_token, *constants, num_warps=8)
    return student


@triton.jit
def _terms(log_p: tl.tensor, log_q: tl.tensor, beta: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the terms of the divergence and of the pull."""
    if beta == 1:
        pull = tl.exp(log_p) * (log_p - log_q)
        divergence = pull
    elif beta == 0:
        pull = -tl.exp(log_q)
        divergence = pull * (log_p - log_q)
    else:
        larger = tl.maximum(log_p, log_q)
        log_m = larger + tl.log(beta * tl.exp(log_q - larger) + (1 - beta) * tl.exp(log_p - larger))
        pull = (1 - beta) * tl.exp(log_p) * (log_p - log_m)
        divergence = pull + beta * tl.exp(log_q) * (log_q - log_m)
    return divergence, pull


@triton.jit
def _add_up(
    student: tl.tensor,
    teacher: tl.tensor,
    log_sums: tl.tensor,
    sums: tl.tensor,
    width: tl.constexpr,
    divisor: tl.constexpr,
    cap: tl.constexpr,
    teachers_divisor: tl.constexpr,
    teachers_cap: tl.constexpr,
    beta: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    log_sum, teachers_log_sum = tl.load(log_sums + 2 * token), tl.load(log_sums + 2 * token + 1)
    zeros = tl.zeros([block], tl.float32)
    divergences, pulls, entropies = zeros, zeros, zeros
    for start in range(0, width, block):
        place, inside = token * width + start + lane, start + lane < width
        log_p = load_transformed(student + place, inside, divisor, cap) - log_sum
        log_q = load_transformed(teacher + place, inside, teachers_divisor, teachers_cap) - teachers_log_sum
        divergence, pull = _terms(log_p, log_q, beta)
        divergences += tl.where(inside, divergence, 0)
        pulls += tl.where(inside, pull, 0)
        entropies -= tl.where(inside, tl.exp(log_p) * log_p, 0)
    tl.store(sums + 3 * token, tl.sum(divergences))
    tl.store(sums + 3 * token + 1, tl.sum(pulls))
    tl.store(sums + 3 * token + 2, tl.sum(entropies))


@triton.jit
def _differentiate(
    student: tl.tensor,
    teacher: tl.tensor,
    log_sums: tl.tensor,
    total_pulls: tl.tensor,
    gradients: tl.tensor,
    width: tl.constexpr,
    divisor: tl.constexpr,
    cap: tl.constexpr,
    teachers_divisor: tl.constexpr,
    teachers_cap: tl.constexpr,
    beta: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    place, inside = token * width + column, column < width
    transformed = load_transformed(student + place, inside, divisor, cap)
    log_p = transformed - tl.load(log_sums + 2 * token)
    log_q = load_transformed(teacher + place, inside, teachers_divisor, teachers_cap)
    _, pull = _terms(log_p, log_q - tl.load(log_sums + 2 * token + 1), beta)
    result = (pull - tl.exp(log_p) * tl.load(total_pulls + token)) * tl.load(gradients + token)
    if cap is not None:
        result *= 1 - (transformed / cap) * (transformed / cap)
    tl.store(student + place, result / divisor, inside)
