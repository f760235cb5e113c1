"""Estimates a step's time: that of the GPU's kernels and the traffic that they do not hide, or else of the launches.

The rates are those of the benchmarks on an H100, and scale with a GPU's peak.
"""

from dataclasses import replace

from hf_autotp.parallel.matmul.pieces import FP8_TIME, Sizes, gather_overlap, scatter_overlap
from hf_autotp.planner.layers import Layer
from hf_autotp.planner.machines import MATMUL_USE, Hardware
from hf_autotp.planner.memory import layer_bytes, logit_bytes, offloaded_bytes
from hf_autotp.planner.sizes import ShardSizes
from hf_autotp.planner.terms import Choice, Workload
from hf_autotp.planner.wire import Traffic, gathered_share

_ATTENTION_USE = 0.47  # of the peak
_ATTENTION_BACKWARD = 2.5  # forward passes, since it computes the scores again
_MASKED = 3  # times the time of causal attention
_FLOPS_PER_BYTE = 330  # the peak over the memory's bandwidth
_PASSES_OVER_ACTIVATIONS = 10
_PASSES_OF_ADAPTERS, _PASSES_OF_DROPOUT = 4, 16  # over the features of the layers that have them
_PASSES_OF_A_SCAN = 1000  # over a mixer's features, without a kernel
_CASTS_OF_ACTIVATIONS = 4  # further passes in FP8, which transposes them for the weights' gradients
_BYTES_PER_UPDATE = 60  # moved for each weight that a rank steps
_LAUNCH_SECONDS_PER_LAYER = {1: 0.0036, 2: 0.0043, 3: 0.02}  # for a micro-batch, by ZeRO stage
_LAUNCH_SECONDS_OF_DEALING = 0.005  # for a layer, whose host also waits for the counts of its rows
_LAUNCH_FACTOR_OF_LORA, _LAUNCH_FACTOR_OF_FUSED_LORA, _LAUNCH_FACTOR_OF_REPLAY = 2.6, 1.4, 1.4
_HOST_UPDATES_PER_SECOND, _TO_HOST_BYTES_PER_SECOND = 3e9, 2e10  # of a rank with 16 cores to itself
_AWAITED_SHARE = 0.5  # of ZeRO-3's traffic, during which the host launches nothing
# Assumed, not measured:
_LAUNCH_SECONDS_OF_DECODING = 0.0017  # for a layer and a token
_LAUNCH_FACTOR_OF_EXPANSION = 2
_FORWARD_SHARE = 1 / 3  # of a training pass, which is all that a frozen model runs
_PASSES_OF_EXPANSION = 3  # over a 4-bit weight in 16 bits: it is written, and joined with its neighbours


def step_seconds(
    sizes: ShardSizes, workload: Workload, choice: Choice, hardware: Hardware, sent: Traffic
) -> tuple[float, float]:
    """Returns a step's time without the wire, and the time that the wire adds to that."""
    in_group, between_replicas = sent.seconds(hardware, choice.tp_size)
    operations, launches = _operations(sizes, workload, choice), _launch_seconds(sizes, choice)
    if (tower := sizes.tower) is not None and workload.patches:
        share = 1 if tower.trained else _FORWARD_SHARE
        operations += share * _operations(tower, replace(workload, seq_len=workload.patches), choice)
        launches += share * _launch_seconds(tower, choice)
    for frozen in sizes.forward_only(workload):
        as_if_trained, plainly = replace(frozen, trained=frozen.weights), replace(choice, checkpointing=False)
        operations += _FORWARD_SHARE * _operations(as_if_trained, workload, plainly)
        launches += _FORWARD_SHARE * _launch_seconds(as_if_trained, plainly)
    kernels, launches = choice.accumulation * operations / (1e12 * hardware.tflops), choice.accumulation * launches
    copies = 2 * choice.accumulation * offloaded_bytes(sizes, workload, choice) / _TO_HOST_BYTES_PER_SECOND
    kernels = max(kernels, copies)  # which run side by side
    hidden = sum(_hidden_seconds(layer, sizes, workload, choice, hardware) for layer in sizes.layers)
    in_passes, waits = in_group - choice.accumulation * hidden, 0.0
    if choice.zero_stage == 3:  # which sends layer by layer
        waits, in_passes, between_replicas = _AWAITED_SHARE * between_replicas, in_passes + between_replicas, 0
    with_wire = max(launches + waits, kernels + in_passes)  # a slow host hides it too
    without_wire = max(launches, kernels)
    apart = _update_seconds(sizes, workload, choice, hardware) + _generation_seconds(sizes, workload, choice, hardware)
    return without_wire + apart, with_wire - without_wire + between_replicas


def _launch_seconds(sizes: ShardSizes, choice: Choice) -> float:
    seconds = len(sizes.layers) * _LAUNCH_SECONDS_PER_LAYER[choice.zero_stage]
    seconds += _LAUNCH_SECONDS_OF_DEALING * sum(layer.deals_experts for layer in sizes.layers)
    if sizes.is_adapted:
        is_fused = choice.zero_stage < 3 and any(layer.ends for layer in sizes.layers)
        seconds *= _LAUNCH_FACTOR_OF_FUSED_LORA if is_fused else _LAUNCH_FACTOR_OF_LORA
    if sizes.packed:
        seconds *= _LAUNCH_FACTOR_OF_EXPANSION
    return seconds * _LAUNCH_FACTOR_OF_REPLAY if choice.checkpointing else seconds


def _update_seconds(sizes: ShardSizes, workload: Workload, choice: Choice, hardware: Hardware) -> float:
    """Returns the time of the optimizer's step, and of a step's copies to and from the host."""
    own = sizes.trained / choice.dp_size
    if choice.offload == "none":
        return own * _BYTES_PER_UPDATE * _FLOPS_PER_BYTE / (1e12 * hardware.tflops)
    moved = own + 2 * sizes.weights / choice.dp_size if choice.offload == "all" else own
    copies = choice.accumulation * workload.value_bytes * moved / _TO_HOST_BYTES_PER_SECOND
    return copies + own / _HOST_UPDATES_PER_SECOND


def _generation_seconds(sizes: ShardSizes, workload: Workload, choice: Choice, hardware: Hardware) -> float:
    """Returns a step's share of the time to generate. A token takes its launches or its reads."""
    if not workload.method.holds_cache:
        return 0
    cache = workload.generated_rows / choice.dp_size * workload.seq_len * sum(each.cached for each in sizes.layers)
    reading = workload.value_bytes * (sizes.weights + 3 / 4 * cache) * _FLOPS_PER_BYTE / (1e12 * hardware.tflops)
    launching = len(sizes.layers) * _LAUNCH_SECONDS_OF_DECODING
    tokens = workload.method.completion_len or workload.seq_len / 2
    return workload.global_batch / workload.generated_rows * tokens * max(reading, launching)


def _hidden_seconds(layer: Layer, sizes: ShardSizes, workload: Workload, choice: Choice, hardware: Hardware) -> float:
    """Returns the time of a layer's collectives that its matmuls hide in a micro-batch, as in `parallel/matmul/`."""
    if choice.zero_stage == 3:
        return 0
    ranks, tokens = choice.tp_size, -(-choice.micro_batch * workload.seq_len // choice.tp_size)
    wire = workload.value_bytes * tokens * (ranks - 1) * layer.width / (1e9 * hardware.rate_among(ranks))
    by_feature = 2 * tokens * ranks * layer.width / (MATMUL_USE * 1e12 * hardware.tflops)
    by_feature *= _time_of_matmuls(sizes)
    bare, gathering = Sizes(tokens, layer.width, 0, ranks), wire * gathered_share(sizes, workload, choice)

    def gather(features: int, in_one_piece: bool = False) -> float:
        overlap = gather_overlap(bare._replace(features=features), in_one_piece or sizes.in_fp8 > 0)
        return overlap.hidden(gathering, features * by_feature)

    def scatter(features: int) -> float:
        return scatter_overlap(bare._replace(features=features)).hidden(wire, features * by_feature)

    keeps_inputs = bool(layer.gathered) and layer.keeps_inputs(tokens * ranks, choice)
    forward = sum(scatter(each.row) for each in layer.ends)
    forward += sum(gather(each.columns, keeps_inputs) for each in layer.ends if each.is_fused_mlp)
    if choice.checkpointing and layer.ends:  # a replay stops short of the last sum
        forward = 2 * forward - scatter(layer.ends[-1].row)
    regathered = [] if keeps_inputs else layer.ends
    if not layer.gathered:  # the weights are frozen
        backward = sum(gather(each.row) + scatter(each.columns) for each in layer.ends)
    elif bare.suits_backlog and choice.holds_full_gradients:
        matmuls = by_feature * sum(each.columns + each.row for each in layer.ends)  # of all dW, and of all dX
        backward = min(len(layer.ends) * (gathering + wire), matmuls) + min(len(regathered) * gathering, matmuls)
    else:
        backward = sum(gather(each.row, in_one_piece=True) for each in layer.ends)
        backward += sum(min(wire, each.columns * by_feature) for each in layer.ends)
        backward += sum(min(gathering, each.columns * by_feature) for each in regathered)
    return forward + backward


def _operations(sizes: ShardSizes, workload: Workload, choice: Choice) -> float:
    """Returns a micro-batch's cost as the operations that the GPU could do at its peak in the same time."""
    tokens = choice.micro_batch * workload.seq_len
    forwards = 2 if choice.checkpointing else 1
    passes = forwards + 1 + sizes.trained / sizes.weights  # and the inputs' and the weights' gradients
    head = sizes.vocabulary * sizes.layers[-1].width / sizes.tp_size
    matmuls = 2 * passes * tokens * (head + _time_of_matmuls(sizes) * sum(layer.multiplied for layer in sizes.layers))
    widths = (each.attention_width * (_MASKED if each.is_masked(workload.seq_len) else 1) for each in sizes.layers)
    attended = tokens * workload.seq_len * sum(widths)
    attention = 2 * ((1 if choice.keep_attention else forwards) + _ATTENTION_BACKWARD) * attended
    touched = logit_bytes(sizes, workload, choice) + sum(layer_bytes(layer, workload, choice) for layer in sizes.layers)
    touched += workload.value_bytes * tokens * sum(layer.copied for layer in sizes.layers) / 2
    by_adapters = tokens * sum(map(_moved_by_adapters, sizes.layers))
    moved = _PASSES_OVER_ACTIVATIONS * touched + workload.value_bytes * (by_adapters + 3 * sizes.trained)
    moved += _PASSES_OF_A_SCAN * workload.value_bytes * tokens * sum(layer.scanned for layer in sizes.layers)
    moved += _CASTS_OF_ACTIVATIONS * sizes.fp8_share * touched
    moved += (forwards + 1) * _PASSES_OF_EXPANSION * workload.value_bytes * sizes.packed
    return matmuls / MATMUL_USE + attention / _ATTENTION_USE + moved * _FLOPS_PER_BYTE


def _time_of_matmuls(sizes: ShardSizes) -> float:
    """Returns the time of the layers' matmuls, as a share of their time in 16 bits."""
    return 1 - sizes.fp8_share * (1 - FP8_TIME)


def _moved_by_adapters(layer: Layer) -> float:
    """Returns the values that LoRA reads and writes for a token. Its matmuls are so thin that this is their cost."""
    return _PASSES_OF_ADAPTERS * layer.adapted + _PASSES_OF_DROPOUT * layer.dropped
