"""Layers that read one input and share one matmul, and their LoRA adapters, which share two more.

An adapter adds `scale * dropout(X) A^T B^T` to its layer's output. R is the sum of a pack's ranks r.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from hf_autotp.parallel.matmul.products import input_gradient_of, joined, output_of, weight_gradient_of
from hf_autotp.rng import draw_key


class Adapters:
    """The adapters of a pack for one call. Dropout's masks are drawn again in backward, and not kept."""

    def __init__(
        self, downs: list[Tensor], ups: list[Tensor], places: list[slice], outputs: int, scale: float, dropout: float
    ) -> None:
        self.downs, self.ups = downs, ups  # A [r, I] and B [O, r] of each
        self.places, self.outputs = places, outputs  # of each B among the pack's outputs, and the number of those
        self.ranks = [slice(*ends) for ends in pairwise(accumulate((len(down) for down in downs), initial=0))]
        self.dropout, self.scale = dropout, scale / (1 - dropout)
        self._key = draw_key() if dropout else 0
        self._down: Tensor | None = None
        self._up: Tensor | None = None

    @property
    def down(self) -> Tensor:
        """Returns all the A's as one matrix [R, I]."""
        if self._down is None:
            self._down = joined(self.downs, 0)
        return self._down

    @property
    def up(self) -> Tensor:
        """Returns all the B's as one matrix [O, R], with each on the diagonal."""
        if self._up is None:
            self._up = self.ups[0]
            if len(self.ups) > 1 or len(self._up) < self.outputs:
                self._up = self._up.new_zeros(self.outputs, self.ranks[-1].stop)
                blocks = [self._up[place, ranks] for place, ranks in zip(self.places, self.ranks, strict=True)]
                for block, up in zip(blocks, self.ups, strict=True):
                    block.copy_(up)
        return self._up

    def masks_for(self, shape: Sequence[int]) -> Tensor | None:
        """Returns a mask of ones and zeros for each adapter's input [T, I], or None if there is no dropout."""
        if not self.dropout:
            return None
        masks = self.downs[0].new_empty(len(self.downs), *shape)
        return masks.bernoulli_(1 - self.dropout, generator=torch.Generator(masks.device).manual_seed(self._key))

    def project(self, inputs: Tensor) -> Tensor:
        """Returns U = scale * dropout(X) A^T: [T, I] -> [T, R]."""
        if (masks := self.masks_for(inputs.shape)) is None:
            return output_of(inputs, self.down).mul_(self.scale)
        return joined(list(map(output_of, masks.mul_(inputs), self.downs)), 1).mul_(self.scale)

    def up_backward(self, gradient: Tensor, projected: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Returns the gradients of dropout(X) A^T and of each B, from that of the pack's output [T, O] and from U."""
        merged = weight_gradient_of(gradient, projected)
        blocks = [merged[place, ranks] for place, ranks in zip(self.places, self.ranks, strict=True)]
        return input_gradient_of(gradient, self.up).mul_(self.scale), blocks

    def input_gradient(self, gradient: Tensor, masks: Tensor | None, add_to: Tensor | None = None) -> Tensor:
        """Returns the adapters' term of dX, [T, R] -> [T, I]. It is added in place to `add_to` if that is given."""
        if masks is None:
            return input_gradient_of(gradient, self.down, add_to)
        for down, ranks, mask in zip(self.downs, self.ranks, masks, strict=True):
            term = input_gradient_of(gradient[:, ranks], down)
            add_to = term.mul_(mask) if add_to is None else add_to.addcmul_(term, mask)
        assert add_to is not None
        return add_to

    def down_gradients(self, gradient: Tensor, inputs: Tensor, masks: Tensor | None) -> Sequence[Tensor]:
        """Returns the gradient of each A, from [T, R] and X. It overwrites the masks."""
        if masks is None:
            return weight_gradient_of(gradient, inputs).split_with_sizes([len(down) for down in self.downs])
        dropped = masks.mul_(inputs)
        return [weight_gradient_of(gradient[:, ranks], each) for ranks, each in zip(self.ranks, dropped, strict=True)]


@dataclass
class Pack:
    """The weights of layers that read one input, for one call. Those that are not adjacent are copied for a matmul."""

    weights: list[Tensor]
    biases: list[Tensor | None]
    features: int  # the sharded outputs or inputs of them all, as the mean over the ranks
    adapters: Adapters | None = None
    sizes: list[int] = field(init=False)  # each layer's outputs

    def __post_init__(self) -> None:
        self.sizes = [weight.size(0) for weight in self.weights]

    @property
    def parameters(self) -> list[Tensor | None]:
        """Returns the weights, the biases, the A's and the B's: the order of an autograd function's gradients."""
        if self.adapters is None:
            return [*self.weights, *self.biases]
        return [*self.weights, *self.biases, *self.adapters.downs, *self.adapters.ups]

    @property
    def is_trained(self) -> bool:
        return any(weight.requires_grad for weight in self.weights)

    def weight(self) -> Tensor:
        return joined(self.weights, 0)

    def bias(self) -> Tensor | None:
        if all(bias is None for bias in self.biases):
            return None
        pairs = zip(self.biases, self.weights, strict=True)
        return joined([weight.new_zeros(len(weight)) if bias is None else bias for bias, weight in pairs], 0)
