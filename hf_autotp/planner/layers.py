"""What each layer costs one rank for one token. Memory is counted in 16-bit values, so an fp32 one counts twice."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from hf_autotp._upstream import shape_of
from hf_autotp.sharding.experts import Experts
from hf_autotp.sharding.families import family_of
from hf_autotp.sharding.model_configs import text_config_of
from hf_autotp.sharding.parts import Block
from hf_autotp.sharding.peft import is_lora
from hf_autotp.sharding.plan import Stack
from hf_autotp.sharding.spec import ShardSpec
from hf_autotp.sharding.survey import features_of, is_linear

_UNFUSED_NORM = 3  # copies of its input that it keeps: one in fp32, and one normalised
_UNFUSED_ACTIVATIONS = {"NewGELUActivation": 3, "FastGELUActivation": 5, "QuickGELUActivation": 1}  # further copies
_EAGER_SCORES = 3  # the softmax in fp32, and its cast
_DROPPED = 1.5  # the mask and the result


class Layer(NamedTuple):
    width: int  # of the hidden states
    token_part: float  # that a rank holds of them between blocks
    blocks: int  # each of which has collectives at its ends
    mixtures: int  # among those
    kept: float  # for backward
    spared: float  # what the fused MLP and the second gather save of that, where they apply
    passing: float  # gradients of the block's whole input and output, and the experts' outputs in fp32
    scores: float  # kept for each position that the token attends to
    attention_width: int
    multiplied: float  # weights


def part_of(spec: ShardSpec | None) -> float:
    return 1 if spec is None else max(spec.sizes) / spec.total


def describe_layers(stack: Stack, sizes: Mapping[Tensor, float], tp_size: int) -> Iterator[Layer]:
    """`sizes` are those of the rank's parts of the weights."""
    config = text_config_of(stack.model.config)
    width, chosen = _width_of(stack), _experts_per_token(config)
    token_part = 1 / tp_size if stack.sequence_parallel else 1
    has_fused_ops = tp_size > 1 and family_of(stack.model).fused_ops
    for layer in stack.layers:
        inside = set(layer.modules())
        blocks = [block for block in stack.blocks if block.owner in inside]
        mixtures = [experts for experts in stack.experts if experts.module in inside]
        outside = inside.difference(*(block.owner.modules() for block in blocks))  # a state-space mixer, say
        attention = [block for block in blocks if block.heads is not None]
        mlps = [block for block in blocks if block.heads is None]

        kept = sum(_kept_by_attention(block, config, tp_size, has_fused_ops) for block in attention)
        kept += sum(_kept_by_mlp(block, has_fused_ops) for block in mlps)
        kept += sum(width + _kept_by_dropout(block, token_part) for block in blocks)
        kept += sum(chosen * _kept_by_expert(experts, width) for experts in mixtures)
        kept += sum(_kept_by_norm(module, has_fused_ops) for module in inside) * token_part
        kept += sum(2 * features_of(module, dim=0) for module in outside if is_linear(module))
        spared = len(blocks) * width * (1 - token_part) + sum(_row_inputs(block) for block in mlps if has_fused_ops)

        heads = sum(max(block.heads.query.sizes) for block in attention if block.heads)
        idle = sum(sizes[w] * (1 - chosen / shape_of(w)[0]) for each in mixtures for w in each.module.parameters())
        yield Layer(
            width,
            token_part,
            len(blocks) + len(mixtures),
            len(mixtures),
            kept,
            spared,
            passing=2 * width * (1 + chosen * bool(mixtures)),
            scores=_EAGER_SCORES * heads if config._attn_implementation == "eager" else 0,
            attention_width=sum(map(_row_inputs, attention)),
            multiplied=sum(sizes[weight] for weight in layer.parameters()) - idle,
        )


def _width_of(stack: Stack) -> int:
    if stack.blocks:
        return features_of(stack.blocks[0].row, dim=0)
    return features_of(next(filter(is_linear, stack.layers[0].modules())), dim=1)


def _experts_per_token(config: Any) -> int:
    return getattr(config, "num_experts_per_tok", None) or 1


def _column_outputs(block: Block) -> int:
    return sum(max(spec.sizes) for spec in block.columns.values())


def _row_inputs(block: Block) -> int:
    return max(block.features.sizes)


def _kept_by_attention(block: Block, config: Any, tp_size: int, has_fused_ops: bool) -> float:
    """The values keep a merged projection alive, and with it the queries and keys from before they were rotated."""
    projections, output = _column_outputs(block), _row_inputs(block)
    is_merged = tp_size > 1 or len(block.columns) == 1
    is_in_place = has_fused_ops and not hasattr(block.owner, "q_norm") and not any(map(is_lora, block.columns))
    has_duplicates = is_merged and not is_in_place and bool(getattr(config, "rope_parameters", None))
    return projections + has_duplicates * (projections + output) / 2 + output


def _kept_by_mlp(block: Block, has_fused_ops: bool) -> float:
    is_gated = _column_outputs(block) > _row_inputs(block)
    further = sum(_UNFUSED_ACTIVATIONS.get(type(module).__name__, 0) for module in block.owner.modules())
    return _column_outputs(block) + _row_inputs(block) * (1 + (is_gated and not has_fused_ops) + further)


def _kept_by_expert(experts: Experts, width: int) -> float:
    """Its input and its output are whole on every rank."""
    return 2 * width + 4 * max(experts.specs["down_proj"].sizes)


def _kept_by_dropout(block: Block, token_part: float) -> float:
    """LoRA drops each layer's input on its own."""
    inputs: dict[Any, float] = {slot: features_of(slot, dim=1) * token_part for slot in block.columns}
    inputs[block.row] = _row_inputs(block)
    dropping = (slot for slot in inputs if is_lora(slot) and nn.Dropout in map(type, slot.lora_dropout.values()))
    return _DROPPED * sum(inputs[slot] for slot in dropping)


def _kept_by_norm(module: Any, has_fused_ops: bool) -> float:
    if not type(module).__name__.endswith("Norm") or getattr(module, "weight", None) is None:
        return 0
    is_fused = has_fused_ops or isinstance(module, nn.LayerNorm | nn.RMSNorm)
    return shape_of(module.weight).numel() * (1 if is_fused else _UNFUSED_NORM)
