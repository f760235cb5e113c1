"""What a rank sends in a step, under ring algorithms. A gather or a scatter sends (n - 1) / n of the whole tensor."""

from typing import NamedTuple

from hf_autotp.planner.share import Share
from hf_autotp.planner.terms import Choice, Hardware, Job

_ALL_REDUCE = 2  # a scatter and a gather
_AROUND_THE_LAYERS = 2 * _ALL_REDUCE  # after the embedding, and for the head's input in backward
_SPLIT_AND_JOIN = 2


class Traffic(NamedTuple):
    """Bytes."""

    tp: float
    dp: float

    def seconds(self, hardware: Hardware) -> float:
        """A TP group stays inside a node. No overlap with compute is counted on."""
        between_replicas = hardware.interconnect if hardware.nodes == 1 else hardware.network
        return (self.tp / hardware.interconnect + self.dp / between_replicas) / 1e9


def traffic(share: Share, job: Job, choice: Choice) -> Traffic:
    tokens = choice.micro_batch * choice.accumulation * job.seq_len
    by_token = _sent_for_a_token(share, choice) * (1 - 1 / choice.tp_size)
    by_step = _sent_to_replicas(share, choice) * (1 - 1 / choice.dp_size)
    return Traffic(job.value_bytes * tokens * by_token, job.value_bytes * by_step)


def _sent_for_a_token(share: Share, choice: Choice) -> float:
    first = share.layers[0]
    values = first.width * (_AROUND_THE_LAYERS + _SPLIT_AND_JOIN * (first.token_part < 1))
    for layer in share.layers:
        passes = 2 * layer.blocks * 2  # both ends of each block, forward and backward
        if choice.checkpointing:  # a replay stops short of the last block's sum
            passes += 2 * layer.blocks - (1 if layer.token_part < 1 else _ALL_REDUCE)
        elif layer.token_part < 1 and choice.zero_stage < 3 and not share.is_adapted:
            passes += layer.blocks - layer.mixtures  # the input again, for the weights' gradients
        values += passes * layer.width
    return values


def _sent_to_replicas(share: Share, choice: Choice) -> float:
    if choice.zero_stage == 3:  # gathered for forward and for backward
        return choice.accumulation * (2 * share.weights + share.trained)
    reductions = 1 if choice.holds_whole_gradients else choice.accumulation
    return (
        reductions * (1 if choice.scatters_gradients else _ALL_REDUCE) + 1
    ) * share.trained  # and the new weights are gathered
