"""Shards an attention module by heads."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from hf_autotp._upstream import shape_of
from hf_autotp.sharding.capabilities import Extra
from hf_autotp.sharding.formulas import SELECTION_FUNCTION
from hf_autotp.sharding.matching import function_called_by, norm_formula
from hf_autotp.sharding.parts import Attention, Candidate, Indexer, Member, SpreadNorm
from hf_autotp.sharding.spec import Heads, ShardSpec, even_spans, split_heads
from hf_autotp.sharding.styles import Style
from hf_autotp.sharding.survey import Survey, features_of, is_linear

# The usual names of an attention module's attributes.
_QUERY_HEADS = "num_heads", "num_attention_heads", "n_heads", "n_head"
_KEY_VALUE_HEADS = "num_key_value_heads", "num_kv_heads"
_HEAD_SIZE = "v_head_dim", "head_dim", "head_size", "attention_head_size"
_WIDTH = "all_head_size", "dim", "embed_dim", "hidden_size", "inner_dim", "split_size"

_KEY_OR_VALUE = re.compile(r"(k|v|key|value|kv_b|wk|wv)(_proj|_lin)?")
_AFTER_LATENT = "q_b_proj", "kv_b_proj"
_NORM = re.compile(r"(q|k|v|qk|query|key)_(layer)?norm")


def is_attention(module: nn.Module) -> bool:
    return re.search("Attention|Attn|MLA$", type(module).__name__) is not None and "Layer" not in type(module).__name__


def plan_attention(candidate: Candidate, survey: Survey, tp_size: int) -> Attention | None:
    """Returns the block sharded by heads, or None if something in it may mix them."""
    width = features_of(candidate.row, dim=1)
    if (counts := _count_heads(candidate.module, width)) is None:
        return None
    heads = split_heads(*counts, tp_size)
    features = heads.query.scaled(width // heads.query.total)
    settings = _settings(candidate.module, heads, features)
    block = Attention(
        candidate.module, {}, candidate.row, features, [], list(candidate.others.values()), heads, settings
    )
    for column, style in candidate.columns.items():
        name = survey.names[column].rpartition(".")[2]
        is_fused = len(candidate.columns) == 1 and name != "q_proj"  # which reads an earlier layer's keys and values
        spec = _fused(heads, style, column, width) if is_fused else _single(heads, name, column)
        if spec is None:
            return None
        if is_fused and spec.has_duplicates:  # ZeRO's gradient norm counts a weight whole, or not at all
            block.regrouped[column], spec = spec, ShardSpec.even(spec.total, tp_size)
        block.columns[column] = spec
        if name not in _AFTER_LATENT:
            block.entries.append(column)
    are_known = [_admit(block, name, member, survey) for name, member in candidate.others.items()]
    return block if candidate.is_declared or all(are_known) else None


def _count_heads(attention: nn.Module, width: int) -> tuple[int, int] | None:
    head_size = _first_number(attention, _HEAD_SIZE)
    query = _first_number(attention, _QUERY_HEADS)
    if head_size and not query:
        query = width // head_size
    if not query or width % query:
        return None
    readers = _first_number(attention, ["num_key_value_groups"])
    key_value = query // readers if readers else _first_number(attention, _KEY_VALUE_HEADS) or query
    return (query, key_value) if key_value and query % key_value == 0 else None


def _first_number(module: nn.Module, names: Iterable[str]) -> int | None:
    return next((value for name in names if isinstance(value := getattr(module, name, None), int)), None)


def _settings(attention: nn.Module, heads: Heads, features: ShardSpec) -> dict[str, tuple[int, ...]]:
    named = (_QUERY_HEADS, heads.query), (_KEY_VALUE_HEADS, heads.key_value), (_WIDTH, features)
    sizes = {name: each.sizes for names, each in named for name in names if vars(attention).get(name) == each.total}
    if hasattr(attention, "num_key_value_groups"):
        sizes["num_key_value_groups"] = tuple(map(heads.queries_per_key_value, range(len(features.sizes))))
    return sizes


def _single(heads: Heads, name: str, column: nn.Module) -> ShardSpec | None:
    own = heads.key_value if _KEY_OR_VALUE.fullmatch(name) else heads.query
    per_head, rest = divmod(features_of(column, dim=0), own.total)
    return None if rest else own.scaled(per_head)


def _fused(heads: Heads, style: Style, column: nn.Module, width: int) -> ShardSpec | None:
    spec = ShardSpec.packed(heads.query, heads.key_value, heads.key_value) if style is Style.PACKED else heads.grouped()
    spec = spec.scaled(width // heads.query.total)
    return spec if spec.total == features_of(column, dim=0) else None


def _admit(block: Attention, name: str, member: Member, survey: Survey) -> bool:
    """Notes how a further member meets the heads, and tells whether that is known."""
    heads = block.heads
    if name == "sinks" or (name == "relative_attention_bias" and type(member) is nn.Embedding):
        block.head_tables.append(name)
        table: Any = getattr(member, "weight", member)
        return shape_of(table)[-1] == heads.query.total
    if not isinstance(member, nn.Module):
        return False
    if (style := survey.style(member)) is Style.LATENT:
        if is_linear(member):
            block.entries.append(member)
        return True
    if name == "indexer":  # which chooses the same keys for all heads
        block.indexer = _plan_indexer(member, len(heads.query.sizes))
        return Extra.FURTHER_SHARDS in survey.extras
    shapes = {tuple(shape_of(parameter)) for parameter in member.parameters()}
    if not _NORM.fullmatch(name):
        return style is Style.BY_HEAD or not (shapes or "Norm" in type(member).__name__)
    head_size = _first_number(block.module, _HEAD_SIZE[1:]) or block.features.total // heads.query.total
    across = (heads.query if name[0] == "q" else heads.key_value).scaled(head_size)
    if shapes == {(across.total,)} and across.total != head_size:
        block.spread_norms.append(SpreadNorm(member, across, norm_formula(member, survey.core)))
        return True
    return shapes <= {(head_size,)} and not isinstance(member, nn.ModuleList)


def _plan_indexer(indexer: Any, tp_size: int) -> Indexer | None:
    """Returns an indexer sharded by heads, or None if it is to stay replicated."""
    count, size = _first_number(indexer, ["n_heads"]), _first_number(indexer, ["head_dim"])
    # It may scale its scores by its number of heads, which changes no choice if that is the same on all ranks.
    if not (count and size) or count % tp_size or function_called_by(indexer, SELECTION_FUNCTION) is None:
        return None
    heads = ShardSpec.of(even_spans(count, tp_size))
    layers = {name: child for name, child in indexer.named_children() if is_linear(child)}
    if "forward" in vars(indexer) or layers.keys() != {"wq_b", "wk", "weights_proj"}:
        return None
    columns = {layers["wq_b"]: heads.scaled(size), layers["weights_proj"]: heads}
    fits = all(features_of(layer, dim=0) == spec.total for layer, spec in columns.items())
    return Indexer(indexer, heads, columns) if fits else None
