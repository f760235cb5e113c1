"""Carries out a plan: converts the layers, adds the boundaries, and completes the copied weights' gradients."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from deepspeed.checkpoint.constants import UNIVERSAL_CHECKPOINT_INFO
from deepspeed.module_inject.layers import collect_autotp_universal_checkpoint_info
from torch import Tensor, nn

from hf_autotp.mesh import Group
from hf_autotp.parallel.all_reduce import AllReduceBoundary
from hf_autotp.parallel.attention import keep_own_heads
from hf_autotp.parallel.experts import ShardedExperts
from hf_autotp.parallel.fused_ops import drop_default_hub_kernels, use_fused_ops
from hf_autotp.parallel.gradients import sum_gradients_over
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.parallel.linear import ColumnParallelLinear, GatheredLinear, RowParallelLinear
from hf_autotp.parallel.lora import hand_over_rows
from hf_autotp.parallel.masks import PlainRows
from hf_autotp.parallel.sequence import SequenceBoundary
from hf_autotp.parallel.stack import StackBoundary
from hf_autotp.parallel.vocabulary import VocabParallelEmbedding, VocabParallelHead, refuse_bypass
from hf_autotp.sharding.families import family_of
from hf_autotp.sharding.peft import is_token_adapter, without_adapters
from hf_autotp.sharding.plan import Plan, Stack


def apply_plan(model: Any, plan: Plan, group: Group) -> None:
    """The split parameters are left with their shards' shapes, but not their values."""
    model.autotp_remarks = plan.remarks()
    for layer, spec in plan.vocabulary.items():
        (VocabParallelEmbedding if isinstance(layer, nn.Embedding) else VocabParallelHead).cut(layer, spec, group)
    if heads := [layer for layer in plan.vocabulary if isinstance(layer, VocabParallelHead)]:
        model.register_forward_hook(partial(refuse_bypass, heads))
    for adapter in filter(is_token_adapter, model.modules()):
        hand_over_rows(adapter)
    drop_default_hub_kernels(without_adapters(model))
    for stack in plan.stacks:
        use_fused_ops(stack.model)
        _split_stack(stack, group)
        if family_of(stack.model).fused_ops:
            PlainRows(stack.model)

    split, on_shards = shardings_of(model), {weight for stack in plan.stacks for weight in _used_on_shards(stack)}
    for parameter in model.parameters():
        if parameter in on_shards and parameter not in split:
            sum_gradients_over(group, parameter)
        elif parameter not in split and not plan.is_proven:
            # Each rank has the whole gradient, but a GPU's kernels need not round alike, and the copies would drift.
            sum_gradients_over(group, parameter, divisor=group.size)

    model.ds_autotp_parsed = True  # or the engine would split the shards again
    setattr(model, UNIVERSAL_CHECKPOINT_INFO, collect_autotp_universal_checkpoint_info(model))


def _split_stack(stack: Stack, group: Group) -> None:
    for layer, spec in stack.specs().items():
        kind = GatheredLinear if layer in stack.gathered else RowParallelLinear if spec.dim else ColumnParallelLinear
        kind.cut(layer, spec, group)
    for experts in stack.experts:
        ShardedExperts.convert(experts.module, experts.specs, group).add_boundary(stack.sequence_parallel)
    for block in stack.blocks:
        if block.heads is not None:
            keep_own_heads(block, block.heads, group)
        if not stack.sequence_parallel:
            AllReduceBoundary(block, group)
    (SequenceBoundary if stack.sequence_parallel else StackBoundary)(stack, group)


def _used_on_shards(stack: Stack) -> Iterator[Tensor]:
    """Each rank has only a part of their gradient."""
    for member in stack.on_shards():
        yield from member.parameters() if isinstance(member, nn.Module) else [member]
