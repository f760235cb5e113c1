"""Estimates a step's time without the wire: that of the GPU's kernels, or of their launches if the host is slower.

The rates are those of the benchmarks on an H100, and scale with a GPU's peak.
"""

from hf_autotp.planner.memory import layer_bytes, logit_bytes
from hf_autotp.planner.sizes import ShardSizes
from hf_autotp.planner.terms import Choice, Hardware, Workload

_MATMUL_USE, _ATTENTION_USE = 0.75, 0.33  # of the peak
_FLOPS_PER_BYTE = 330  # the peak over the memory's bandwidth
_PASSES_OVER_ACTIVATIONS = 10
_BYTES_PER_UPDATE = 60  # moved for each weight that a rank steps
_LAUNCH_SECONDS_PER_LAYER = {1: 0.0036, 2: 0.0043, 3: 0.025}  # for a micro-batch, by ZeRO stage
_LAUNCH_FACTOR_OF_LORA, _LAUNCH_FACTOR_OF_REPLAY = 2.6, 1.4
# Assumed, not measured:
_HOST_UPDATES_PER_SECOND, _TO_HOST_BYTES_PER_SECOND = 5e8, 2e10


def compute_seconds(sizes: ShardSizes, workload: Workload, choice: Choice, hardware: Hardware) -> float:
    launching = len(sizes.layers) * _LAUNCH_SECONDS_PER_LAYER[choice.zero_stage]
    if sizes.is_adapted:
        launching *= _LAUNCH_FACTOR_OF_LORA
    if choice.checkpointing:
        launching *= _LAUNCH_FACTOR_OF_REPLAY
    peak, own = 1e12 * hardware.tflops, sizes.trained / choice.dp_size
    micro_batch = max(launching, _operations(sizes, workload, choice) / peak)
    if choice.offload == "none":
        return choice.accumulation * micro_batch + own * _BYTES_PER_UPDATE * _FLOPS_PER_BYTE / peak
    moved = own + 2 * sizes.weights / choice.dp_size if choice.offload == "all" else own
    micro_batch += workload.value_bytes * moved / _TO_HOST_BYTES_PER_SECOND
    return choice.accumulation * micro_batch + own / _HOST_UPDATES_PER_SECOND


def _operations(sizes: ShardSizes, workload: Workload, choice: Choice) -> float:
    """Returns a micro-batch's cost as the operations that the GPU could do at its peak in the same time."""
    tokens = choice.micro_batch * workload.seq_len
    forwards = 2 if choice.checkpointing else 1
    passes = forwards + 1 + sizes.trained / sizes.weights  # and the inputs' and the weights' gradients
    head = sizes.vocabulary * sizes.layers[-1].width / sizes.tp_size
    matmuls = 2 * passes * tokens * (head + sum(layer.multiplied for layer in sizes.layers))
    attention = 2 * (forwards + 2) * tokens * workload.seq_len * sum(each.attention_width for each in sizes.layers)
    touched = logit_bytes(sizes, workload, choice) + sum(layer_bytes(layer, workload, choice) for layer in sizes.layers)
    moved = _PASSES_OVER_ACTIVATIONS * touched + 3 * workload.value_bytes * sizes.trained
    return matmuls / _MATMUL_USE + attention / _ATTENTION_USE + moved * _FLOPS_PER_BYTE
