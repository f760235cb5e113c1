"""Finds the attention and MLP blocks among a module's children, and plans their sharding."""

from collections.abc import Iterator

from torch import nn

from hf_autotp._upstream import shape_of
from hf_autotp.sharding.attention import is_attention, plan_attention
from hf_autotp.sharding.parts import Block, Candidate, Member, Mlp
from hf_autotp.sharding.spec import ShardSpec
from hf_autotp.sharding.styles import Style
from hf_autotp.sharding.survey import Survey, features_of, is_linear


def find_blocks(module: nn.Module, survey: Survey, tp_size: int, is_layer: bool) -> Iterator[Block]:
    for candidate in _candidates(module, survey, is_layer):
        block: Block | None
        if is_attention(candidate.module):
            block = plan_attention(candidate, survey, tp_size)
        else:
            block = _plan_mlp(candidate, tp_size)
        if block is not None:
            yield block


def _candidates(module: nn.Module, survey: Survey, is_layer: bool) -> Iterator[Candidate]:
    """Finds possible blocks.

    Their layers are the children of one module, except that BERT keeps the row-parallel one in a module beside it.
    """
    groups: list[tuple[nn.Module, list[nn.Module]]] = [(module, [])]
    if isinstance(row := getattr(getattr(module, "output", None), "dense", None), nn.Module):
        groups += [(child, [row]) for name, child in module.named_children() if name in ("self", "intermediate")]
    for owner, outer_rows in groups:
        styles = {slot: survey.style(slot) for slot in filter(is_linear, [*owner.children(), *outer_rows])}
        columns = {slot: style for slot, style in styles.items() if style is Style.COLUMN or style is Style.PACKED}
        rows = [slot for slot, style in styles.items() if style is Style.ROW]
        if not columns or len(rows) != 1 or not survey.is_familiar(owner) or any(map(survey.is_shared, styles)):
            continue
        members: dict[str, Member] = {**dict(owner.named_children()), **dict(owner.named_parameters(recurse=False))}
        others = {name: member for name, member in members.items() if member not in {*columns, *rows}}
        is_declared = all(map(survey.declared_style, columns)) and not any(slot in styles for slot in others.values())
        # BART's MLP is two children of the layer, whose other members stand before and after it.
        yield Candidate(owner, columns, rows[0], {} if is_layer and owner is module else others, is_declared)


def _plan_mlp(candidate: Candidate, tp_size: int) -> Mlp | None:
    """Returns the block sharded by features, or None if something in it may mix them."""
    width = features_of(candidate.row, dim=1)
    if width < tp_size or not (candidate.is_declared or all(map(_is_elementwise, candidate.others.values()))):
        return None
    features, columns = ShardSpec.even(width, tp_size), {}
    for column, style in candidate.columns.items():
        sections, rest = divmod(features_of(column, dim=0), width)
        if rest or (sections > 1 and style is Style.COLUMN and not candidate.is_declared):
            return None
        columns[column] = (
            ShardSpec.packed(*[features] * sections) if style is Style.PACKED else features.scaled(sections)
        )
    return Mlp(candidate.module, columns, candidate.row, features, list(columns), list(candidate.others.values()))


def _is_elementwise(member: Member) -> bool:
    """Tells whether a module is an activation, which may learn a few numbers, or dropout."""
    if not isinstance(member, nn.Module) or "Norm" in type(member).__name__:
        return False
    return all(shape_of(parameter).numel() == 1 for parameter in member.parameters())
