"""Compares each fused kernel with its plain form. The plain forms are what the CPU tests hold to one process."""

from itertools import chain, product

import torch

from hf_autotp.kernels import plain
from hf_autotp.kernels.logit_transform import LogitTransform


def calls(dtype, device):
    """Sizes that fill no block, and the strides that merged projections have."""

    def drawn(*shape):
        return torch.randn(*shape, device=device).to(dtype)

    for table_rows, backwards in product((1, 2), (False, True)):
        for heads, width in ((9, 12), (2, 4), (32, 128)):
            yield "rotate", drawn(2, 5, (heads + 2) * width), heads, *drawn(2, table_rows, 5, width), backwards

    shifted = [drawn(200)[start : start + 192].view(2, 3, 32) for start in (0, 1)]  # alike but for their alignment
    for halves in (drawn(2, 3, 2600).chunk(2, -1), (drawn(3, 50), drawn(50, 3).T), *shifted):
        yield "swiglu", *halves
        yield "swiglu_backward", drawn(*halves[0].shape), *halves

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
