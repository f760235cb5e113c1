"""Keeps the copies of a weight in a TP group bit-equal: after each step, all take the first holder's values.

Equal gradients are not enough. A copy lies elsewhere in each TP rank's flat buffer, so the replicas' terms are added in
another order, and Adam turns the last bit of a gradient near zero into a whole step.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import compress
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor

from hf_autotp import _upstream
from hf_autotp.engine.buffers import Buffers, partition_fragment
from hf_autotp.engine.slices import in_slices, unpack
from hf_autotp.engine.zero3 import held_values
from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Mesh
from hf_autotp.parallel.layer import Sharding


class ReplicatedWeights:
    """The trained weights that several ranks of a TP group hold. All ranks must call its methods."""

    def __init__(self, buffers: Buffers, shardings: Mapping[Tensor, Sharding], mesh: Mesh) -> None:
        self._buffers, self._shardings, self._mesh = buffers, shardings, mesh
        self._by_source: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)
        for weight in buffers.fragments:
            sources = [self._source(weight, rank) for rank in range(mesh.tp.size)]
            for source in sorted({source for rank, source in enumerate(sources) if source != rank}):
                self._by_source[source, weight.dtype].append(weight)

    def make_equal(self, apart_from: Collection[Tensor] = ()) -> None:
        tp = self._mesh.tp
        for (source, _), weights in self._by_source.items():
            copies = [self._values(weight, source) for weight in weights if weight not in apart_from]
            for pieces in in_slices(copies):
                flat = torch.cat([piece.to(self._mesh.device) for piece in pieces])
                dist.broadcast(flat.view(torch.uint8), tp.ranks[source], group=tp.device_group)
                if tp.rank != source:
                    unpack(flat, pieces)
            for weight in filter(_upstream.is_partitioned, weights):
                master = self._buffers.master(weight)
                _upstream.stored_partition_of(weight).detach()[: len(master)].copy_(master)

    def find_edited(self, names: Mapping[Tensor, str]) -> set[Tensor]:
        """Returns the weights that a script has made differ in a TP group, and refuses replicas that differ.

        Those weights are left to the replica check: to make them equal would hide the fault.
        """
        weights, mesh = list(self._buffers.fragments), self._mesh
        by_tp_rank = mesh.tp.all_gather(self._checksums([held_values(weight) for weight in weights]))
        differ = [
            own != by_tp_rank[self._source(weight, mesh.tp.rank)][index]
            for index, (weight, own) in enumerate(zip(weights, by_tp_rank[mesh.tp.rank], strict=True))
        ]
        edited = set(compress(weights, mesh.any(differ)))

        by_replica = mesh.dp.all_gather(self._checksums([weight.detach() for weight in weights]))
        differ = [len(set(sums)) > 1 for sums in zip(*by_replica, strict=True)]
        for weight in compress(weights, mesh.any(differ)):
            raise RefusalError(
                f"The replicas disagree on {names[weight]}: the script has changed it on some ranks only, or in "
                "another way on each. Make the same change on all ranks, or make it inside hf_autotp.full_weights."
            )
        return edited

    def _checksums(self, tensors: list[Tensor]) -> list[int]:
        """Adds up each tensor's bits as integers, whose sum does not depend on its order. It waits for the GPU once."""
        words = (tensor.flatten().view(torch.int16 if tensor.itemsize == 2 else torch.int32) for tensor in tensors)
        return torch.stack([each.sum(dtype=each.dtype).to(self._mesh.device, torch.int32) for each in words]).tolist()

    def _source(self, weight: Tensor, rank: int) -> int:
        return self._shardings[weight].spec.first_holder(rank) if weight in self._shardings else 0

    def _values(self, weight: Tensor, source: int) -> Tensor:
        """Returns this rank's copy of what `source` holds, or scratch of that size if this rank holds another shard.

        ZeRO-3's checkpoints hold master weights alone, so there those are what is copied.
        """
        is_partitioned = _upstream.is_partitioned(weight)
        own = self._buffers.master(weight) if is_partitioned else weight.detach()
        if self._source(weight, self._mesh.tp.rank) == source:
            return own
        spec, dp = self._shardings[weight].spec, self._mesh.dp
        elements = prod(spec.shape_with(_upstream.shape_of(weight), spec.sizes[source]))
        if is_partitioned:
            elements = partition_fragment(elements, dp.rank, dp.size).in_buffer.stop
        return own.new_empty(elements)
