"""Carries out a plan: converts the layers, adds the boundaries, and completes the copied weights' gradients."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from deepspeed.checkpoint.constants import UNIVERSAL_CHECKPOINT_INFO
from deepspeed.module_inject.layers import collect_autotp_universal_checkpoint_info
from torch import Tensor, nn

from hf_autotp.mesh import Group
from hf_autotp.parallel.attention import keep_own_heads
from hf_autotp.parallel.experts import SplitExperts
from hf_autotp.parallel.gradients import sum_gradients_over
from hf_autotp.parallel.layer import splits_of
from hf_autotp.parallel.lean_ops import drop_default_hub_kernels, use_lean_ops
from hf_autotp.parallel.linear import ColumnLinear, GatheredLinear, RowLinear
from hf_autotp.parallel.masks import PlainRows
from hf_autotp.parallel.region import Region
from hf_autotp.parallel.sequence import SequenceBoundary
from hf_autotp.parallel.stack import StackBoundary
from hf_autotp.parallel.token_adapters import hand_over_rows
from hf_autotp.parallel.vocabulary import SplitEmbedding, SplitHead, refuse_bypass
from hf_autotp.plan.adapters import is_token_adapter, without_adapters
from hf_autotp.plan.build import Plan, Stack
from hf_autotp.plan.families import family_of


def split_model(model: Any, plan: Plan, group: Group) -> None:
    """The split parameters are left with their shards' shapes, but not their values."""
    model.autotp_remarks = plan.remarks()
    for layer, layout in plan.vocabulary.items():
        (SplitEmbedding if isinstance(layer, nn.Embedding) else SplitHead).cut(layer, layout, group)
    if heads := [layer for layer in plan.vocabulary if isinstance(layer, SplitHead)]:
        model.register_forward_hook(partial(refuse_bypass, heads))
    for adapter in filter(is_token_adapter, model.modules()):
        hand_over_rows(adapter)
    drop_default_hub_kernels(without_adapters(model))
    for stack in plan.stacks:
        use_lean_ops(stack.model)
        _split_stack(stack, group)
        if family_of(stack.model).has_llamas_ops:
            PlainRows(stack.model)

    split, on_shards = splits_of(model), {weight for stack in plan.stacks for weight in _used_on_shards(stack)}
    for parameter in model.parameters():
        if parameter in on_shards and parameter not in split:
            sum_gradients_over(group, parameter)
        elif parameter not in split and not plan.is_proven:
            # Each rank has the whole gradient, but a GPU's kernels need not round alike, and the copies would drift.
            sum_gradients_over(group, parameter, divisor=group.size)

    model.ds_autotp_parsed = True  # or the engine would split the shards again
    setattr(model, UNIVERSAL_CHECKPOINT_INFO, collect_autotp_universal_checkpoint_info(model))


def _split_stack(stack: Stack, group: Group) -> None:
    for layer, layout in stack.layouts().items():
        kind = GatheredLinear if layer in stack.gathered else RowLinear if layout.dim else ColumnLinear
        kind.cut(layer, layout, group)
    for experts in stack.experts:
        SplitExperts.convert(experts.module, experts.layouts, group).add_boundary(stack.splits_tokens)
    for block in stack.blocks:
        if block.heads is not None:
            keep_own_heads(block, block.heads, group)
        if not stack.splits_tokens:
            Region(block, group)
    (SequenceBoundary if stack.splits_tokens else StackBoundary)(stack, group)


def _used_on_shards(stack: Stack) -> Iterator[Tensor]:
    """Each rank has only a part of their gradient."""
    for member in stack.on_shards():
        yield from member.parameters() if isinstance(member, nn.Module) else [member]
