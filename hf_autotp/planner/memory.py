"""Estimates a rank's memory at its peak: at the loss, at either end of backward, in the step, or in generation."""

from dataclasses import replace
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
_SCORE_GRADIENTS = 3  # under eager attention: those of the softmax, of its input, and of the mask's sum
_AT_LOSS = 2  # times the last hidden states: themselves, and their gradient
_PROCESS = 3 * GIB  # on the host


class Memory(NamedTuple):
    """The bytes that a GPU holds at one moment."""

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


class Activations(NamedTuple):
    """Bytes of a stack of layers."""

    kept: float = 0  # by all of them, for backward
    at_loss: float = 0  # the gradients of the last one's output
    in_use: float = 0  # what the largest needs while its gradients are computed


def peak_memory(sizes: ShardSizes, workload: Workload, choice: Choice) -> Memory:
    """Returns the fullest of a step's moments."""
    size, own, is_offloaded = workload.value_bytes, sizes.trained / choice.dp_size, choice.offload != "none"
    holders = choice.dp_size if choice.zero_stage == 3 else 1
    weights = 0 if choice.offload == "all" else _weight_bytes(workload, sizes, *sizes.frozen) / holders
    optimizer = 0 if is_offloaded else _state_bytes(workload) * own
    partition = 0 if is_offloaded else size * own
    gradients = size * sizes.trained if choice.holds_full_gradients else partition
    earlier = gradients if choice.zero_stage == 3 or choice.accumulation > 1 else 0
    of_head, of_a_layer = size * sizes.trained_head, size * sizes.trained / len(sizes.layers)
    if choice.holds_full_gradients:
        at_last_layer = earlier + of_head + of_a_layer
    else:
        at_last_layer = partition + max(of_head, of_a_layer)
    at_embedding = gradients + (of_head if sizes.is_tied else 0)  # whose two gradients meet there
    bucket, reducing, stepping = _buffers(sizes, workload, choice)
    bucket += _other_forms(sizes, workload, choice)
    layers, tower = _activations(sizes, workload, choice), _in_tower(sizes, workload, choice)
    kept, logits = layers.kept + tower.kept, logit_bytes(sizes, workload, choice)

    def moment(gradients: float, activations: float, buffers: float, logits: float = 0) -> Memory:
        return Memory(weights, gradients, optimizer, activations, logits, buffers)

    moments = [
        moment(earlier + of_head, kept + layers.at_loss, bucket, logits),
        moment(at_last_layer, kept + layers.in_use, bucket),
        moment(gradients, tower.kept + max(layers.in_use, tower.in_use), bucket),
        moment(at_embedding, layers.at_loss, reducing),
        moment(partition, 0, stepping),
    ]
    for model in sizes.forward_only(workload):  # which runs when the trained model's activations are there
        moments.append(moment(earlier, kept + _without_gradients(model, workload, choice.micro_batch), bucket, logits))
    if workload.method.holds_cache:
        gathered = _weight_bytes(workload, sizes) if choice.zero_stage == 3 else 0
        generating = _generating(sizes, workload, workload.generated_rows // choice.dp_size)
        moments.append(moment(earlier, generating, bucket + gathered))
    return max(moments, key=sum)


def host_bytes(sizes: ShardSizes, workload: Workload, choice: Choice) -> float:
    """Returns the bytes that one rank keeps on the host."""
    states = 0 if choice.offload == "none" else (_state_bytes(workload) + _FP32 + workload.value_bytes) * sizes.trained
    weights = _weight_bytes(workload, sizes, *sizes.frozen) if choice.offload == "all" else 0
    return _PROCESS + (states + weights) / choice.dp_size + offloaded_bytes(sizes, workload, choice)


def save_buffer_bytes(sizes: ShardSizes, workload: Workload, choice: Choice, ranks: int) -> float:
    """Returns the bytes in which a node's `ranks` hold a checkpoint, on the node that also has the whole weights."""
    if not workload.async_save:
        return 0
    states = ranks * _state_bytes(workload) * sizes.trained / choice.dp_size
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


def _state_bytes(workload: Workload) -> float:
    """Returns the bytes of a trained weight's master copy and its moments."""
    return _FP32 + workload.optimizer.state_bytes


def _in_tower(sizes: ShardSizes, workload: Workload, choice: Choice) -> Activations:
    """Returns the vision tower's activations. A frozen one keeps none."""
    if sizes.tower is None or not (workload.patches and sizes.tower.trained):
        return Activations()
    return _activations(sizes.tower, replace(workload, seq_len=workload.patches), choice)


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
        prefetched = ZERO3_DEFAULTS["stage3_max_live_parameters"] + sizes.largest
        running = bucket + size * max(prefetched, *(layer.gathered_at_once for layer in sizes.layers))
        copies = _FP32 + size if choice.offload == "none" else _FP32
        return (
            running,
            running + size * min(sizes.largest, sizes.trained),
            bucket + copies * min(own, _SUB_GROUP),
        )
    bucket, stepping = size * DEFAULTS["zero_optimization"]["reduce_bucket_size"], _FP32 * min(own, SLICE_ELEMENTS)
    if choice.offload == "none" and not workload.optimizer.is_sliced:  # the gradients in fp32, and a result as large
        stepping = 2 * _FP32 * own
    if choice.holds_full_gradients:
        reducing = bucket if choice.scatters_gradients(workload.optimizer) else bucket + size * own
        return 0, reducing if choice.dp_size > 1 else 0, stepping
    return bucket, bucket + size * min(sizes.largest, sizes.trained), stepping


def _other_forms(sizes: ShardSizes, workload: Workload, choice: Choice) -> float:
    """Returns the weights' casts to FP8, by rows and by columns, and a layer's 4-bit weights when they are expanded."""
    casts = 2 * sizes.in_fp8 / (len(sizes.layers) if choice.zero_stage == 3 else 1)
    return casts + workload.value_bytes * sizes.packed / len(sizes.layers)


def _activations(sizes: ShardSizes, workload: Workload, choice: Choice) -> Activations:
    token_bytes: float = workload.value_bytes * choice.micro_batch * workload.seq_len
    by_layer = [layer_bytes(layer, workload, choice) for layer in sizes.layers]
    # `passing` has the gradients of the full inputs, which a replay keeps too.
    inner = max(
        (each.kept - each.spared) / 2 + _SCORE_GRADIENTS * each.eager_heads * workload.seq_len for each in sizes.layers
    )
    in_use = token_bytes * (inner + max(layer.passing for layer in sizes.layers))
    at_loss = token_bytes * _AT_LOSS * sizes.layers[-1].width
    if not choice.checkpointing:
        return Activations(sum(by_layer), at_loss, in_use)
    tokens = choice.micro_batch * workload.seq_len
    if all(layer.goes_in_pieces(tokens, choice) for layer in sizes.layers):
        in_use = token_bytes * max(_in_pieces(layer, workload, choice) for layer in sizes.layers)
        at_loss /= choice.tp_size
    else:
        in_use += max(by_layer)
    checkpoints = [_checkpoint_bytes(layer, workload, choice) for layer in sizes.layers]
    if choice.offload_activations:  # those of the layer that is replayed, and of the next
        return Activations(0, at_loss, in_use + sum(checkpoints[-2:]))
    return Activations(sum(checkpoints), at_loss, in_use)


def _in_pieces(layer: Layer, workload: Workload, choice: Choice) -> float:
    """Returns the values for each token that a layer of a long row needs from its replay until its gradients."""
    length = -(-choice.micro_batch * workload.seq_len // choice.tp_size)
    share = piece_length(length, layer.width, choice.tp_size) / length
    replayed = sum(each.columns for each in layer.ends if each.is_fused_mlp)  # once more, for each piece
    kept = layer.kept - layer.spared - layer.remade - replayed + layer.kept_by_position(workload.seq_len)
    of_a_piece = 3 * share * (layer.width + replayed)
    return kept + max(_ATTENTION_GRADIENTS * layer.attention_width, of_a_piece + layer.copied)
