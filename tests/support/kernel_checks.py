"""Compares each fused kernel with its plain form. The plain forms are what the CPU tests hold to one process."""

from itertools import chain, product

import torch

from hf_autotp.kernels import plain
from hf_autotp.kernels.fp8_rows import scales_in, values_in
from hf_autotp.kernels.routes import Counts, Deal
from hf_autotp.kernels.variants import Activation, Divergence, LogitTransform, Rope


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
        teacher, capped = 4 * drawn(6, width), LogitTransform(2.0, 9.0)
        log_sums = torch.stack([log_sum, plain.summary(teacher, targets, capped, False)[0]])
        for kind in (Divergence(beta, transform, capped) for beta in (0.0, 0.3, 1.0)):
            yield "divergence_sums", logits, teacher, kind, log_sums
            yield "divergence_gradient", logits.clone(), teacher, kind, log_sums, drawn(6).float(), gradient


def expert_calls(dtype, device):
    def drawn(*shape):
        return torch.randn(*shape, device=device).to(dtype)

    for width, activation in product((50, 1300), Activation):
        yield "scaled_glu_backward", drawn(5, width) / 8, *drawn(5, 2 * width).chunk(2, 1), drawn(5), activation

    for rows, columns, width in (7, 3, 50), (40, 8, 2880):
        copies, places = drawn(30, width), torch.randint(-10, 30, (rows, columns), device=device).clamp(min=-1)
        for scales in None, drawn(30), drawn(30).float():
            yield "sum_rows", copies, places, scales

    for tokens, choices, most in (4, 1, 9), (2100, 3, 9), (132, 8, 2):  # in the last, all go to the first rank
        index, edges = torch.randint(most, (tokens, choices), device=device), (0, 3, 5, 7, 9)
        for deal in Deal((0, 9)), Deal(edges, 1), Deal(edges, 0, True), Deal(edges, 3, True):
            tally, own = plain.tally_routes(index, deal), len(deal.own)
            pairs, sent, received = (int(tally[row, -1]) for row in (own - 1, own + deal.ranks - 1, own + deal.ranks))
            yield "tally_routes", index, deal
            yield "list_routes", index, tally, deal, Counts(pairs, received - sent, sent - pairs)


def fp8_calls(dtype, device):
    """Widths that need padding, that fill no block, and that are too many for one program."""
    for tokens, width in (37, 50), (130, 4736), (3, 8208):
        sizes = torch.logspace(-12, 6, tokens, base=2, device=device)[:, None]
        gate, up, gradient = (torch.randn(tokens, 3 * width, device=device) * sizes.sqrt()).to(dtype).chunk(3, 1)
        gate[1], gate[2, 0] = 0, 448
        yield gate, up, gradient


def assert_casts_equal_plain(kernels, dtype, device):
    """A fused cast gives the bits of a separate one, and that those of the plain form."""

    def assert_same(rows, matrix):
        expected = plain.to_fp8(matrix)
        torch.testing.assert_close(scales_in(rows), scales_in(expected), rtol=0, atol=0)
        torch.testing.assert_close(values_in(rows).float(), values_in(expected).float(), rtol=0, atol=0)

    torch.manual_seed(0)
    for gate, up, gradient in chain(fp8_calls(dtype, device), fp8_calls(dtype, device)):
        assert_same(rows := kernels.to_fp8(gate), gate)
        for factors in None, torch.rand(len(rows), 1, device=device).mul(-20).round().exp2():
            given, expected = (each.transposed_fp8(rows, factors).float() for each in (kernels, plain))
            assert torch.equal(given, expected)
        output, inverse_rms, rows = kernels.norm_with_fp8(gate[:, None], up[-1], 1, 1e-2)
        torch.testing.assert_close((output, inverse_rms), kernels.norm(gate[:, None], up[-1], 1, 1e-2))
        assert_same(rows, output[:, 0])
        for activation in Activation:
            assert_same(kernels.glu_in_fp8(gate, up, activation), kernels.glu(gate, up, activation))
            operands = gradient, gate, up, activation
            for pair in zip(kernels.glu_backward_in_fp8(*operands), kernels.glu_backward(*operands), strict=True):
                assert_same(*pair)


def assert_equal_plain(kernels, dtype, device):
    torch.manual_seed(0)
    rounds = calls, calls, expert_calls, expert_calls  # a second launch takes another way
    for name, *args in chain.from_iterable(each(dtype, device) for each in rounds):
        exact = [arg.to(torch.float32, copy=True) if getattr(arg, "dtype", None) == dtype else arg for arg in args]
        expected, given = getattr(plain, name)(*exact), getattr(kernels, name)(*args)
        rounding = 1e-4 if name in ("summary", "divergence_sums") else max(1e-4, torch.finfo(dtype).eps)
        rounding = 0 if name.endswith("_routes") else rounding
        torch.testing.assert_close(
            given, expected, rtol=rounding, atol=1e-4, check_dtype=False, msg=lambda text, name=name: f"{name}: {text}"
        )
