"""The time of a step without the wire: that of the GPU's kernels, or of the host that launches them if it is slower.

The rates are those of the benchmarks on an H100, and scale with a GPU's peak.
"""

from hf_autotp.planner.memory import layer_bytes, logit_bytes
from hf_autotp.planner.sizes import ShardSizes
from hf_autotp.planner.terms import Choice, Hardware, Workload

_MATMUL_USE, _ATTENTION_USE = 0.75, 0.33  # of the peak
_FLOPS_PER_BYTE = 330  # the peak over the memory's bandwidth
_PASSES_OVER_ACTIVATIONS = 10
_BYTES_PER_UPDATE = 60  # moved for each weight that a rank steps
_HOST_SECONDS_PER_LAYER = {1: 0.0036, 2: 0.0043, 3: 0.025}  # for a micro-batch, by ZeRO stage
_HOST_FACTOR_OF_LORA, _HOST_FACTOR_OF_REPLAY = 2.6, 1.4
# Assumed, not measured:
_HOST_UPDATES_PER_SECOND, _TO_HOST_BYTES_PER_SECOND = 5e8, 2e10


def compute_seconds(shard_sizes: ShardSizes, workload: Workload, choice: Choice, hardware: Hardware) -> float:
    host = len(shard_sizes.layers) * _HOST_SECONDS_PER_LAYER[choice.zero_stage]
    host *= (_HOST_FACTOR_OF_LORA if shard_sizes.is_adapted else 1) * (
        _HOST_FACTOR_OF_REPLAY if choice.checkpointing else 1
    )
    peak, own = 1e12 * hardware.tflops, shard_sizes.trained / choice.dp_size
    micro_batch = max(host, _operations(shard_sizes, workload, choice) / peak)
    if choice.offload == "none":
        return choice.accumulation * micro_batch + own * _BYTES_PER_UPDATE * _FLOPS_PER_BYTE / peak
    moved = own + 2 * shard_sizes.weights / choice.dp_size * (choice.offload == "all")
    micro_batch += workload.value_bytes * moved / _TO_HOST_BYTES_PER_SECOND
    return choice.accumulation * micro_batch + own / _HOST_UPDATES_PER_SECOND


def _operations(shard_sizes: ShardSizes, workload: Workload, choice: Choice) -> float:
    """Of a micro-batch: what the GPU could do at its peak in the time that it takes."""
    tokens = choice.micro_batch * workload.seq_len
    passes = (
        2 + shard_sizes.trained / shard_sizes.weights + choice.checkpointing
    )  # forward, the inputs' and weights' gradients
    head = shard_sizes.vocabulary * shard_sizes.layers[-1].width / shard_sizes.tp_size
    matmuls = 2 * passes * tokens * (head + sum(layer.multiplied for layer in shard_sizes.layers))
    attention = (
        2
        * (3 + choice.checkpointing)
        * tokens
        * workload.seq_len
        * sum(each.attention_width for each in shard_sizes.layers)
    )
    touched = logit_bytes(shard_sizes, workload, choice) + sum(
        layer_bytes(layer, workload, choice) for layer in shard_sizes.layers
    )
    moved = _PASSES_OVER_ACTIVATIONS * touched + 3 * workload.value_bytes * shard_sizes.trained
    return matmuls / _MATMUL_USE + attention / _ATTENTION_USE + moved * _FLOPS_PER_BYTE
