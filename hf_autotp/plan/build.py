"""From a model to its plan: the layout of each split layer, and the blocks that those layers form."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from hf_autotp._upstream import shape_of
from hf_autotp.plan.adapters import is_lora, layers_behind, require_splittable_adapters, without_adapters
from hf_autotp.plan.families import WITHOUT_TP, find_backbone
from hf_autotp.plan.heads import Heads, split_heads
from hf_autotp.plan.layout import Layout, even_spans
from hf_autotp.plan.obstacles import require_plain, require_unobserved, require_unquantised, require_unshared

_MATMUL_ALIGNMENT = 8  # tensor cores fall back to slow kernels on other widths
_SMALLEST_ALIGNED_SHARD = 256  # below this, even shares matter more than speed


@dataclass(frozen=True)
class Block:
    """An attention or MLP module: column-split layers read its input, and row-split layers write its output."""

    name: str
    columns: tuple[str, ...]
    rows: tuple[str, ...]
    always_run: tuple[str, ...]  # those columns that get the block's input, whichever adapter is active
    adapters: tuple[str, ...]  # the LoRA layers around columns
    is_attention: bool = False


@dataclass(frozen=True)
class Plan:
    """Modules are given by their names in the model. PEFT may have added copies of the embedding and the head."""

    backbone: str
    layers: dict[str, tuple[Block, ...]]
    heads: Heads
    final_norm: str
    embeddings: tuple[str, ...]
    lm_heads: tuple[str, ...]
    layouts: dict[str, Layout]  # of each split module's weight


def build_plan(model: nn.Module, tp_size: int) -> Plan:
    """Plan the split of `model`, or raise with the reason why it has none. The model is left as it is."""
    require_unquantised(model, "be split with autotp_size above 1")
    require_splittable_adapters(model)
    stack, family = find_backbone(without_adapters(model))
    names: dict[Any, str] = {module: name for name, module in model.named_modules()}
    query_heads = stack.config.num_attention_heads
    is_fused = len(family.query_key_value) == 1
    heads = split_heads(query_heads, query_heads if is_fused else stack.config.num_key_value_heads, tp_size)
    layouts: dict[str, Layout] = {}

    def split(slot: nn.Module, layout: Layout, kind: type[nn.Module] = nn.Linear) -> tuple[str, ...]:
        layers = tuple(names[layer] for layer in layers_behind(slot, layout.dim))
        for name in layers:
            require_plain(model, name, kind)
            layouts[name] = layout
        return layers

    def block(module: Any, inputs: dict[str, Layout], output: str, features: Layout, is_attention: bool) -> Block:
        slots = {getattr(module, name): layout for name, layout in inputs.items()}
        columns = tuple(name for slot, layout in slots.items() for name in split(slot, layout))
        bases = (names[slot.base_layer if is_lora(slot) else slot] for slot in slots)
        always_run = tuple(name for name in bases if name in columns)
        adapters = tuple(names[slot] for slot in slots if is_lora(slot))
        rows = split(getattr(module, output), features.along(1))
        return Block(names[module], columns, rows, always_run, adapters, is_attention)

    def attention_block(attention: Any) -> Block:
        head_size = _size(getattr(attention, family.attention_output), dim=1) // query_heads
        query, key_value = heads.query.scaled(head_size), heads.key_value.scaled(head_size)
        cuts = [query.scaled(3)] if is_fused else [query, key_value, key_value]
        inputs = dict(zip(family.query_key_value, cuts, strict=True))
        return block(attention, inputs, family.attention_output, query, is_attention=True)

    def mlp_block(mlp: Any) -> Block:
        features = _split_features(_size(getattr(mlp, family.mlp_output), dim=1), tp_size, "MLP features")
        return block(mlp, dict.fromkeys(family.mlp_inputs, features), family.mlp_output, features, is_attention=False)

    def vocabulary_layers(slot: Any, kind: type[nn.Module]) -> tuple[str, ...]:
        if hasattr(slot, "lora_A"):
            raise ValueError(
                f"LoRA on {names[slot]} cannot be split, because that layer is cut by vocabulary. Move it from "
                f"target_modules to modules_to_save. {WITHOUT_TP}"
            )
        return split(slot, _split_features(_size(slot, dim=0), tp_size, "tokens"), kind)

    head = getattr(without_adapters(model), "lm_head", None)
    plan = Plan(
        backbone=names[stack],
        layers={
            names[layer]: (attention_block(getattr(layer, family.attention)), mlp_block(layer.mlp))
            for layer in stack.layers
        },
        heads=heads,
        final_norm=names[getattr(stack, family.final_norm)],
        embeddings=vocabulary_layers(getattr(stack, family.embedding), nn.Embedding),
        lm_heads=() if head is None else vocabulary_layers(head, nn.Linear),
        layouts=layouts,
    )
    require_unshared(model, may_tie=(*plan.embeddings, *plan.lm_heads), split=layouts)
    require_unobserved(model, [*plan.layers, plan.final_norm])
    return plan


def _size(slot: Any, dim: int) -> int:
    return shape_of(layers_behind(slot, dim)[0].weight)[dim]


def _split_features(total: int, tp_size: int, what: str) -> Layout:
    if total < tp_size:
        raise ValueError(f"autotp_size={tp_size} is more than the model's {total} {what}. Use a smaller autotp_size.")
    can_align = total % _MATMUL_ALIGNMENT == 0 and total >= _SMALLEST_ALIGNED_SHARD * tp_size
    unit = _MATMUL_ALIGNMENT if can_align else 1
    return Layout(0, even_spans(total // unit, tp_size)).scaled(unit)
