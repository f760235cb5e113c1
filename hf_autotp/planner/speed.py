"""The time of a step without the wire: that of the GPU's kernels, or of the host that launches them if it is slower.

The rates are those of the benchmarks on an H100, and scale with a GPU's peak.
"""

from hf_autotp.planner.memory import layer_bytes, logit_bytes
from hf_autotp.planner.share import Share
from hf_autotp.planner.terms import Choice, Hardware, Job

_MATMUL_USE, _ATTENTION_USE = 0.75, 0.33  # of the peak
_FLOPS_PER_BYTE = 330  # the peak over the memory's bandwidth
_PASSES_OVER_ACTIVATIONS = 10
_BYTES_PER_UPDATE = 60  # moved for each weight that a rank steps
_HOST_SECONDS_PER_LAYER = {1: 0.0036, 2: 0.0043, 3: 0.025}  # for a micro-batch, by ZeRO stage
_HOST_FACTOR_OF_LORA, _HOST_FACTOR_OF_REPLAY = 2.6, 1.4
# Assumed, not measured:
_HOST_UPDATES_PER_SECOND, _TO_HOST_BYTES_PER_SECOND = 5e8, 2e10


def compute_seconds(share: Share, job: Job, choice: Choice, hardware: Hardware) -> float:
    host = len(share.layers) * _HOST_SECONDS_PER_LAYER[choice.zero_stage]
    host *= (_HOST_FACTOR_OF_LORA if share.is_adapted else 1) * (_HOST_FACTOR_OF_REPLAY if choice.checkpointing else 1)
    peak, own = 1e12 * hardware.tflops, share.trained / choice.dp_size
    micro_batch = max(host, _operations(share, job, choice) / peak)
    if choice.offload == "none":
        return choice.accumulation * micro_batch + own * _BYTES_PER_UPDATE * _FLOPS_PER_BYTE / peak
    moved = own + 2 * share.weights / choice.dp_size * (choice.offload == "all")
    micro_batch += job.value_bytes * moved / _TO_HOST_BYTES_PER_SECOND
    return choice.accumulation * micro_batch + own / _HOST_UPDATES_PER_SECOND


def _operations(share: Share, job: Job, choice: Choice) -> float:
    """Of a micro-batch: what the GPU could do at its peak in the time that it takes."""
    tokens = choice.micro_batch * job.seq_len
    passes = 2 + share.trained / share.weights + choice.checkpointing  # forward, the inputs' and weights' gradients
    head = share.vocabulary * share.layers[-1].width / share.tp_size
    matmuls = 2 * passes * tokens * (head + sum(layer.multiplied for layer in share.layers))
    attention = (
        2 * (3 + choice.checkpointing) * tokens * job.seq_len * sum(each.attention_width for each in share.layers)
    )
    touched = logit_bytes(share, job, choice) + sum(layer_bytes(layer, job, choice) for layer in share.layers)
    moved = _PASSES_OVER_ACTIVATIONS * touched + 3 * job.value_bytes * share.trained
    return matmuls / _MATMUL_USE + attention / _ATTENTION_USE + moved * _FLOPS_PER_BYTE
