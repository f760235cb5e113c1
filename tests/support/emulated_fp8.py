"""Rowwise FP8 in plain PyTorch, with fresh scales along the outer axis of each side of each product."""

from functools import partial
from unittest.mock import patch

import torch

from hf_autotp.sharding import fp8


def at_any_width():
    return patch.object(fp8, "FEWEST_FEATURES", 0)


def rounded(matrix):
    scales = (matrix.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / 448).log2().ceil().exp2()
    return (matrix / scales).to(torch.float8_e4m3fn).float() * scales


def product(left, right):
    return (rounded(left) @ rounded(right).T).to(left.dtype)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight):
        ctx.save_for_backward(inputs, weight)
        return product(inputs, weight)

    @staticmethod
    def backward(ctx, gradient):
        inputs, weight = ctx.saved_tensors
        return product(gradient, weight.T), product(gradient.T, inputs.T)


def forward(layer, hidden):
    if not layer.training:
        return type(layer).forward(layer, hidden)
    output = Linear.apply(hidden.flatten(0, -2), layer.weight).unflatten(0, hidden.shape[:-1])
    return output + (0 if layer.bias is None else layer.bias)


def emulating(model):
    for name, layer in model.named_modules():
        if ".layers." in name and type(layer) is torch.nn.Linear and "lora_" not in name:
            layer.forward = partial(forward, layer)
    return model
