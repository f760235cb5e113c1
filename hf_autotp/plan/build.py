"""From a model to its plan: the layout of each split layer, and the blocks that those layers form."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from hf_autotp.plan.families import find_backbone
from hf_autotp.plan.heads import Heads, split_heads
from hf_autotp.plan.layout import Layout, even_spans
from hf_autotp.plan.obstacles import require_plain, require_unobserved, require_unshared

_MATMUL_ALIGNMENT = 8  # tensor cores fall back to slow kernels on other widths
_SMALLEST_ALIGNED_SHARD = 256  # below this, even shares matter more than speed


@dataclass(frozen=True)
class Block:
    """An attention or MLP module: column-split layers read its input, and one row-split layer writes its output."""

    name: str
    columns: tuple[str, ...]
    row: str
    is_attention: bool = False


@dataclass(frozen=True)
class Plan:
    """Modules are given by their names in the model."""

    backbone: str
    layers: dict[str, tuple[Block, ...]]
    heads: Heads
    final_norm: str
    embedding: str
    head: str | None
    layouts: dict[str, Layout]  # of each split module's weight


def build_plan(model: nn.Module, tp_size: int) -> Plan:
    """Plan the split of `model`, or raise with the reason why it has none. The model is left as it is."""
    backbone = find_backbone(model)
    names: dict[Any, str] = {module: name for name, module in model.named_modules()}
    stack: Any = model.get_submodule(backbone)
    heads = split_heads(stack.config.num_attention_heads, stack.config.num_key_value_heads, tp_size)
    layouts: dict[str, Layout] = {}

    def split(module: nn.Module, layout: Layout, kind: type[nn.Module] = nn.Linear) -> str:
        require_plain(model, names[module], kind)
        layouts[names[module]] = layout
        return names[module]

    def attention_block(attention: Any) -> Block:
        query, key_value = heads.query.scaled(attention.head_dim), heads.key_value.scaled(attention.head_dim)
        columns = split(attention.q_proj, query), split(attention.k_proj, key_value), split(attention.v_proj, key_value)
        return Block(names[attention], columns, split(attention.o_proj, query.along(1)), is_attention=True)

    def mlp_block(mlp: Any) -> Block:
        features = _split_features(mlp.gate_proj.out_features, tp_size, "MLP features")
        columns = split(mlp.gate_proj, features), split(mlp.up_proj, features)
        return Block(names[mlp], columns, split(mlp.down_proj, features.along(1)))

    def vocabulary_layer(module: Any, kind: type[nn.Module]) -> str:
        return split(module, _split_features(len(module.weight), tp_size, "tokens"), kind)

    head = getattr(model, "lm_head", None)
    plan = Plan(
        backbone=backbone,
        layers={names[layer]: (attention_block(layer.self_attn), mlp_block(layer.mlp)) for layer in stack.layers},
        heads=heads,
        final_norm=names[stack.norm],
        embedding=vocabulary_layer(stack.embed_tokens, nn.Embedding),
        head=None if head is None else vocabulary_layer(head, nn.Linear),
        layouts=layouts,
    )
    require_unshared(model, may_tie=filter(None, (plan.embedding, plan.head)), split=layouts)
    require_unobserved(model, [*plan.layers, plan.final_norm])
    return plan


def _split_features(total: int, tp_size: int, what: str) -> Layout:
    if total < tp_size:
        raise ValueError(f"autotp_size={tp_size} is more than the model's {total} {what}. Use a smaller autotp_size.")
    can_align = total % _MATMUL_ALIGNMENT == 0 and total >= _SMALLEST_ALIGNED_SHARD * tp_size
    unit = _MATMUL_ALIGNMENT if can_align else 1
    return Layout(0, even_spans(total // unit, tp_size)).scaled(unit)
