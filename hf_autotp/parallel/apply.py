"""Applies a plan: converts the layers, adds the collectives, and completes the replicated weights' gradients."""

from collections.abc import Iterator, Mapping
from functools import partial, singledispatch

from deepspeed.checkpoint.constants import UNIVERSAL_CHECKPOINT_INFO
from deepspeed.module_inject.layers import collect_autotp_universal_checkpoint_info
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_autotp import _upstream
from hf_autotp._contract import Speedup, is_available
from hf_autotp.mesh import Group
from hf_autotp.parallel.all_reduce import AllReduceBoundary
from hf_autotp.parallel.attention import keep_own_heads
from hf_autotp.parallel.experts import DealtExpertsBoundary, ShardedExperts, ShardedGroupedLinear, SlicedExpertsBoundary
from hf_autotp.parallel.fused_ops import use_fused_ops
from hf_autotp.parallel.gradients import GradientSums, sum_gradient_over
from hf_autotp.parallel.hooks import Hooks
from hf_autotp.parallel.hub_kernels import drop_default_kernels, keep_plan_in_force
from hf_autotp.parallel.layer import ShardedLayer, shardings_of
from hf_autotp.parallel.linear import ColumnParallelLinear, GatheredLinear, GatheringLinear, RowParallelLinear
from hf_autotp.parallel.lora import hand_over_rows
from hf_autotp.parallel.masks import PlainRows, counts_own_positions
from hf_autotp.parallel.mixers import keep_own_channels
from hf_autotp.parallel.sequence import SequenceBoundary
from hf_autotp.parallel.stack import StackBoundary
from hf_autotp.parallel.vocabulary import VocabParallelEmbedding, VocabParallelHead, refuse_bypass
from hf_autotp.sharding.parts import Attention, Experts, Gathered, GroupedLinear, Mixer, Mlp, Part, Replicated
from hf_autotp.sharding.peft import is_token_adapter, without_adapters
from hf_autotp.sharding.plan import Plan
from hf_autotp.sharding.spec import ShardSpec
from hf_autotp.sharding.stacks import Stack


def apply_plan(model: nn.Module, plan: Plan, group: Group) -> tuple[Hooks, GradientSums]:
    """Shards `model` in place, and returns the hooks that it has added to modules and to gradients.

    The sharded parameters are left with their shards' shapes, but not their values.
    """
    hooks = Hooks()
    cores = [core for core in map(without_adapters, plan.by_model(model)) if isinstance(core, PreTrainedModel)]
    if plan.tp_size > 1:
        for core in cores:
            drop_default_kernels(core)
    use_fused_ops(model, plan.fusions)
    gradient_sums = _shard_model(model, plan, group, hooks) if plan.tp_size > 1 else {}
    for core in cores:
        keep_plan_in_force(core)
    return hooks, gradient_sums


def _shard_model(model: nn.Module, plan: Plan, group: Group, hooks: Hooks) -> GradientSums:
    for inner, own_plan in plan.by_model(model).items():
        _shard_vocabulary(inner, own_plan, group, hooks)
    for stack in plan.all_stacks:
        _shard_stack(stack, group, hooks)
    gradient_sums = _sum_replicated_gradients(model, plan, group)
    _upstream.mark_as_sharded(model)
    setattr(model, UNIVERSAL_CHECKPOINT_INFO, collect_autotp_universal_checkpoint_info(model))
    return gradient_sums


@singledispatch
def apply_part(part: Part, boundary: StackBoundary) -> None:
    """Shards one part of a layer, and adds its collectives."""
    raise NotImplementedError(f"No function applies a {type(part).__name__}.")


@apply_part.register
def _apply_attention(attention: Attention, boundary: StackBoundary) -> None:
    _shard_linears(attention.linears(), boundary.group)
    if attention.indexer is not None:
        _shard_linears(attention.indexer.linears(), boundary.group)
    keep_own_heads(attention, boundary.group, boundary.hooks)
    boundary.add_block(attention)


@apply_part.register
def _apply_mlp(mlp: Mlp, boundary: StackBoundary) -> None:
    _shard_linears(mlp.linears(), boundary.group)
    boundary.add_block(mlp)


@apply_part.register
def _apply_mixer(mixer: Mixer, boundary: StackBoundary) -> None:
    _shard_linears(mixer.linears(), boundary.group)
    keep_own_channels(mixer, boundary.group, boundary.hooks)
    boundary.add_block(mixer)


@apply_part.register
def _apply_experts(experts: Experts, boundary: StackBoundary) -> None:
    _shard_linears(experts.linears(), boundary.group)
    sharded = ShardedExperts.convert(experts.holder, experts.weights, boundary.group)
    sharded.glu_activation = experts.activation
    for (module, name), by_rank in experts.settings.items():
        setattr(module, name, by_rank[boundary.group.rank])
    if experts.owned is None:
        SlicedExpertsBoundary(experts.module, boundary)
    else:
        DealtExpertsBoundary(sharded, experts.owned, boundary)


@apply_part.register
def _apply_grouped_linear(layer: GroupedLinear, boundary: StackBoundary) -> None:
    ShardedGroupedLinear.convert(layer.module, {"weight": layer.spec}, boundary.group).gathers = layer.gathers


@apply_part.register
def _apply_gathered(linear: Gathered, boundary: StackBoundary) -> None:
    kind = GatheringLinear if boundary.sequence_parallel else GatheredLinear
    kind.cut(linear.module, linear.spec, boundary.group)


@apply_part.register
def _apply_replicated(part: Replicated, boundary: StackBoundary) -> None:
    """Leaves the module as it is."""


def _shard_linears(linears: Mapping[nn.Module, ShardSpec], group: Group) -> None:
    for layer, spec in linears.items():
        kind = ColumnParallelLinear if spec.dim == 0 else RowParallelLinear
        kind.cut(layer, spec, group)


def _shard_vocabulary(model: nn.Module, plan: Plan, group: Group, hooks: Hooks) -> None:
    heads = []
    for layer, spec in plan.vocabulary.items():
        if isinstance(layer, ShardedLayer):  # two models of one module share it
            continue
        if isinstance(layer, nn.Embedding):
            VocabParallelEmbedding.cut(layer, spec, group)
        else:
            heads.append(VocabParallelHead.cut(layer, spec, group))
    if heads := [head for head in heads if head in model.modules()]:  # not a script's own, tied to the embedding
        hooks.after(model, partial(refuse_bypass, heads))
    for adapter in filter(is_token_adapter, model.modules()):
        hand_over_rows(adapter)


def _shard_stack(stack: Stack, group: Group, hooks: Hooks) -> None:
    boundary: StackBoundary
    if stack.capabilities.sequence_parallel:
        boundary = SequenceBoundary(stack, group, hooks)
    else:
        boundary = AllReduceBoundary(stack, group, hooks)
    for part in stack.parts:
        apply_part(part, boundary)
    if counts_own_positions(stack.model) and is_available(Speedup.PLAIN_ROWS):
        PlainRows(stack.model, hooks)


def _sum_replicated_gradients(model: nn.Module, plan: Plan, group: Group) -> GradientSums:
    sharded = shardings_of(model)
    on_shards = {weight for stack in plan.all_stacks for weight in _parameters_on_shards(stack)}
    sums: GradientSums = {}
    for parameter in model.parameters():
        if parameter in sharded:
            continue
        if parameter in on_shards:
            sums[parameter] = sum_gradient_over(group, parameter)
        elif not plan.capabilities.equal_gradients:
            # Each rank has the full gradient, but a GPU's kernels need not round alike, and the replicas would drift.
            sums[parameter] = sum_gradient_over(group, parameter, divisor=group.size)
    return sums


def _parameters_on_shards(stack: Stack) -> Iterator[Tensor]:
    """Yields the parameters of which each rank computes only a part of the gradient."""
    for member in stack.on_shards():
        yield from member.parameters() if isinstance(member, nn.Module) else [member]
