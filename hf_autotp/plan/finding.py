"""Finds the attention and MLP blocks among a module's children."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from hf_autotp.plan.attention import is_attention, plan_attention
from hf_autotp.plan.blocks import Block, Parts
from hf_autotp.plan.mlp import plan_mlp
from hf_autotp.plan.styles import Style
from hf_autotp.plan.survey import Survey, is_linear


def find_blocks(module: nn.Module, survey: Survey, tp_size: int, is_layer: bool) -> Iterator[Block]:
    for parts in _candidates(module, survey, is_layer):
        block = plan_attention(parts, survey, tp_size) if is_attention(parts.owner) else plan_mlp(parts, tp_size)
        if block is not None:
            yield block


def _candidates(module: Any, survey: Survey, is_layer: bool) -> Iterator[Parts]:
    """A block's layers are the children of one module, except that BERT keeps the row in a module beside it."""
    groups: list[tuple[Any, list[nn.Module]]] = [(module, [])]
    if isinstance(row := getattr(getattr(module, "output", None), "dense", None), nn.Module):
        groups += [(child, [row]) for name, child in module.named_children() if name in ("self", "intermediate")]
    for owner, outer_rows in groups:
        styles = {slot: survey.style(slot) for slot in filter(is_linear, [*owner.children(), *outer_rows])}
        columns: Any = {slot: style for slot, style in styles.items() if style in (Style.COLUMN, Style.PACKED)}
        rows = [slot for slot, style in styles.items() if style is Style.ROW]
        if not columns or len(rows) != 1 or not survey.is_familiar(owner) or any(map(survey.is_shared, styles)):
            continue
        members = {**dict(owner.named_children()), **dict(owner.named_parameters(recurse=False))}
        others = {name: member for name, member in members.items() if member not in {*columns, *rows}}
        is_declared = all(map(survey.declared_style, columns)) and not any(slot in styles for slot in others.values())
        # BART's MLP is two children of the layer, whose other members stand before and after it.
        yield Parts(owner, columns, rows[0], {} if is_layer and owner is module else others, is_declared)
