"""The autograd functions at the ends of a block under sequence parallelism. T tokens over a TP group of n ranks.

| Function                | Forward                                        | Backward                                |
|-------------------------|------------------------------------------------|-----------------------------------------|
| `all_gather_linear`     | all-gather [T/n, H], column-parallel layers    | reduce-scatter dX; all-gather X for dW  |
| `linear_reduce_scatter` | row-parallel layer, reduce-scatter to [T/n, H] | all-gather dY                           |
| `glu_mlp`               | both as one node, with a GLU between           | both, and the GLU again                 |
| `replayed_glu_mlp`      | the same                                       | the same, and gate and up again         |

Of a large input they keep only the shard, since all of it would undo sequence parallelism. A frozen weight needs none.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_autotp.kernels.choice import kernels_for
from hf_autotp.kernels.fp8_rows import is_fp8
from hf_autotp.kernels.variants import Activation, Rope
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_gather_rows
from hf_autotp.parallel.matmul.ends import Columns, Row, Source
from hf_autotp.parallel.matmul.fp8 import expanding
from hf_autotp.parallel.matmul.overlap import all_gather_and_matmul, all_gather_matmul
from hf_autotp.parallel.matmul.pack import Pack
from hf_autotp.parallel.matmul.products import joined, output_of


class Gather(NamedTuple):
    """The way in which `all_gather_linear` gathers a block's input."""

    shape: Sequence[int]  # of the full input
    group: Group
    rope: Rope | None = None  # to rotate the first two layers' outputs by
    is_only_for_pack: bool = False  # so that it may travel in the form that the pack multiplies it in


def all_gather_linear(shard: Tensor, source: Source, pack: Pack, gather: Gather) -> tuple[Tensor, ...]:
    """Gathers a shard [1, T/n, H], and returns the full input and the output of each layer that reads it."""
    columns = Columns(pack, shard.size(1), gather.group, source)
    return _AllGatherLinear.apply(shard, source, columns, gather, *pack.parameters)


def linear_reduce_scatter(inputs: Tensor, pack: Pack, group: Group) -> Tensor:
    """Applies a row-parallel layer, and returns this rank's tokens of the sum: [..., I/n] -> [1, T/n, H]."""
    row, (bias,) = Row(pack, -(-prod(inputs.shape[:-1]) // group.size), group), pack.biases
    output = _LinearReduceScatter.apply(inputs, row, *pack.parameters)
    row.finish()
    return output if bias is None else output + bias


def glu_mlp(shard: Tensor, source: Source, gate_up: Pack, down: Pack, activation: Activation, group: Group) -> Tensor:
    """Runs a gated MLP with no biases, [1, T/n, H] -> [1, T/n, H]. It keeps gate's and up's outputs."""
    mlp = _Mlp(Columns(gate_up, shard.size(1), group, source), Row(down, shard.size(1), group), activation)
    output = _GluMlp.apply(shard, source, mlp, *gate_up.parameters, *down.parameters)
    mlp.row.finish()
    return output


def replayed_glu_mlp(
    shard: Tensor, source: Source, gate_up: Pack, down: Pack, activation: Activation, group: Group
) -> Callable[[], Tensor]:
    """Records a `glu_mlp` that keeps only its input, and returns a function that computes its output."""
    columns = Columns(gate_up, shard.size(1), group, source._replace(keeps_full=True))
    mlp = _Mlp(columns, Row(down, shard.size(1), group), activation)
    output = _ReplayedGluMlp.apply(shard, source, mlp, *gate_up.parameters, *down.parameters)

    @torch.no_grad()
    def compute() -> Tensor:
        values, _ = mlp.start(shard)
        mlp.row.finish()
        return output.copy_(values)

    return compute


class _AllGatherLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shard: Tensor, source: Source, columns: Columns, gather: Gather, *_: Any
    ) -> tuple[Tensor, ...]:
        pack, rows = columns.pack, gather.shape[:-1]
        projected, term = columns.adapt(shard[0])
        full = all_gather_rows(columns.operand(shard) if gather.is_only_for_pack else shard[0], gather.group)
        operand = pack.operand(full)
        merged = _unpadded(output_of(operand, pack.weight(), pack.bias() if term is None else None, term), prod(rows))
        _rotate(merged, pack, gather.rope, backwards=False)
        kept_full = operand if columns.keeps_full else None
        ctx.save_for_backward(columns.to_keep(source), projected, kept_full, *pack.changeable)
        ctx.columns, ctx.gather, ctx.padded_tokens = columns, gather, full.size(0)
        ctx.set_materialize_grads(False)  # the full input has a gradient only if something else reads it
        # Autograd would forbid in-place changes to the results of a plain split.
        projections = merged.view(*rows, merged.size(1)).unsafe_split_with_sizes(pack.sizes, -1)
        full = _unpadded(full, prod(rows))
        return expanding(full, gather.shape, shard.dtype) if is_fp8(full) else full.view(gather.shape), *projections

    @staticmethod
    def backward(ctx: Any, full_gradient: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        kept, projected, full, *_ = ctx.saved_tensors
        merged = _padded(_merge_gradients(gradients, ctx.columns.pack, ctx.gather), ctx.padded_tokens)
        if full_gradient is not None:
            full_gradient = full_gradient.flatten(0, -2).clone(memory_format=torch.contiguous_format)
            full_gradient = _padded(full_gradient, ctx.padded_tokens)
        shard_gradient, parameter_gradients = ctx.columns.backward(merged, kept, projected, full, full_gradient)
        return shard_gradient[None], None, None, None, *parameter_gradients


class _LinearReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, row: Row, *_: Any) -> Tensor:
        output, projected = row.start(_padded(inputs.flatten(0, -2), row.sizes.tokens * row.sizes.ranks))
        ctx.save_for_backward(inputs if row.needs_inputs else None, projected, *row.pack.changeable)
        ctx.row, ctx.shape = row, inputs.shape
        return output

    @staticmethod
    def backward(ctx: Any, shard_gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, projected, *_ = ctx.saved_tensors
        input_gradient, parameter_gradients = ctx.row.backward(shard_gradient[0], projected)
        matrix = None if inputs is None else _padded(inputs.flatten(0, -2), input_gradient.size(0))
        gradients = parameter_gradients(matrix)
        return _unpadded(input_gradient, prod(ctx.shape[:-1])).view(ctx.shape), None, *gradients


class _Mlp(NamedTuple):
    """A gated MLP, for one call."""

    columns: Columns
    row: Row
    activation: Activation

    @property
    def weights(self) -> list[Tensor]:
        return self.columns.pack.changeable + self.row.pack.changeable

    @property
    def casts(self) -> bool:
        """Tells whether the GLU's results are in FP8. Adapters read 16 bits."""
        return all(each.is_fp8 and each.adapters is None for each in (self.columns.pack, self.row.pack))

    def start(self, shard: Tensor) -> tuple[Tensor, list[Any]]:
        """Returns the output, which `row.finish` will write, and the activations that `backward` needs."""
        columns, kernels = self.columns, kernels_for(shard.device)
        projected, term = columns.adapt(shard[0])
        operands = columns.operand(shard), columns.pack.weight().T, columns.sizes, columns.group, term
        full, both = all_gather_and_matmul(*operands) if columns.keeps_full else (None, all_gather_matmul(*operands))
        gate, up = both.chunk(2, 1)
        glu = kernels.glu_in_fp8 if self.casts else kernels.glu
        output, row_projected = self.row.start(glu(gate, up, self.activation))
        return output, [full, gate, up, projected, row_projected]

    def backward(self, shard_gradient: Tensor, kept: Tensor, activations: list[Any]) -> tuple[Tensor | None, ...]:
        full, gate, up, projected, row_projected, *_ = activations
        gradient, parameter_gradients = self.row.backward(shard_gradient[0], row_projected)
        kernels = kernels_for(gate.device)
        glu_backward = kernels.glu_backward_in_fp8 if self.casts else kernels.glu_backward
        gradient, product = glu_backward(gradient, gate, up, self.activation)
        row_gradients = parameter_gradients(product)
        del parameter_gradients, product  # and with them dY
        shard_gradient, column_gradients = self.columns.backward(gradient, kept, projected, full)
        return shard_gradient[None], None, None, *column_gradients, *row_gradients


class _GluMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, source: Source, mlp: _Mlp, *_: Any) -> Tensor:
        output, activations = mlp.start(shard)
        ctx.save_for_backward(mlp.columns.to_keep(source), *activations, *mlp.weights)
        ctx.mlp = mlp
        return output

    @staticmethod
    def backward(ctx: Any, shard_gradient: Tensor) -> tuple[Tensor | None, ...]:
        kept, *activations = ctx.saved_tensors
        return ctx.mlp.backward(shard_gradient, kept, activations)


class _ReplayedGluMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, source: Source, mlp: _Mlp, *_: Any) -> Tensor:
        ctx.save_for_backward(source.kept, *mlp.weights)
        ctx.mlp = mlp
        return shard.new_empty(shard.shape)

    @staticmethod
    def backward(ctx: Any, shard_gradient: Tensor) -> tuple[Tensor | None, ...]:
        mlp, (kept, *_) = ctx.mlp, ctx.saved_tensors
        _, activations = mlp.start(mlp.columns.shard_from(kept))
        mlp.row.abandon()
        return mlp.backward(shard_gradient, kept, activations)


def _padded(matrix: Tensor, tokens: int) -> Tensor:
    return matrix if matrix.size(0) == tokens else pad(matrix, (0, 0, 0, tokens - len(matrix)))


def _unpadded(matrix: Tensor, tokens: int) -> Tensor:
    return matrix if matrix.size(0) == tokens else matrix[:tokens]


def _merge_gradients(gradients: Sequence[Tensor | None], pack: Pack, gather: Gather) -> Tensor:
    """Joins the gradients of a pack's outputs into [T, all their features]."""
    weight = pack.weights[0]
    parts = [
        weight.new_zeros(*gather.shape[:-1], size) if gradient is None else gradient
        for gradient, size in zip(gradients, pack.sizes, strict=True)
    ]
    # The rotation needs a copy to work in: autograd may show the parts to others.
    merged = (joined(parts, -1) if gather.rope is None else torch.cat(parts, -1).contiguous()).flatten(0, -2)
    _rotate(merged, pack, gather.rope, backwards=True)
    return merged if merged.dtype == weight.dtype else merged.to(weight.dtype)  # after autocast


def _rotate(merged: Tensor, pack: Pack, rope: Rope | None, backwards: bool) -> None:
    """Applies RoPE in place to the queries and keys among a pack's outputs."""
    if rope is not None:
        kernels_for(merged.device).rotate(merged, sum(pack.sizes[:2]) // rope.head_width, rope, backwards)
