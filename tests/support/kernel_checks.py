"""Compares each fused kernel with its plain form. The plain forms are what the CPU tests hold to one process."""

from itertools import chain, product

import torch

from hf_autotp.kernels import plain
from hf_autotp.kernels.variants import Activation, LogitTransform, Rope


def calls(dtype, device):
    """Sizes that fill no block, and the strides that merged projections have."""

    def drawn(*shape):
        return torch.randn(*shape, device=device).to(dtype)

    for table_rows, backwards, is_interleaved in product((1, 2), (False, True), (False, True)):
        for heads, width, rotated in ((9, 12, 12), (2, 4, 4), (32, 128, 128), (5, 256, 64)):
            rope = Rope(*drawn(2, table_rows, 5, rotated), width, is_interleaved)
            yield "rotate", drawn(2, 5, (heads + 2) * width), heads, rope, backwards

    shifted = [drawn(200)[start : start + 192].view(2, 3, 32) for start in (0, 1)]  # alike but for their alignment
    all_halves = (3 * drawn(2, 3, 2600)).chunk(2, -1), (drawn(3, 50), drawn(50, 3).T), *shifted
    for halves, activation in product(all_halves, Activation):
        yield "glu", *halves, activation
        yield "glu_backward", drawn(*halves[0].shape), *halves, activation

    # The last has more tiles than backward has programs.
    for (tokens, heads, width), offset in zip(((7, 3, 24), (5, 1, 3840), (600, 1, 1030)), (0, 1, 1), strict=True):
        hidden, weight = drawn(tokens, heads + 1, 2 * width)[:, :heads, :width], drawn(width)
        gradient, (inverse_rms, mean_dot) = drawn(*hidden.shape) / 8, torch.rand(2, tokens, heads, 1, device=device)
        yield "norm", hidden, weight, offset, 1e-2
        yield "norm", hidden, weight, offset, 1e-2, inverse_rms
        yield "norm_dot", gradient, hidden, weight, offset
        yield "norm_backward", gradient, hidden, weight, offset, inverse_rms
        yield "norm_backward", gradient, hidden, weight, offset, inverse_rms, mean_dot

    for width, transform in ((9001, LogitTransform()), (33, LogitTransform(3.0)), (4100, LogitTransform(0.5, 30.0))):
        logits = 4 * drawn(6, width)
        logits[:2, [2, width - 1]] = 20  # of equal logits the first is the likeliest
        targets = torch.tensor([2, width - 1, -100, width, 0, 7], device=device)
        log_sum, gradient = plain.summary(logits, targets, transform, False)[0], drawn(1).float().expand(6)
        for entropy in ((), drawn(2, 6).float()):
            yield "summary", logits, targets, transform, len(entropy) > 0
            yield "logit_gradient", logits.clone(), targets, transform, log_sum, gradient, *entropy


def assert_equal_plain(kernels, dtype, device):
    torch.manual_seed(0)
    for name, *args in chain(calls(dtype, device), calls(dtype, device)):  # a second launch takes another way
        exact = [arg.to(torch.float32, copy=True) if getattr(arg, "dtype", None) == dtype else arg for arg in args]
        expected, given = getattr(plain, name)(*exact), getattr(kernels, name)(*args)
        rounding = 1e-4 if name == "summary" else max(1e-4, torch.finfo(dtype).eps)
        torch.testing.assert_close(
            given, expected, rtol=rounding, atol=1e-4, check_dtype=False, msg=lambda text, name=name: f"{name}: {text}"
        )
