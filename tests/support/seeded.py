"""Tensors for tests of autograd functions on four ranks.

Every rank can compute every rank's values, since they follow from a seed. A loss is the sum of each output times a
random tensor: summed over the ranks where each has its own output, and counted once where all have the same.
"""

import torch
from torch.nn.functional import pad

TP, WIDTH = 4, 6
RANKS = range(TP)


def values(seed, *shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype).requires_grad_()


def own(tensor):
    return tensor.detach().clone().requires_grad_()


def loss_of(output, seed):
    return (output * values(100 + seed, *output.shape, dtype=output.dtype)).sum()


def tokens_of(full, rank):
    """[..., H] -> [1, T/n, H]"""
    flat = full.flatten(0, -2)
    return pad(flat, (0, 0, 0, -len(flat) % TP)).chunk(TP)[rank][None]
