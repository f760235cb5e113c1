"""Counts what each layer costs one rank for one token. Memory is in 16-bit values, so an fp32 one counts twice."""

from collections.abc import Iterator, Mapping
from functools import singledispatch
from math import inf
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from hf_autotp._upstream import shape_of
from hf_autotp.parallel.matmul.pieces import Sizes, is_long_row
from hf_autotp.planner.terms import Choice
from hf_autotp.sharding.capabilities import Capabilities
from hf_autotp.sharding.formulas import Formula, RopeFormula
from hf_autotp.sharding.model_configs import experts_per_token, text_config_of
from hf_autotp.sharding.parts import (
    Attention,
    Block,
    Experts,
    Gathered,
    GroupedLinear,
    Member,
    Mixer,
    Mlp,
    Part,
    Replicated,
)
from hf_autotp.sharding.peft import is_lora, layers_behind
from hf_autotp.sharding.plan import Plan
from hf_autotp.sharding.stacks import Stack
from hf_autotp.sharding.survey import features_of, is_linear

_UNFUSED_NORM = 3  # copies of its input that it keeps: one in fp32, and one normalised
_UNFUSED_ACTIVATIONS = {"NewGELUActivation": 3, "FastGELUActivation": 5, "QuickGELUActivation": 1}  # further copies
_EAGER_SCORES, _SCORES_WITH_SINKS = 3, 1  # the softmax in fp32 and its cast; with sinks, it is in 16 bits
_SCAN = 44  # copies of a mixer's features that its scan keeps in fp32 without a kernel, as measured on the delta rule
_IMBALANCE = 1.25  # assumed: the routed rows of the fullest rank with dealt experts, over the mean
_MATRICES_AT_ONCE = 3  # a gated MLP's
_KEPT_BY_DROPOUT = 1.5  # the mask and the result


class Ends(NamedTuple):
    """The matmuls next to a block's collectives, by a rank's features."""

    columns: int
    row: int
    adapters: int  # the sum of their ranks
    is_fused_mlp: bool  # whose gather may go in pieces, since only its columns read the result


class Layer(NamedTuple):
    width: int  # of the hidden states
    token_part: float  # that a rank holds of them between blocks
    blocks: int  # each of which has collectives at its ends
    deals_experts: bool
    scanned: int  # features, by a mixer
    unsent: float  # the share of one block's traffic that dealt experts save
    kept: float  # for backward
    spared: float  # what fused blocks and the second gather save of that, where they apply
    gathered: float  # the other ranks' tokens among those, which a frozen layer never keeps
    remade: float  # the norms' outputs among the rest, which backward makes again if they are large
    passing: float  # gradients of the block's full input and output, and the experts' copies of their tokens
    scores: float  # kept for each position that the token attends to
    eager_heads: int  # whose scores those are
    window: float  # from this length on, SDPA keeps a mask, with one more value for each position
    attention_width: int
    cached: int  # keys and values, while the model generates
    multiplied: float  # weights
    gathered_at_once: float  # of its weights, under ZeRO-3
    adapted: float  # a rank's features of the blocks that have adapters
    dropped: float  # values that their dropout masks
    ends: list[Ends]  # of the blocks that can hide their collectives
    copied: float  # the part of `passing` that is the experts'
    allows_pieces: bool  # since only its blocks' columns read their inputs

    def goes_in_pieces(self, tokens: int, choice: Choice) -> bool:
        """Tells whether it works as in `parallel/matmul/long_rows.py`."""
        return self.allows_pieces and choice.checkpointing and choice.zero_stage < 3 and is_long_row(tokens, self.width)

    def keeps_inputs(self, tokens: int, choice: Choice) -> bool:
        """Tells whether backward finds the blocks' full inputs kept, and so does not gather them again."""
        if choice.checkpointing or choice.zero_stage == 3 or not self.ends:
            return True
        features = sum(each.columns + each.row for each in self.ends) // len(self.ends)
        return Sizes(tokens // choice.tp_size, self.width, features, choice.tp_size).suits_keeping

    def is_masked(self, seq_len: int) -> bool:
        """Tells whether attention computes all scores, and does not skip those that a causal mask would hide."""
        return self.eager_heads > 0 or seq_len >= self.window

    def kept_by_position(self, seq_len: int) -> float:
        return (self.scores + (seq_len >= self.window)) * seq_len


class Cost(NamedTuple):
    """The memory, work and traffic that one part adds to its layer."""

    kept: float = 0
    spared: float = 0
    blocks: int = 0
    copied: float = 0  # for the pairs of a token and an expert, while their gradients are computed
    unsent: float = 0
    eager_heads: int = 0
    scores: float = 0
    attention_width: int = 0
    cached: int = 0
    scanned: int = 0
    idle_weights: float = 0  # that a token is not multiplied by
    adapted: float = 0
    dropped: float = 0


class Setting(NamedTuple):
    """The facts that a part's cost depends on, beside the part."""

    config: PreTrainedConfig
    capabilities: Capabilities
    tp_size: int
    width: int
    sizes: Mapping[Tensor, float]  # of the rank's shards of the weights
    fusions: Mapping[nn.Module, Formula]

    @property
    def token_part(self) -> float:
        return 1 / self.tp_size if self.capabilities.sequence_parallel else 1


def describe_layers(stack: Stack, sizes: Mapping[Tensor, float], plan: Plan) -> Iterator[Layer]:
    """Yields the cost of each layer of a stack. `sizes` are those of the rank's shards of the weights."""
    config, width = text_config_of(stack.model.config), _width_of(stack)
    setting = Setting(config, stack.capabilities, plan.tp_size, width, sizes, plan.fusions)
    for layer in stack.layers:
        inside = set(layer.modules())
        parts = [part for part in stack.parts if part.module in inside]
        costs = [Cost(), *(cost_of(part, setting) for part in parts)]
        total = Cost(*map(sum, zip(*costs, strict=True)))
        # Norms, routers and the layers of a replicated mixer, say.
        outside_blocks = inside.difference(*(part.module.modules() for part in parts if isinstance(part, Block)))
        outside = sum(_kept_by_norm(module, setting) for module in outside_blocks)
        outside += sum(2 * features_of(module, dim=0) for module in outside_blocks if is_linear(module))
        kept, ends = total.kept + outside * setting.token_part, _ends_of(parts, setting)
        weights = sorted(sizes[weight] for weight in layer.parameters())
        yield Layer(
            width,
            setting.token_part,
            total.blocks,
            any(isinstance(part, Experts) and part.owned is not None for part in parts),
            total.scanned,
            total.unsent,
            kept,
            total.spared,
            gathered=width * (1 - setting.token_part) * len(ends) if _is_trained(parts) else 0,
            remade=width * setting.token_part * len(ends) if _has_norms_before_blocks(layer, setting) else 0,
            passing=2 * width + total.copied,
            scores=total.scores,
            eager_heads=total.eager_heads,
            window=_window_of(parts) if config._attn_implementation == "sdpa" else inf,
            attention_width=total.attention_width,
            cached=total.cached,
            multiplied=sum(weights) - total.idle_weights,
            gathered_at_once=sum(weights[-_MATRICES_AT_ONCE:]),
            adapted=total.adapted,
            dropped=total.dropped,
            ends=ends,
            copied=total.copied,
            allows_pieces=bool(ends) and not any(part.has_other_readers for part in parts if isinstance(part, Block)),
        )


def _ends_of(parts: list[Part], setting: Setting) -> list[Ends]:
    if setting.token_part == 1:
        return []
    blocks = (part for part in parts if isinstance(part, Block))
    return [
        Ends(
            _column_outputs(block),
            _row_inputs(block),
            _adapter_ranks(block),
            isinstance(block, Mlp) and block.module in setting.fusions,
        )
        for block in blocks
    ]


def _adapter_ranks(block: Block) -> int:
    slots: list[Any] = [*block.columns, block.row]
    return sum(slot.r.get(name, 0) for slot in filter(is_lora, slots) for name in slot.active_adapters)


def _is_trained(parts: list[Part]) -> bool:
    """Tells whether the blocks' own weights are trained, and not only adapters."""
    rows = (layers_behind(part.row, 1)[0] for part in parts if isinstance(part, Block))
    return any(row.weight.requires_grad for row in rows)


def _has_norms_before_blocks(layer: nn.Module, setting: Setting) -> bool:
    return getattr(layer, "input_layernorm", None) in setting.fusions


@singledispatch
def cost_of(part: Part, setting: Setting) -> Cost:
    """Returns what one part of a layer costs a rank for a token."""
    raise NotImplementedError(f"No function gives the cost of a {type(part).__name__}.")


@cost_of.register
def _cost_of_attention(block: Attention, setting: Setting) -> Cost:
    projections, output = _column_outputs(block), _row_inputs(block)
    kept: float = projections + output
    is_merged = setting.tp_size > 1 or len(block.columns) == 1
    rope = setting.fusions.get(block.module)
    rotates_in_place = isinstance(rope, RopeFormula) and rope.reads_projections
    if setting.token_part == 1 and any(map(is_lora, block.columns)):
        rotates_in_place = False
    if any(_is_norm(member) and member not in setting.fusions for member in block.replicated):
        kept += _UNFUSED_NORM * (projections + output) / 2  # of the queries and keys
    keeps_unrotated = (is_merged and not rotates_in_place) or hasattr(block.module, "q_norm")
    if keeps_unrotated and getattr(setting.config, "rope_parameters", None):
        # A norm keeps the queries and keys from before RoPE. So do the values, if all are one merged projection.
        kept += (projections + output) / 2
    cost = _cost_of_block(block, setting, kept)
    heads = max(block.heads.query.sizes) if setting.config._attn_implementation == "eager" else 0
    scores = heads * (_SCORES_WITH_SINKS if hasattr(block.module, "sinks") else _EAGER_SCORES)
    return cost._replace(eager_heads=heads, scores=scores, attention_width=output, cached=projections - output)


@cost_of.register
def _cost_of_mlp(block: Mlp, setting: Setting) -> Cost:
    columns, features = _column_outputs(block), _row_inputs(block)
    further = sum(_UNFUSED_ACTIVATIONS.get(type(module).__name__, 0) for module in block.module.modules())
    kept = columns + features * (1 + further)
    if block.module in setting.fusions:
        return _cost_of_block(block, setting, kept, spared=features)
    is_gated = columns > features
    return _cost_of_block(block, setting, kept + features if is_gated else kept)


@cost_of.register
def _cost_of_mixer(mixer: Mixer, setting: Setting) -> Cost:
    columns, features = _column_outputs(mixer), _row_inputs(mixer)
    kept = 2 * columns + features  # the convolution keeps about as much as the projections give
    scanned = features if hasattr(mixer.module, "A_log") else 0
    return _cost_of_block(mixer, setting, kept + _SCAN * scanned)._replace(scanned=scanned)


@cost_of.register
def _cost_of_experts(experts: Experts, setting: Setting) -> Cost:
    chosen, width = _experts_per_token(setting.config), setting.width
    idle = sum(setting.sizes[weight] * (1 - chosen / experts.count) for weight in experts.module.parameters())
    share = 1 if experts.owned is None else max(experts.owned.sizes) / experts.count
    # Of the tokens, a rank gets those that have an expert there.
    reached = 1 - (1 - share) ** chosen if setting.token_part < 1 else 1
    pairs = chosen * (share if experts.owned is None else min(1, _IMBALANCE * share))
    if setting.tp_size > 1 and hasattr(experts.module, "has_gate"):  # as in `parallel/matmul/grouped.py`
        kept, copied = reached * width + 2 * pairs * experts.features, pairs * (width + 2 * experts.features)
    else:
        kept, copied = pairs * (2 * width + 4 * experts.features), 2 * pairs * width
    return Cost(kept, blocks=1, copied=copied, unsent=1 - reached, idle_weights=idle)


@cost_of.register
def _cost_of_other_part(part: Gathered | GroupedLinear | Replicated, setting: Setting) -> Cost:
    """Returns nothing: its linear layers are counted with all others that stand outside the blocks."""
    return Cost()


def _cost_of_block(block: Block, setting: Setting, kept: float, spared: float = 0) -> Cost:
    """Adds the block's input and its adapters to what it costs inside."""
    adapted = _column_outputs(block) + _row_inputs(block) if _adapter_ranks(block) else 0
    dropped = _dropped_inputs(block, setting.token_part)
    if setting.token_part < 1:
        spared += _KEPT_BY_DROPOUT * dropped + setting.width * (1 - setting.token_part)
    return Cost(kept + setting.width + _KEPT_BY_DROPOUT * dropped, spared, blocks=1, adapted=adapted, dropped=dropped)


def _window_of(parts: list[Part]) -> float:
    windows = (getattr(part.module, "sliding_window", None) for part in parts)
    return min((window for window in windows if isinstance(window, int)), default=inf)


def _width_of(stack: Stack) -> int:
    if stack.blocks:
        return features_of(stack.blocks[0].row, dim=0)
    first = next(module for module in stack.layers[0].modules() if isinstance(module, nn.Linear | Conv1D))
    return features_of(first, dim=1)


def _experts_per_token(config: PreTrainedConfig) -> int:
    return experts_per_token(config) or 1


def _column_outputs(block: Block) -> int:
    return sum(max(spec.sizes) for spec in block.columns.values())


def _row_inputs(block: Block) -> int:
    return max(block.features.sizes)


def _dropped_inputs(block: Block, token_part: float) -> float:
    """Counts the values that LoRA's dropout masks, which drops each layer's input on its own."""
    inputs: dict[Any, float] = {slot: features_of(slot, dim=1) * token_part for slot in block.columns}
    inputs[block.row] = _row_inputs(block)
    dropping = (slot for slot in inputs if is_lora(slot) and nn.Dropout in map(type, slot.lora_dropout.values()))
    return sum(inputs[slot] for slot in dropping)


def _is_norm(member: Member) -> bool:
    return type(member).__name__.endswith("Norm") and getattr(member, "weight", None) is not None


def _kept_by_norm(module: Any, setting: Setting) -> float:
    if not _is_norm(module):
        return 0
    is_fused = module in setting.fusions or isinstance(module, nn.LayerNorm | nn.RMSNorm)
    return shape_of(module.weight).numel() * (1 if is_fused else _UNFUSED_NORM)
