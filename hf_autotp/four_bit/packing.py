"""Cuts a quantized weight into shards with the very codes and scales that the whole weight has.

bitsandbytes flattens a matrix by rows, and gives each block of 64 values a scale. A shard takes the largest block that
none of its edges falls inside, and repeats the scales for that. Its scales are in fp32: the second quantization has its
own blocks across the whole matrix, so it is undone before the cut.
"""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import BitsAndBytesConfig

from hf_autotp.compressed import Compressed
from hf_autotp.sharding.quantization import block_of
from hf_autotp.sharding.spec import ShardSpec

_SMALLEST_BLOCK, _USUAL_BLOCK = 32, 64  # that bitsandbytes' kernels take


class Packed(NamedTuple):
    """A tensor in 4 bits, flattened by rows."""

    codes: Tensor  # two in a byte, the first in its high half
    scales: Tensor  # one for each block, in fp32
    shape: Sequence[int]
    block: int
    quant_type: str

    @classmethod
    def of(cls, data: Tensor, state: Any) -> "Packed":
        """Returns what a weight of bitsandbytes' holds."""
        scales = state.absmax
        if state.nested:
            scales = _library().dequantize_blockwise(scales, state.state2) + state.offset
        elif scales.ndim == 2:  # bitsandbytes leaves them transposed when it undoes its repacking for a CPU
            scales = scales.T.flatten()
        return cls(data.view(torch.uint8).flatten(), scales.float(), state.shape, state.blocksize, state.quant_type)

    @classmethod
    def quantized(cls, matrix: Tensor, config: BitsAndBytesConfig) -> "Packed":
        options = {"compress_statistics": config.bnb_4bit_use_double_quant, "quant_type": config.bnb_4bit_quant_type}
        return cls.of(*_library().quantize_4bit(matrix.contiguous(), **options))

    def cut(self, spec: ShardSpec | None, rank: int) -> "Packed":
        """Returns a rank's shard, or without a spec all of the matrix. Its rows are whole blocks."""
        (rows, width), block = self.shape, block_of(self.shape, spec, self.block)
        codes = _unpacked(self)
        scales = self.scales.repeat_interleave(self.block // block)[: rows * width // block].view(rows, -1)
        if spec is not None:
            codes = spec.cut(codes, rank)
            scales = spec.cut(scales, rank) if spec.dim == 0 else spec.in_units_of(block).cut(scales, rank)
        return Packed(_packed(codes), scales.flatten().clone(), codes.shape, block, self.quant_type)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        count = prod(self.shape)
        if self.block >= _SMALLEST_BLOCK:
            return self._decode(self.scales, self.block, dtype).view(self.shape)
        unscaled = self._decode(self.scales.new_ones(-(-count // _USUAL_BLOCK)), _USUAL_BLOCK, torch.float32)
        return unscaled.view(-1, self.block).mul_(self.scales[:, None]).to(dtype).view(self.shape)

    def _decode(self, scales: Tensor, block: int, dtype: torch.dtype) -> Tensor:
        library, shape = _library(), (prod(self.shape),)
        state = library.QuantState(scales, shape, blocksize=block, quant_type=self.quant_type, dtype=dtype)
        return library.dequantize_4bit(self.codes[:, None], state)


def stacked(matrices: Sequence[Packed]) -> Packed:
    """Joins the shards of several experts' matrices into [experts, ., .]."""
    first = matrices[0]
    codes, scales = _packed(torch.stack(list(map(_unpacked, matrices)))), [each.scales for each in matrices]
    return first._replace(codes=codes, scales=torch.cat(scales), shape=(len(matrices), *first.shape))


def as_parameter(packed: Packed, dtype: torch.dtype) -> nn.Parameter:
    """Returns a frozen weight of `dtype` that takes only the memory of `packed`, which it has as an attribute."""
    like = torch.empty(packed.shape, dtype=dtype, device="meta")
    weight = nn.Parameter(
        Compressed(like, packed.codes.device, partial(packed.dequantized, dtype)), requires_grad=False
    )
    vars(weight)["packed"] = packed
    return weight


def _library() -> Any:
    return import_module("bitsandbytes.functional")  # which only a 4-bit model needs


def _unpacked(packed: Packed) -> Tensor:
    """Returns the codes, one in a byte, in the tensor's shape."""
    pairs = torch.stack([packed.codes >> 4, packed.codes & 15], 1)
    return pairs.view(-1)[: prod(packed.shape)].view(packed.shape)


def _packed(codes: Tensor) -> Tensor:
    first, second = pad(codes.flatten(), (0, codes.numel() % 2)).view(-1, 2).unbind(1)
    return first << 4 | second
