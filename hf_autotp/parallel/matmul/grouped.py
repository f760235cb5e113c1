"""The autograd function that runs a rank's experts, on the grouped matmul that transformers uses.

    tokens [R, H] -> copies [S, H] -> gate and up -> activation -> down -> weighted sum [R, H]

It keeps the tokens and the first matmul's output. transformers would keep two copies [S, H], and the activation too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import grouped_mm

from hf_autotp.kernels.choice import kernels_for
from hf_autotp.kernels.variants import Activation
from hf_autotp.parallel.routing import Copies, Pairs


class Form(NamedTuple):
    """The ways in which families' experts differ."""

    is_transposed: bool  # a weight is [experts, inputs, outputs]
    activation: Activation | Callable[[Tensor], Tensor]  # that of a GLU, or else the module's own function

    def activate(self, inputs: Tensor) -> Tensor:
        if isinstance(self.activation, Activation):
            return kernels_for(inputs.device).glu(*inputs.chunk(2, 1), self.activation)
        return self.activation(inputs).contiguous()

    def activate_backward(self, gradient: Tensor, inputs: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the inputs' gradient, the activation times `scales` again, and the scales' gradient."""
        if isinstance(self.activation, Activation):
            kernels = kernels_for(inputs.device)
            return kernels.scaled_glu_backward(gradient, *inputs.chunk(2, 1), scales, self.activation)
        with torch.enable_grad():
            output = self.activate(inputs := inputs.detach().requires_grad_())
        of_scales = (gradient * output).sum(1, dtype=torch.float32)
        (of_inputs,) = torch.autograd.grad(output, inputs, gradient.mul_(scales[:, None]))
        return of_inputs.contiguous(), output.detach().mul_(scales[:, None]), of_scales

    def output_of(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, pairs: Pairs) -> Tensor:
        output = grouped_mm(inputs, weight if self.is_transposed else weight.mT, offs=pairs.ends)
        return output if bias is None else output.addmm_(_membership(pairs, bias), bias)

    def input_gradient_of(self, gradient: Tensor, weight: Tensor, pairs: Pairs) -> Tensor:
        return grouped_mm(gradient, weight.mT if self.is_transposed else weight, offs=pairs.ends)

    def weight_gradient_of(self, gradient: Tensor, inputs: Tensor, pairs: Pairs) -> Tensor:
        left, right = (inputs, gradient) if self.is_transposed else (gradient, inputs)
        return grouped_mm(left.T, right, offs=pairs.ends)


class ExpertWeights(NamedTuple):
    up: Tensor  # with the gate, if there is one
    up_bias: Tensor | None
    down: Tensor
    down_bias: Tensor | None


@torch.compiler.disable
def grouped_experts(tokens: Tensor, pairs: Pairs, weights: ExpertWeights, form: Form) -> Tensor:
    """Returns each token's weighted sum over its pairs: [R, H] -> [R, H]."""
    with torch.autocast(tokens.device.type, enabled=False):
        return _GroupedExperts.apply(tokens.to(weights.up.dtype), pairs.scales, *weights, pairs, form).to(tokens.dtype)


class _GroupedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, scales: Tensor, *rest: Any) -> Tensor:
        up, up_bias, down, down_bias, pairs, form = rest
        inner = form.output_of(pairs.copies.make(tokens), up, up_bias, pairs)
        indices = *pairs.copies, pairs.experts, pairs.ends
        ctx.save_for_backward(tokens if up.requires_grad else None, scales, inner, up, down, down_bias, *indices)
        ctx.form = form
        return pairs.copies.sum(form.output_of(form.activate(inner), down, down_bias, pairs), scales)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tokens, scales, inner, up, down, down_bias, sources, places, experts, ends = ctx.saved_tensors
        pairs, form = Pairs(Copies(sources, places), experts, ends, scales), ctx.form
        needs_up, needs_up_bias, needs_down, needs_down_bias = ctx.needs_input_grad[2:6]
        of_up = of_up_bias = of_down = of_down_bias = None

        # The scales are applied to the narrow tensors, and not to this one.
        gradient = pairs.copies.make(gradient)
        of_inner, active, of_scales = form.activate_backward(
            form.input_gradient_of(gradient, down, pairs), inner, scales
        )
        if down_bias is not None:
            of_scales += (gradient @ down_bias.T).gather(1, experts[:, None])[:, 0]
        if needs_down:
            of_down = form.weight_gradient_of(gradient, active, pairs)
        if needs_down_bias:
            of_down_bias = _membership(pairs, gradient).mul_(scales[:, None]).T @ gradient
        del gradient, active

        if needs_up:
            of_up = form.weight_gradient_of(of_inner, pairs.copies.make(tokens), pairs)
        if needs_up_bias:
            of_up_bias = _membership(pairs, of_inner).T @ of_inner
        of_tokens = pairs.copies.sum(form.input_gradient_of(of_inner, up, pairs))
        return of_tokens, of_scales, of_up, of_up_bias, of_down, of_down_bias, None, None


def _membership(pairs: Pairs, like: Tensor) -> Tensor:
    """Returns [S, experts] with a 1 at each pair's expert. A product with it looks up biases, or sums by expert."""
    return like.new_zeros(len(pairs.experts), len(pairs.ends)).scatter_(1, pairs.experts[:, None], 1)
