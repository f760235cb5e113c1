"""Llama's MLP with both its boundaries as one autograd function, which spares the host.

    shard -> gather -> gate and up, in one matmul -> silu(gate) * up -> down -> reduce-scatter -> shard

It keeps the shard, gate and up for backward, and computes their product again.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from hf_autotp._upstream import is_bare, is_partitioned
from hf_autotp.kernels.choice import kernels_for
from hf_autotp.mesh import Group
from hf_autotp.parallel.adjacent import are_adjacent, merged_view
from hf_autotp.parallel.collectives import all_gather_tokens, reduce_scatter_tokens
from hf_autotp.parallel.linear import ShardedLinear


def fusable_weights(mlp: Any) -> list[Tensor] | None:
    """Those of gate, up and down, unless something needs the layers to be called."""
    layers = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    if not all(isinstance(layer, ShardedLinear) and layer.bias is None and is_bare(layer) for layer in layers):
        return None
    weights = [layer.weight for layer in layers]
    is_trained = torch.is_grad_enabled() and all(weight.requires_grad for weight in weights)
    is_plain = not is_partitioned(weights[0]) and not torch.is_autocast_enabled(weights[0].device.type)
    return weights if is_trained and is_plain and is_bare(mlp.act_fn) and are_adjacent(weights[:2], 0) else None


class _SwiGluMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, group: Group, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        ctx.group, ctx.shape = group, (shard.size(1) * group.size, shard.size(2))
        columns = merged_view((gate, up), 0)
        halves = linear(all_gather_tokens(shard, ctx.shape, group), columns).chunk(2, 1)  # [T, I/n] each
        ctx.save_for_backward(shard, columns, down, *halves)
        return reduce_scatter_tokens(linear(kernels_for(shard.device).swiglu(*halves), down), group)

    @staticmethod
    def backward(ctx: Any, shard_gradient: Tensor) -> tuple[Tensor | None, ...]:
        shard, columns, down, *halves = ctx.saved_tensors
        gradient = all_gather_tokens(shard_gradient, ctx.shape, ctx.group)
        with ExitStack() as overlap:
            full = all_gather_tokens(shard, ctx.shape, ctx.group, overlap)
            both, product = kernels_for(shard.device).swiglu_backward(gradient.mm(down), *halves)
            down_gradient = gradient.T.mm(product)
            del gradient, product
            input_gradient = both.mm(columns)
        with ExitStack() as overlap:
            shard_gradient = reduce_scatter_tokens(input_gradient, ctx.group, overlap)
            return shard_gradient, None, *both.T.mm(full).chunk(2), down_gradient


gated_mlp = torch.compiler.disable(_SwiGluMlp.apply)
