"""A rank's memory at its peak. That comes at the loss, at either end of backward, or in the optimizer step."""

from typing import NamedTuple

from hf_autotp.config.resolve import DEFAULTS, ZERO3_DEFAULTS
from hf_autotp.engine.slices import SLICE_ELEMENTS
from hf_autotp.parallel.loss import CHUNK_LOGITS, KEPT_LOGITS
from hf_autotp.planner.layers import Layer
from hf_autotp.planner.share import Share
from hf_autotp.planner.terms import GIB, Choice, Job

_FP32 = 4
_SUB_GROUP = 10**9  # the weights that ZeRO-3 steps at a time
_WHOLE_LOGIT = 3 * _FP32  # the log-softmax, its gradient, and the logits' gradient
_PROCESS = 3 * GIB  # on the host


class Memory(NamedTuple):
    """Bytes."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    logits: float
    buffers: float

    @property
    def total(self) -> float:
        return sum(self)

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size / GIB:.3g}" for name, size in self._asdict().items())
        return f"{self.total / GIB:.3g} GiB at its peak ({parts})"


def peak_memory(share: Share, job: Job, choice: Choice) -> Memory:
    size, own, is_offloaded = job.value_bytes, share.trained / choice.dp_size, choice.offload != "none"
    weights = size * share.weights / (choice.dp_size if choice.zero_stage == 3 else 1) * (choice.offload != "all")
    optimizer = 0 if is_offloaded else 3 * _FP32 * own  # the master weights and AdamW's two moments
    partition = 0 if is_offloaded else size * own
    gradients = size * share.trained if choice.holds_whole_gradients else partition
    at_loss = gradients if choice.zero_stage == 3 or choice.accumulation > 1 else 0
    at_last_layer = at_loss if choice.holds_whole_gradients else partition
    fresh = [size * min(share.largest, share.trained), size * share.trained / len(share.layers)]  # head's, layer's
    at_last_layer += sum(fresh) if choice.holds_whole_gradients else max(fresh)
    bucket, reducing, stepping = _buffers(share, job, choice)
    kept, in_use = _activations(share, job, choice)
    moments = (
        Memory(weights, at_loss, optimizer, kept + in_use / 2, logit_bytes(share, job, choice), bucket),
        Memory(weights, at_last_layer, optimizer, kept + in_use, 0, bucket),
        Memory(weights, gradients, optimizer, in_use, 0, reducing),
        Memory(weights, partition, optimizer, 0, 0, stepping),
    )
    return max(moments, key=sum)


def host_bytes(share: Share, job: Job, choice: Choice) -> float:
    """Of one rank."""
    states = (4 * _FP32 + job.value_bytes) * share.trained * (choice.offload != "none")
    weights = job.value_bytes * share.weights * (choice.offload == "all")
    return _PROCESS + (states + weights) / choice.dp_size


def layer_bytes(layer: Layer, job: Job, choice: Choice) -> float:
    """What it keeps for backward, when it is not checkpointed or has been replayed."""
    spared = 0 if choice.checkpointing or choice.zero_stage == 3 else layer.spared
    return job.value_bytes * choice.micro_batch * job.seq_len * (layer.kept - spared + layer.scores * job.seq_len)


def logit_bytes(share: Share, job: Job, choice: Choice) -> float:
    logits = choice.micro_batch * job.seq_len * share.vocabulary
    if not share.chunks_logits:
        return _WHOLE_LOGIT * logits
    return job.value_bytes * min(logits / share.tp_size, KEPT_LOGITS + CHUNK_LOGITS)


def _buffers(share: Share, job: Job, choice: Choice) -> tuple[float, float, float]:
    """ZeRO's own: while the model runs, when the last gradients are reduced, and in the step."""
    size, own = job.value_bytes, share.trained / choice.dp_size
    if choice.zero_stage == 3:
        bucket = size * ZERO3_DEFAULTS["reduce_bucket_size"]
        running = bucket + size * (ZERO3_DEFAULTS["stage3_max_live_parameters"] + share.largest)
        copies = _FP32 + size * (choice.offload == "none")
        return running, running + size * min(share.largest, share.trained), bucket + copies * min(own, _SUB_GROUP)
    bucket, stepping = size * DEFAULTS["zero_optimization"]["reduce_bucket_size"], _FP32 * min(own, SLICE_ELEMENTS)
    if choice.holds_whole_gradients:
        return 0, (bucket + size * own * (not choice.scatters_gradients)) * (choice.dp_size > 1), stepping
    return bucket, bucket + size * min(share.largest, share.trained), stepping


def _activations(share: Share, job: Job, choice: Choice) -> tuple[float, float]:
    """What all layers keep, and what the largest needs beyond that while its gradients are computed."""
    token_bytes = job.value_bytes * choice.micro_batch * job.seq_len
    by_layer = [layer_bytes(layer, job, choice) for layer in share.layers]
    # `passing` has the gradients of the whole inputs, which a replay keeps too.
    inner = max(layer.kept - layer.spared + layer.scores * job.seq_len for layer in share.layers)
    in_use = token_bytes * (inner / 2 + max(layer.passing for layer in share.layers))
    if not choice.checkpointing:
        return sum(by_layer), in_use
    return token_bytes * sum(layer.width * layer.token_part for layer in share.layers), in_use + max(by_layer)
