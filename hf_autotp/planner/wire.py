"""Counts what a rank sends in a step, under ring algorithms. A gather or a scatter sends (n - 1) / n of the tensor."""

from dataclasses import replace
from typing import NamedTuple

from hf_autotp.config.resolve import ZERO3_DEFAULTS
from hf_autotp.planner.machines import Hardware
from hf_autotp.planner.sizes import ShardSizes
from hf_autotp.planner.terms import Choice, Workload

_REUSE_DISTANCE = ZERO3_DEFAULTS["stage3_max_reuse_distance"]
_ALL_REDUCE = 2  # a scatter and a gather
_AROUND_THE_LAYERS = 2 * _ALL_REDUCE  # after the embedding, and for the head's input in backward
_SCATTER_AND_GATHER = 2  # at the two ends of a sequence-parallel stack


class Traffic(NamedTuple):
    """The bytes that a rank sends in a step."""

    tp: float
    dp: float

    def seconds(self, hardware: Hardware, tp_size: int) -> tuple[float, float]:
        """Returns a step's time on the wire, within a TP group and between replicas."""
        return self.tp / hardware.rate_among(tp_size) / 1e9, self.dp / hardware.rate_between_replicas(tp_size) / 1e9


def traffic(sizes: ShardSizes, workload: Workload, choice: Choice) -> Traffic:
    rows = choice.micro_batch * choice.accumulation
    by_row = workload.seq_len * _sent_for_a_token(sizes, workload, choice)
    by_step = _sent_to_replicas(sizes, workload, choice)
    if (tower := sizes.tower) is not None and tower.tp_size > 1 and workload.patches:
        trained = _sent_in_layers(tower, replace(workload, seq_len=workload.patches), choice)
        by_row += workload.patches * (trained if tower.trained else _sent_without_gradients(tower))
    for model in sizes.forward_only(workload):
        by_row += workload.seq_len * _sent_without_gradients(model)
        by_step += choice.accumulation * model.weights if choice.zero_stage == 3 else 0
    in_group, between_replicas = rows * by_row * (1 - 1 / choice.tp_size), by_step * (1 - 1 / choice.dp_size)
    return Traffic(workload.value_bytes * in_group, workload.value_bytes * between_replicas)


def _sent_without_gradients(sizes: ShardSizes) -> float:
    return _ALL_REDUCE * sum(layer.blocks * layer.width for layer in sizes.layers)


def _sent_for_a_token(sizes: ShardSizes, workload: Workload, choice: Choice) -> float:
    first = sizes.layers[0]
    around = _AROUND_THE_LAYERS + (_SCATTER_AND_GATHER if first.token_part < 1 else 0)
    return first.width * around + _sent_in_layers(sizes, workload, choice)


def _sent_in_layers(sizes: ShardSizes, workload: Workload, choice: Choice) -> float:
    tokens, values = choice.micro_batch * workload.seq_len, 0.0
    for layer in sizes.layers:
        gathers = scatters = 2 * (layer.blocks - layer.unsent)  # forward and backward
        if choice.checkpointing:  # a replay stops short of the last block's sum
            gathers += layer.blocks - layer.unsent - (layer.token_part == 1)
            scatters += layer.blocks - 1
        if layer.gathered and not layer.keeps_inputs(tokens, choice):  # again, for the weights' gradients
            gathers += len(layer.ends)
        if layer.goes_in_pieces(tokens, choice):  # a gated MLP is replayed a piece at a time, and gathers once
            gathers += sum(not each.is_fused_mlp for each in layer.ends if layer.gathered)
        passes = scatters + gathers * (gathered_share(sizes, workload, choice) if layer.ends else 1)
        values += passes * layer.width + (3 if choice.checkpointing else 2) * sum(each.adapters for each in layer.ends)
    return values


def gathered_share(sizes: ShardSizes, workload: Workload, choice: Choice) -> float:
    """Returns the share of a gather's bytes that is left where blocks gather in FP8."""
    return 1 if choice.zero_stage == 3 else 1 - sizes.fp8_share * (1 - 1 / workload.value_bytes)


def _sent_to_replicas(sizes: ShardSizes, workload: Workload, choice: Choice) -> float:
    if choice.zero_stage == 3:  # gathered for forward and for backward
        gathered = 2 * (sizes.weights + (sizes.head if sizes.is_tied else 0))
        if choice.checkpointing and choice.tp_size == 1:  # a large layer is released after its replay, or a part is
            large = (each.multiplied for each in sizes.layers if each.multiplied > _REUSE_DISTANCE)
            gathered += sum(size if sizes.is_adapted else size - _REUSE_DISTANCE for size in large)
        return choice.accumulation * (gathered + sizes.trained)
    reductions = 1 if choice.holds_full_gradients else choice.accumulation
    passes = reductions if choice.scatters_gradients(workload.optimizer) else reductions * _ALL_REDUCE
    return (passes + 1) * sizes.trained  # and the new weights are gathered
