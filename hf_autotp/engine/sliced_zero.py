"""Runs ZeRO-1 and ZeRO-2 with fewer copies of the gradients. DeepSpeed still orders the step, and keeps its state.

It would pass over them for an overflow, copy them to fp64 for the norm, flatten them, and copy them to fp32 whole.
It would also copy them four times around an all-reduce, which sends twice what a reduce-scatter does. That is avoided
where they are reduced once a step, after backward.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.utils import is_model_parallel_parameter
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor

from hf_autotp import _upstream
from hf_autotp._contract import Speedup, is_available
from hf_autotp.engine.blockwise_adam import is_blockwise_adam
from hf_autotp.engine.idleness import Idleness
from hf_autotp.engine.slices import SLICE_ELEMENTS, in_slices, unpack
from hf_autotp.overrides import shadowed
from hf_autotp.parallel.gradients import GradientSums

# Each of their states is a number, or has one value for each weight.
_SLICEABLE = torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD


class SlicedZero(DeepSpeedZeroOptimizer):
    idleness: Idleness
    _gradients: list[Tensor]  # of the group that is about to step; end to end, they are this rank's partition
    _divisor: float  # of the gradients, which unscales and clips them
    _reduces_after_backward: bool
    _deferred_sums: GradientSums  # those that are made here, once a step, and not in backward

    @classmethod
    def adopt(
        cls, zero: DeepSpeedZeroOptimizer, gradient_sums: GradientSums, idleness: Idleness, reduces_after_backward: bool
    ) -> None:
        """Converts an engine's optimizer, unless it offloads, scales or accumulates its gradients in another way."""
        if type(zero) is not DeepSpeedZeroOptimizer or not is_available(Speedup.SLICED_ZERO):
            return
        is_unusual = (
            zero.cpu_offload or zero.use_separate_grad_accum or zero.torch_autocast_enabled or zero.has_moe_layers
        )
        is_sliceable = type(zero.optimizer) in _SLICEABLE or is_blockwise_adam(zero.optimizer)
        if is_unusual or not zero.compute_grad_norm or not is_sliceable:
            return
        zero.__class__, zero._deferred_sums, zero.idleness = cls, {}, idleness
        zero._reduces_after_backward = reduces_after_backward
        if reduces_after_backward:
            zero._defer_sums(gradient_sums)

    def _defer_sums(self, gradient_sums: GradientSums) -> None:
        """Takes the TP group's sums out of backward: nothing reads the gradients before the step."""
        for weight in chain(*self.bit16_groups):
            if weight in gradient_sums:
                self._deferred_sums[weight] = gradient_sums[weight]
                gradient_sums[weight].is_deferred = True

    def destroy(self) -> None:
        while self._deferred_sums:
            self._deferred_sums.popitem()[1].is_deferred = False
        super().destroy()

    def reduce_gradients(self, pipeline_parallel: bool = False) -> None:
        terms = []
        for weight, gradient_sum in self._deferred_sums.items():
            if weight.grad is not None:
                weight.grad = gradient_sum.term(weight.grad).contiguous()
                terms.append(weight.grad)
        if terms:
            sum_in_place(terms, gradient_sum.group.device_group)
        for group, replicas in enumerate(self.real_dp_process_group):
            if self._reduces_after_backward and replicas.size() > 1:
                is_kept_wide = self.bit16_groups_flat[group].dtype != self.bit16_groups_flat[0].dtype
                dtype = torch.float32 if is_kept_wide else self.communication_data_type
                average_own_partition(list(self._laid_out(group)), replicas, dtype)
        super().reduce_gradients(pipeline_parallel)

    def _laid_out(self, group: int) -> Iterator[Tensor]:
        """Returns a parameter group's gradients, with zeros where its flat buffer has padding."""
        flat, weights, end = self.bit16_groups_flat[group], self.round_robin_bit16_groups[group], 0
        for weight, start in zip(weights, self.round_robin_bit16_offsets[group], strict=True):
            if start > end:
                yield flat.new_zeros(start - end)
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.contiguous()
            yield weight.grad
            end = start + weight.numel()
        yield flat.new_zeros(len(flat) - end)

    def _gradient_stream_safety_enabled(self) -> bool:
        return not self._reduces_after_backward and super()._gradient_stream_safety_enabled()

    def reduce_independent_p_g_buckets_and_remove_grads(self, param: Tensor, i: int) -> None:
        # One replica's gradients are its partition as they are.
        if self.partition_count[i] > 1 and not self._reduces_after_backward:
            super().reduce_independent_p_g_buckets_and_remove_grads(param, i)

    def check_overflow(self, partition_gradients: bool = True) -> None:
        """Leaves the check to the norm, which comes next: the step is skipped if that is not finite."""

    def scaled_global_norm(self, norm_type: int = 2) -> Tensor:
        counted = []
        for group, weights in enumerate(self.params_in_partition):
            gradients = (each for each in self.averaged_gradients[group] if not hasattr(each, "_zero_padding"))
            for weight, gradient in zip(weights, gradients, strict=False):  # padding may follow
                if self.model_parallel_rank == 0 or is_model_parallel_parameter(weight):
                    counted.append(gradient)
        # The CPU adds a long tensor's squares one by one, and would lose the last ones in fp32.
        exact = torch.float64 if self.device == "cpu" else torch.float32
        norms = _upstream.foreach_norm([*counted, self.bit16_groups_flat[0].new_zeros(1)], dtype=exact)
        squares = torch.stack(norms).double().square().sum().float()
        dist.all_reduce(squares, group=self.dp_process_group)
        self._model_parallel_all_reduce(squares, dist.ReduceOp.SUM)
        return squares.sqrt().cpu()  # the step's one wait for the GPU: each later reading of it would be another

    def _get_preflattened_grad_partition(self, group_idx: int) -> Tensor:
        """Takes the gradients aside, and gives DeepSpeed a tensor of their size that holds no memory."""
        self._gradients = self.averaged_gradients[group_idx]
        master = self.single_partition_of_fp32_groups[group_idx]
        return master.new_zeros(()).expand_as(master)

    def unscale_and_clip_grads(self, grad_groups_flat: list[Tensor], total_norm: Tensor) -> None:
        excess = max(1, (float(total_norm) / self.loss_scale + 1e-6) / self.clip_grad) if self.clip_grad > 0 else 1
        self._divisor = excess * self.loss_scale

    def _optimizer_step(self, group_no: int) -> None:
        master, group = self.single_partition_of_fp32_groups[group_no], self.optimizer.param_groups[group_no]
        gradients, self._gradients, start = self._gradients, [], 0
        divisor = None if self._divisor == 1 else master.new_full((), self._divisor, dtype=torch.float32)
        with self.idleness.stepping(self.optimizer, group, master) as step_slice:
            for pieces in in_slices(gradients, SLICE_ELEMENTS):
                sizes = [piece.numel() for piece in pieces]
                gradient = master.new_empty(sum(sizes))
                _upstream.foreach_copy(gradient.split_with_sizes(sizes), pieces)
                with _dividing(gradient, divisor, self.optimizer, group):
                    step_slice(start, gradient)
                start += len(gradient)
        self._lazy_init_hp_params_optimizer_state()


def _dividing(
    gradient: Tensor, divisor: Tensor | None, optimizer: torch.optim.Optimizer, group: dict[str, Any]
) -> AbstractContextManager[None]:
    """Has a fused optimizer divide the gradients as it steps, as for torch's `GradScaler`, which saves a pass."""
    if divisor is not None and group.get("fused"):
        return shadowed(optimizer, grad_scale=divisor)
    if divisor is not None:
        gradient.div_(divisor)
    return nullcontext()


def sum_in_place(gradients: Sequence[Tensor], group: dist.ProcessGroup | None) -> None:
    for pieces in in_slices(gradients, SLICE_ELEMENTS):
        flat = torch.cat(pieces)
        dist.all_reduce(flat, group=group)
        unpack(flat, pieces)


def average_own_partition(gradients: Sequence[Tensor], group: dist.ProcessGroup, dtype: torch.dtype) -> None:
    """Averages this rank's partition of `gradients` in place. All partitions are equal, and are sent as `dtype`.

    While one slice is on the wire, the last is unpacked and the next is packed.
    """
    rank, ranks = group.rank(), group.size()
    partitions = in_slices(gradients, sum(gradient.numel() for gradient in gradients) // ranks)
    with ExitStack() as last_slice:
        for by_rank in zip(*(in_slices(each, SLICE_ELEMENTS // ranks) for each in partitions), strict=True):
            flat = torch.cat([*chain(*by_rank)]).to(dtype)
            mine = flat.chunk(ranks)[rank]
            work = _upstream.reduce_scatter_into(mine, flat, dist.ReduceOp.AVG, group, async_op=True)
            last_slice.close()
            last_slice.callback(unpack, mine, by_rank[rank])
            last_slice.callback(work.wait)
