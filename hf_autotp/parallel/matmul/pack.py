"""Layers that read one input and share one matmul, and their LoRA adapters, which share two more.

An adapter adds `scale * dropout(X) A^T B^T` to its layer's output. R is the sum of a pack's ranks r.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_autotp.compressed import Compressed, expanded
from hf_autotp.parallel.matmul.backlog import weight_gradients
from hf_autotp.parallel.matmul.fp8 import in_fp8, kept_cast
from hf_autotp.parallel.matmul.pieces import FP8_TIME
from hf_autotp.parallel.matmul.products import Matrix, input_gradient_of, joined, merged_view, output_of
from hf_autotp.rng import draw_key

Gradients = list[Tensor | None]  # of parameters, as autograd is to have them


class Adapter(NamedTuple):
    down: Tensor  # A [r, I]
    up: Tensor  # B [O, r]
    outputs: slice  # its layer's, among the pack's
    ranks: slice  # its own, among R


class Adapters:
    """The adapters of a pack, for one call. Dropout's masks are drawn again in backward, and not kept."""

    def __init__(self, adapters: list[Adapter], outputs: int, scale: float, dropout: float) -> None:
        self._each, self._dropout, self._scale = adapters, dropout, scale / (1 - dropout)
        self._key = draw_key() if dropout else 0
        self.downs, self.ups = [each.down for each in adapters], [each.up for each in adapters]
        self._is_single = len(adapters) == 1 and self.ups[0].size(0) == outputs
        self._down, self.up = self.downs[0], self.ups[0]  # [R, I], and [O, R] with each B on the diagonal
        if not self._is_single:
            self._merge(outputs)

    @torch.no_grad()
    def _merge(self, outputs: int) -> None:
        self._down, self.up = torch.cat(self.downs), self.up.new_zeros(outputs, self._each[-1].ranks.stop)
        for each in self._each:
            self.up[each.outputs, each.ranks] = each.up

    def masks_for(self, tokens: int) -> Tensor | None:
        """Returns a mask of ones and zeros for each adapter's input [T, I], or None if there is no dropout."""
        if not self._dropout:
            return None
        masks = self._down.new_empty(len(self._each), tokens, self._down.size(1))
        return masks.bernoulli_(1 - self._dropout, generator=torch.Generator(masks.device).manual_seed(self._key))

    def project(self, inputs: Tensor) -> Tensor:
        """Returns U = scale * dropout(X) A^T: [T, I] -> [T, R]."""
        if (masks := self.masks_for(inputs.size(0))) is None:
            return output_of(inputs, self._down).mul_(self._scale)
        return joined(list(map(output_of, masks.mul_(inputs), self.downs)), 1).mul_(self._scale)

    def up_backward(self, gradient: Tensor, projected: Tensor) -> tuple[Tensor, Gradients]:
        """Returns the gradients of dropout(X) A^T and of each B, from that of the pack's output [T, O] and from U."""
        gradients: Gradients = []
        if self._is_single:
            gradients += weight_gradients(self.ups, gradient, projected)
        else:
            for each in self._each:
                gradients += weight_gradients([each.up], gradient[:, each.outputs], projected[:, each.ranks])
        return input_gradient_of(gradient, self.up).mul_(self._scale), gradients

    def input_gradient(self, gradient: Tensor, masks: Tensor | None, add_to: Tensor | None = None) -> Tensor | None:
        """Returns the adapters' term of dX, [T, R] -> [T, I]. It is added in place to `add_to` if that is given."""
        if masks is None:
            return input_gradient_of(gradient, self._down, add_to)
        for each, mask in zip(self._each, masks, strict=True):
            term = input_gradient_of(gradient[:, each.ranks], each.down)
            add_to = term.mul_(mask) if add_to is None else add_to.addcmul_(term, mask)
        return add_to

    def down_gradients(self, gradient: Tensor, inputs: Tensor, masks: Tensor | None) -> Gradients:
        """Returns the gradient of each A, from [T, R] and X. It overwrites the masks."""
        if masks is None:
            return list(weight_gradients(self.downs, gradient, inputs))
        gradients: Gradients = []
        for each, dropped in zip(self._each, masks.mul_(inputs), strict=True):
            gradients += weight_gradients([each.down], gradient[:, each.ranks], dropped)
        return gradients


class Pack:
    """The weights of layers that read one input, for one call."""

    def __init__(self, weights: list[Tensor], biases: list[Tensor | None], features: int, is_fp8: bool = False) -> None:
        """`features` are the sharded outputs or inputs of them all, as the mean over the ranks."""
        self.weights, self.biases, self.is_fp8 = weights, biases, is_fp8
        self.features = round(FP8_TIME * features) if is_fp8 else features  # which tell how long a matmul takes
        self.is_compressed = any(isinstance(weight, Compressed) for weight in weights)
        self.sizes = [weight.size(0) for weight in weights]
        self.is_trained = any(weight.requires_grad for weight in weights)
        self.has_bias = any(bias is not None for bias in biases)
        self.adapters: Adapters | None = None
        self._view: Tensor | None = None

    @property
    def parameters(self) -> list[Tensor | None]:
        """Returns those that an autograd function gives gradients for, in their order."""
        parameters: list[Tensor | None] = [*self.weights] if self.is_trained else []
        if self.has_bias:
            parameters += self.biases
        if self.adapters is not None:
            parameters += self.adapters.downs + self.adapters.ups
        return parameters

    @property
    def changeable(self) -> list[Tensor]:
        """Returns the weights that an autograd function saves, so that autograd notices a change of them."""
        return [] if self.is_compressed else self.weights

    def weight(self) -> Matrix:
        """Returns the weights as one matrix, in the form that they are multiplied in."""
        return kept_cast(self.weights, self._merged) if self.is_fp8 else self._merged()

    def operand(self, matrix: Tensor) -> Tensor:
        """Returns X or dY in the form that it is multiplied in."""
        return in_fp8(matrix) if self.is_fp8 else matrix

    def _merged(self) -> Tensor:
        """Joins the weights. Of those that are compressed or not adjacent, it makes a copy, which is not kept."""
        if self.is_compressed:
            return joined(list(map(expanded, self.weights)), 0)
        if self._view is None:
            self._view = merged_view(self.weights, 0)
        return torch.cat(self.weights) if self._view is None else self._view

    def bias(self) -> Tensor | None:
        if not self.has_bias:
            return None
        pairs = zip(self.biases, self.sizes, strict=True)
        return joined([self.weights[0].new_zeros(size) if bias is None else bias for bias, size in pairs], 0)

    def bias_gradients(self, gradient: Tensor) -> Gradients:
        if not any(bias is not None and bias.requires_grad for bias in self.biases):
            return [None for _ in self.biases if self.has_bias]
        sums = gradient.sum(0).split_with_sizes(self.sizes)
        return [None if bias is None else each for bias, each in zip(self.biases, sums, strict=True)]
