"""Counts what a rank sends in a step, under ring algorithms. A gather or a scatter sends (n - 1) / n of the tensor."""

from typing import NamedTuple

from hf_autotp.planner.sizes import ShardSizes
from hf_autotp.planner.terms import Choice, Hardware, Workload

_ALL_REDUCE = 2  # a scatter and a gather
_AROUND_THE_LAYERS = 2 * _ALL_REDUCE  # after the embedding, and for the head's input in backward
_SCATTER_AND_GATHER = 2  # at the two ends of a sequence-parallel stack


class Traffic(NamedTuple):
    """Bytes."""

    tp: float
    dp: float

    def seconds(self, hardware: Hardware) -> tuple[float, float]:
        """Returns a step's time on the wire, within a TP group and between replicas. A group stays inside a node."""
        between_replicas = hardware.interconnect if hardware.nodes == 1 else hardware.network
        return self.tp / hardware.interconnect / 1e9, self.dp / between_replicas / 1e9


def traffic(sizes: ShardSizes, workload: Workload, choice: Choice) -> Traffic:
    tokens = choice.micro_batch * choice.accumulation * workload.seq_len
    by_token, by_step = _sent_for_a_token(sizes, workload, choice), _sent_to_replicas(sizes, choice)
    for frozen in sizes.frozen:  # one forward pass each
        by_token += _ALL_REDUCE * sum(layer.blocks * layer.width for layer in frozen.layers)
        by_step += choice.accumulation * frozen.weights if choice.zero_stage == 3 else 0
    in_group, between_replicas = tokens * by_token * (1 - 1 / choice.tp_size), by_step * (1 - 1 / choice.dp_size)
    return Traffic(workload.value_bytes * in_group, workload.value_bytes * between_replicas)


def _sent_for_a_token(sizes: ShardSizes, workload: Workload, choice: Choice) -> float:
    first, tokens = sizes.layers[0], choice.micro_batch * workload.seq_len
    values: float = first.width * _AROUND_THE_LAYERS
    if first.token_part < 1:
        values += first.width * _SCATTER_AND_GATHER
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


def _sent_to_replicas(sizes: ShardSizes, choice: Choice) -> float:
    if choice.zero_stage == 3:  # gathered for forward and for backward
        return choice.accumulation * (2 * sizes.weights + sizes.trained)
    reductions = 1 if choice.holds_full_gradients else choice.accumulation
    passes = reductions if choice.scatters_gradients else reductions * _ALL_REDUCE
    return (passes + 1) * sizes.trained  # and the new weights are gathered
