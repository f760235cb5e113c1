"""The autograd functions that multiply a rank's own tokens.

| Function           | Forward                             | Backward                           |
|--------------------|-------------------------------------|------------------------------------|
| `glu_linear`       | GLU and a layer, with no collective | the GLU again, which is not kept   |
| `gathering_linear` | all-gather the weight               | all-gather it again, all-reduce dW |
| `fp8_linear`       | a layer in FP8                      | its two other products in FP8      |
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_autotp._upstream import is_partitioned
from hf_autotp.errors import RefusalError
from hf_autotp.kernels.autograd import differentiable_gradients
from hf_autotp.kernels.choice import kernels_for
from hf_autotp.kernels.variants import Activation
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_reduce, gather_full
from hf_autotp.parallel.matmul.fp8 import Fp8Matrix, cast_weight, in_fp8, kept_cast
from hf_autotp.parallel.matmul.products import Factors, input_gradient_of, output_of, weight_gradient_of
from hf_autotp.sharding.spec import ShardSpec


class _GluLinear(torch.autograd.Function):
    """Applies a layer to activation(gate) * up, and computes that product again in backward."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.activation = activation
        return output_of(kernels_for(gate.device).glu(gate, up, activation), weight).detach()  # as in `exchange`

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *differentiable_gradients(partial(_plain_glu_linear, ctx.activation), inputs, gradient), None
        gradient = gradient.flatten(0, -2)
        product_gradient = input_gradient_of(gradient, weight).view(gate.shape)
        both, product = kernels_for(gate.device).glu_backward(product_gradient, gate, up, ctx.activation)
        return *both.chunk(2, -1), weight_gradient_of(gradient, product.flatten(0, -2)), None


def _plain_glu_linear(activation: Activation, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
    return output_of(activation.apply(gate) * up, weight)


class _GatheringLinear(torch.autograd.Function):
    """Multiplies this rank's tokens by a weight that is sharded by its outputs, and keeps only the shard."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, shard: Tensor, spec: ShardSpec, group: Group) -> Tensor:
        ctx.save_for_backward(inputs, shard)
        ctx.spec, ctx.group = spec, group
        return output_of(inputs, gather_full(shard, spec, group)).detach()  # as in `exchange`

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, shard), shard_gradient = ctx.saved_tensors, None
        gradient = gradient.flatten(0, -2).to(shard.dtype)  # after autocast
        if ctx.needs_input_grad[1]:
            full_gradient = all_reduce(weight_gradient_of(gradient, inputs.flatten(0, -2).to(shard.dtype)), ctx.group)
            shard_gradient = ctx.spec.cut(full_gradient, ctx.group.rank).clone()
        input_gradient = input_gradient_of(gradient, gather_full(shard, ctx.spec, ctx.group))
        return input_gradient.view(inputs.shape), shard_gradient, None, None


class _Fp8Linear(torch.autograd.Function):
    """Applies a layer in FP8, and keeps its input in that form."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = in_fp8(inputs.flatten(0, -2))
        ctx.save_for_backward(rows if weight.requires_grad else None)
        ctx.weight = weight  # the parameter itself, which ZeRO-3 fills again before backward
        return output_of(rows, _cast(weight), bias).unflatten(0, inputs.shape[:-1]).detach()  # as in `exchange`

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RefusalError("autotp_fp8 does not work with create_graph=True. Leave autotp_fp8 out.")
        (inputs,), weight, matrix = ctx.saved_tensors, ctx.weight, gradient.flatten(0, -2)
        rows, (needs_input, needs_weight, needs_bias) = in_fp8(matrix), ctx.needs_input_grad
        return (
            input_gradient_of(rows, _cast(weight)).unflatten(0, gradient.shape[:-1]) if needs_input else None,
            Factors([weight], rows, inputs).gradient_of([weight]) if needs_weight else None,
            matrix.sum(0) if needs_bias else None,
        )


def _cast(weight: Tensor) -> Fp8Matrix:
    # Under ZeRO-3, the casts of all layers would be a whole copy of what it partitions.
    return cast_weight(weight) if is_partitioned(weight) else kept_cast([weight], weight.detach)


fp8_linear = torch.compiler.disable(_Fp8Linear.apply)
glu_linear = torch.compiler.disable(_GluLinear.apply)
gathering_linear = torch.compiler.disable(_GatheringLinear.apply)
