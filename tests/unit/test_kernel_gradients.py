"""The autograd functions of the kernels, against finite differences. ranks/test_gradients.py has the others."""

import re

import pytest
import torch
from commands import ROOT
from emulated_fp8 import Linear
from releases import needs_fp8_on_cpu
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.functional import rms_norm
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from hf_autotp.errors import RefusalError
from hf_autotp.kernels.autograd import glu, norm, norm_with_fp8, rotate
from hf_autotp.kernels.delta_rule import gated_delta_rule
from hf_autotp.kernels.variants import Activation, Rope
from hf_autotp.parallel.matmul.grouped import ExpertWeights, Form, grouped_experts
from hf_autotp.parallel.matmul.local import fp8_linear, glu_linear
from hf_autotp.parallel.routing import Pairs

each_activation = pytest.mark.parametrize("activation", Activation, ids=lambda activation: activation.name)


def values(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def assert_twice_differentiable(function, *inputs):
    inputs = [each.requires_grad_() for each in inputs]
    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs)


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize("head_width", [4, 6])
def test_rope(head_width, is_interleaved):
    rope = Rope(*values(2, 2, 3, 4), head_width, is_interleaved)
    assert_twice_differentiable(
        lambda *both: rotate(rope, *both), values(2, 3, 2, head_width), values(2, 3, 1, head_width)
    )


@each_activation
def test_glu(activation):
    assert_twice_differentiable(lambda *halves: glu(*halves, activation), *values(2, 3, 5))


@each_activation
def test_glu_linear(activation):
    assert_twice_differentiable(lambda *inputs: glu_linear(*inputs, activation), *values(2, 3, 5), values(4, 5))


@pytest.mark.parametrize("create_graph", [False, True])
def test_norm(create_graph):
    """It computes in fp32, which is too coarse for finite differences."""

    def gradients(function):
        inputs = values(2, 3, 4, 8).float().requires_grad_(), values(4).float().requires_grad_()
        output = function(inputs[0][..., :4].transpose(1, 2), inputs[1])
        first = torch.autograd.grad((output * values(2, 4, 3, 4)).sum(), inputs, create_graph=create_graph)
        return output, first, torch.autograd.grad(first[0].square().sum(), inputs) if create_graph else ()

    ours = gradients(lambda hidden, weight: norm(hidden, weight, 1, 0.1))
    torch.testing.assert_close(
        ours, gradients(lambda hidden, weight: rms_norm(hidden, [4], 1 + weight, 0.1)), rtol=1e-4, atol=1e-4
    )


def first_order(function, *inputs):
    inputs = [each.float().requires_grad_() for each in inputs]
    output = function(*inputs)
    return output, torch.autograd.grad(output, inputs, values(*output.shape).flip(0).float())


def test_norm_with_fp8():
    inputs = values(2, 3, 8), values(8)
    torch.testing.assert_close(
        first_order(lambda hidden, weight: norm_with_fp8(hidden, weight, 1, 0.1), *inputs),
        first_order(lambda hidden, weight: rms_norm(hidden, [8], 1 + weight, 0.1), *inputs),
    )


@needs_fp8_on_cpu
def test_fp8_linear():
    """Rounding has no finite differences, so the reference is an emulation."""
    inputs = values(19, 24), values(21, 24), values(21)
    emulated = first_order(lambda hidden, weight, bias: Linear.apply(hidden, weight) + bias, *inputs)
    torch.testing.assert_close(first_order(fp8_linear, *inputs), emulated)


@needs_fp8_on_cpu
def test_fp8_linear_refuses_a_second_derivative():
    hidden, weight = values(19, 24).float().requires_grad_(), values(21, 24).float().requires_grad_()
    with pytest.raises(RefusalError, match="autotp_fp8 does not work with create_graph"):
        torch.autograd.grad(fp8_linear(hidden, weight, None).sum(), hidden, create_graph=True)


@pytest.mark.parametrize("positions", [1, 64, 150])
def test_the_delta_rule_equals_the_recurrence_token_by_token(positions):
    def results(rule):
        query, key = values(2, 2, positions, 2, 8).float()
        value, (decay, beta), state = (
            values(2, positions, 4, 6).float(),
            values(2, 2, positions, 4).float(),
            values(2, 4, 8, 6).float(),
        )
        inputs = [each.requires_grad_() for each in (query, key, value, -decay.abs() / 8, beta.sigmoid(), state)]
        outputs = rule(*inputs)
        return outputs, torch.autograd.grad(sum((each * values(*each.shape)).sum() for each in outputs), inputs)

    def recurrence(query, key, value, log_decay, beta, state):
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        query, key = (each.repeat_interleave(2, dim=2) for each in (query, key))  # for the heads of the values
        return torch_recurrent_gated_delta_rule(query, key, value, g=log_decay, beta=beta, **options)

    torch.testing.assert_close(results(gated_delta_rule), results(recurrence), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("activation", [Activation.SILU, lambda inner: inner[:, ::2].tanh() * inner[:, 1::2]])
def test_grouped_experts(is_transposed, has_bias, activation):
    """Expert 2 has no tokens, and the second token has chosen one expert twice."""
    torch.manual_seed(0)
    index, shapes = torch.tensor([[3, 0], [1, 1], [0, 1]]), [(3, 12), (3, 2), (4, 16, 12), (4, 16), (4, 12, 8), (4, 12)]
    tokens, scales, up, up_bias, down, down_bias = inputs = [torch.randn(*each, requires_grad=True) for each in shapes]
    inner = torch.einsum("th,tkfh->tkf", tokens, up[index]).add(has_bias * up_bias[index]).flatten(0, 1)
    active = activation.apply(inner[:, :8]) * inner[:, 8:] if activation is Activation.SILU else activation(inner)
    outputs = torch.einsum("tkf,tkhf->tkh", active.view(3, 2, 8), down[index]) + has_bias * down_bias[index]
    expected = (scales[..., None] * outputs).sum(1)

    matrices = [each.mT.contiguous() if is_transposed else each for each in (up, down)]
    weights = ExpertWeights(matrices[0], up_bias if has_bias else None, matrices[1], down_bias if has_bias else None)
    ours = grouped_experts(tokens, Pairs.of_all(index, scales, 4), weights, Form(is_transposed, activation))
    gradients = (
        torch.autograd.grad(each, inputs, tokens.detach(), materialize_grads=True) for each in (ours, expected)
    )
    torch.testing.assert_close((ours, next(gradients)), (expected, next(gradients)), rtol=1e-4, atol=1e-4)


def test_no_autograd_function_is_left_out():
    sources = "".join(file.read_text() for file in (ROOT / "hf_autotp").rglob("*.py"))
    here = {"_Rope", "_Glu", "_GluLinear", "_Norm", "_NormWithFp8", "_Fp8Linear", "_GroupedExperts"}
    without_gradient = {"_Placeholder"}
    on_ranks = {
        "_Exchange",
        "_AllGatherLinear",
        "_LinearReduceScatter",
        "_GluMlp",
        "_ReplayedGluMlp",
        "_GatheringLinear",
        "_SpreadNorm",
        "_CrossEntropy",
        "_Divergence",
    }
    assert set(re.findall(r"class (\w+)\(.*autograd\.Function", sources)) == here | on_ranks | without_gradient
