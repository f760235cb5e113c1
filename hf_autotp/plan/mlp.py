"""Splits an MLP by features."""

from typing import Any

from torch import nn

from hf_autotp._upstream import shape_of
from hf_autotp.plan.blocks import Block, Parts
from hf_autotp.plan.layout import Layout
from hf_autotp.plan.styles import Style
from hf_autotp.plan.survey import features_of


def plan_mlp(parts: Parts, tp_size: int) -> Block | None:
    """None if something in it may mix the features."""
    width = features_of(parts.row, dim=1)
    if width < tp_size or not (parts.is_declared or all(map(_is_elementwise, parts.others.values()))):
        return None
    features, columns = Layout.even(width, tp_size), {}
    for column, style in parts.columns.items():
        sections, rest = divmod(features_of(column, dim=0), width)
        if rest or (sections > 1 and style is Style.COLUMN and not parts.is_declared):
            return None
        columns[column] = Layout.packed(*[features] * sections) if style is Style.PACKED else features.scaled(sections)
    return Block(parts.owner, columns, parts.row, features, list(columns), list(parts.others.values()))


def _is_elementwise(member: Any) -> bool:
    """An activation, which may learn a few numbers, or dropout."""
    if not isinstance(member, nn.Module) or "Norm" in type(member).__name__:
        return False
    return all(shape_of(parameter).numel() == 1 for parameter in member.parameters())
