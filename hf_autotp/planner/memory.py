"""A rank's memory at its peak. That comes at the loss, at either end of backward, in the step, or in generation."""

from typing import NamedTuple

from hf_autotp.config.resolve import DEFAULTS, ZERO3_DEFAULTS
from hf_autotp.engine.slices import SLICE_ELEMENTS
from hf_autotp.parallel.loss import CHUNK_LOGITS, KEPT_LOGITS
from hf_autotp.parallel.matmul.pieces import REMADE_ABOVE, piece_length
from hf_autotp.planner.layers import Layer
from hf_autotp.planner.sizes import ShardSizes
from hf_autotp.planner.terms import GIB, Choice, Workload

_FP32 = 4
_SUB_GROUP = 10**9  # the weights that ZeRO-3 steps at a time
_FULL_LOGIT = 3 * _FP32  # the log-softmax, its gradient, and the logits' gradient
_ATTENTION_GRADIENTS = 6  # times its output: dY, dQ, dQ again in fp32, and dK and dV for each query head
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


def peak_memory(sizes: ShardSizes, workload: Workload, choice: Choice) -> Memory:
    size, own, is_offloaded = workload.value_bytes, sizes.trained / choice.dp_size, choice.offload != "none"
    holders = choice.dp_size if choice.zero_stage == 3 else 1
    weights = 0 if choice.offload == "all" else _weight_bytes(workload, sizes, *sizes.frozen) / holders
    optimizer = 0 if is_offloaded else 3 * _FP32 * own  # the master weights and AdamW's two moments
    partition = 0 if is_offloaded else size * own
    gradients = size * sizes.trained if choice.holds_full_gradients else partition
    at_loss = gradients if choice.zero_stage == 3 or choice.accumulation > 1 else 0
    at_last_layer = at_loss if choice.holds_full_gradients else partition
    fresh = [
        size * min(sizes.largest, sizes.trained),
        size * sizes.trained / len(sizes.layers),
    ]  # head's, layer's
    at_last_layer += sum(fresh) if choice.holds_full_gradients else max(fresh)
    bucket, reducing, stepping = _buffers(sizes, workload, choice)
    kept, in_use = _activations(sizes, workload, choice)
    bucket += _other_forms(sizes, workload, choice)
    logits = logit_bytes(sizes, workload, choice)
    moments = [
        Memory(weights, at_loss, optimizer, kept + in_use / 2, logits, bucket),
        Memory(weights, at_last_layer, optimizer, kept + in_use, 0, bucket),
        Memory(weights, gradients, optimizer, in_use, 0, reducing),
        Memory(weights, partition, optimizer, 0, 0, stepping),
    ]
    for frozen in sizes.frozen:  # which runs when the trained model's activations are there
        passing = _without_gradients(frozen, workload, choice.micro_batch)
        moments.append(Memory(weights, at_loss, optimizer, kept + passing, logits, bucket))
    if workload.method.holds_cache:
        gathered = _weight_bytes(workload, sizes) if choice.zero_stage == 3 else 0
        generating = _generating(sizes, workload, workload.generated_rows // choice.dp_size)
        moments.append(Memory(weights, at_loss, optimizer, generating, 0, bucket + gathered))
    return max(moments, key=sum)


def host_bytes(sizes: ShardSizes, workload: Workload, choice: Choice) -> float:
    """Returns the bytes that one rank keeps on the host."""
    states = 0 if choice.offload == "none" else (4 * _FP32 + workload.value_bytes) * sizes.trained
    weights = _weight_bytes(workload, sizes, *sizes.frozen) if choice.offload == "all" else 0
    return _PROCESS + (states + weights) / choice.dp_size + offloaded_bytes(sizes, workload, choice)


def save_buffer_bytes(sizes: ShardSizes, workload: Workload, choice: Choice, ranks: int) -> float:
    """Returns the bytes in which a node's `ranks` hold a checkpoint, on the node that also has the whole weights."""
    if not workload.async_save:
        return 0
    states = ranks * 3 * _FP32 * sizes.trained / choice.dp_size
    frozen = 0 if sizes.is_adapted else sizes.weights - sizes.trained
    if choice.zero_stage == 3:  # a trained weight is stored as its master copy alone
        weights = ranks * frozen / choice.dp_size
    else:  # one replica's. ZeRO-2 stores frozen weights twice.
        weights = choice.tp_size * (sizes.trained + (2 if choice.zero_stage == 2 else 1) * frozen)
    return states + workload.value_bytes * (weights + (0 if sizes.is_adapted else sizes.full_weights))


def offloaded_bytes(sizes: ShardSizes, workload: Workload, choice: Choice) -> float:
    """Returns the activations of a micro-batch that a rank sends to the host."""
    return sum(_checkpoint_bytes(each, workload, choice) for each in sizes.layers) if choice.offload_activations else 0


def _checkpoint_bytes(layer: Layer, workload: Workload, choice: Choice) -> float:
    values = layer.width * layer.token_part + (layer.attention_width if choice.keep_attention else 0)
    return workload.value_bytes * choice.micro_batch * workload.seq_len * values


def layer_bytes(layer: Layer, workload: Workload, choice: Choice) -> float:
    """Returns the bytes that a layer keeps for backward, when it is not checkpointed or has been replayed."""
    tokens = choice.micro_batch * workload.seq_len
    kept = layer.kept - _spared(layer, tokens, choice) + layer.kept_by_position(workload.seq_len)
    return workload.value_bytes * tokens * kept


def _spared(layer: Layer, tokens: int, choice: Choice) -> float:
    if choice.zero_stage == 3 or (choice.checkpointing and not layer.ends):
        return 0
    if layer.keeps_inputs(tokens, choice):
        return layer.spared - layer.gathered
    return layer.spared + layer.remade if tokens * layer.width * layer.token_part > REMADE_ABOVE else layer.spared


def logit_bytes(sizes: ShardSizes, workload: Workload, choice: Choice) -> float:
    logits = choice.micro_batch * workload.seq_len * sizes.vocabulary
    if not sizes.chunked_loss:
        return _FULL_LOGIT * logits
    return workload.value_bytes * min(logits / sizes.tp_size, KEPT_LOGITS + CHUNK_LOGITS)


def _weight_bytes(workload: Workload, *models: ShardSizes) -> float:
    return sum(workload.value_bytes * (each.weights - each.packed) + each.packed_bytes for each in models)


def _without_gradients(sizes: ShardSizes, workload: Workload, rows: int) -> float:
    """Returns the activations of a pass that keeps nothing for backward."""
    return workload.value_bytes * rows * workload.seq_len * max(layer.kept for layer in sizes.layers)


def _generating(sizes: ShardSizes, workload: Workload, rows: int) -> float:
    """Returns the full cache, and the activations of the prompts, which are taken to be half of each row."""
    cache = workload.value_bytes * rows * workload.seq_len * sum(layer.cached for layer in sizes.layers)
    return max(cache, (cache + _without_gradients(sizes, workload, rows)) / 2)


def _buffers(sizes: ShardSizes, workload: Workload, choice: Choice) -> tuple[float, float, float]:
    """Returns ZeRO's own buffers: while the model runs, when the last gradients are reduced, and in the step."""
    size, own = workload.value_bytes, sizes.trained / choice.dp_size
    if choice.zero_stage == 3:
        bucket = size * ZERO3_DEFAULTS["reduce_bucket_size"]
        running = bucket + size * (ZERO3_DEFAULTS["stage3_max_live_parameters"] + sizes.largest)
        copies = _FP32 + size if choice.offload == "none" else _FP32
        return (
            running,
            running + size * min(sizes.largest, sizes.trained),
            bucket + copies * min(own, _SUB_GROUP),
        )
    bucket, stepping = size * DEFAULTS["zero_optimization"]["reduce_bucket_size"], _FP32 * min(own, SLICE_ELEMENTS)
    if choice.holds_full_gradients:
        reducing = bucket if choice.scatters_gradients else bucket + size * own
        return 0, reducing if choice.dp_size > 1 else 0, stepping
    return bucket, bucket + size * min(sizes.largest, sizes.trained), stepping


def _other_forms(sizes: ShardSizes, workload: Workload, choice: Choice) -> float:
    """Returns the weights' casts to FP8, by rows and by columns, and a layer's 4-bit weights when they are expanded."""
    casts = 2 * sizes.in_fp8 / (len(sizes.layers) if choice.zero_stage == 3 else 1)
    return casts + workload.value_bytes * sizes.packed / len(sizes.layers)


def _activations(sizes: ShardSizes, workload: Workload, choice: Choice) -> tuple[float, float]:
    """Returns what all layers keep, and what the largest needs beyond that while its gradients are computed."""
    token_bytes = workload.value_bytes * choice.micro_batch * workload.seq_len
    by_layer = [layer_bytes(layer, workload, choice) for layer in sizes.layers]
    # `passing` has the gradients of the full inputs, which a replay keeps too.
    inner = max(layer.kept - layer.spared + layer.kept_by_position(workload.seq_len) for layer in sizes.layers)
    in_use = token_bytes * (inner / 2 + max(layer.passing for layer in sizes.layers))
    if not choice.checkpointing:
        return sum(by_layer), in_use
    tokens = choice.micro_batch * workload.seq_len
    if all(layer.goes_in_pieces(tokens, choice) for layer in sizes.layers):
        in_use = token_bytes * max(_in_pieces(layer, workload, choice) for layer in sizes.layers)
    else:
        in_use += max(by_layer)
    checkpoints = [_checkpoint_bytes(layer, workload, choice) for layer in sizes.layers]
    if choice.offload_activations:  # those of the layer that is replayed, and of the next
        return 0, in_use + sum(checkpoints[-2:])
    return sum(checkpoints), in_use


def _in_pieces(layer: Layer, workload: Workload, choice: Choice) -> float:
    """Returns the values for each token that a layer of a long row needs from its replay until its gradients."""
    length = -(-choice.micro_batch * workload.seq_len // choice.tp_size)
    share = piece_length(length, layer.width, choice.tp_size) / length
    replayed = sum(each.columns for each in layer.ends if each.is_fused_mlp)  # once more, for each piece
    kept = layer.kept - layer.spared - layer.remade - replayed + layer.kept_by_position(workload.seq_len)
    of_a_piece = 3 * share * (layer.width + replayed)
    return kept + max(_ATTENTION_GRADIENTS * layer.attention_width, of_a_piece + layer.copied)
