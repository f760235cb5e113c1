"""Has an attention module work on this rank's heads."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hf_autotp.mesh import Group
from hf_autotp.overrides import shadowed, with_inner_globals
from hf_autotp.parallel.collectives import all_gather_features, all_reduce
from hf_autotp.parallel.hooks import Hooks
from hf_autotp.parallel.spread_norm import spread_norm
from hf_autotp.sharding.formulas import SELECTION_FUNCTION
from hf_autotp.sharding.forwards import Replacement, globals_of
from hf_autotp.sharding.parts import Attention
from hf_autotp.sharding.spec import Heads, ShardSpec


def keep_own_heads(block: Attention, group: Group, hooks: Hooks) -> None:
    attention: Any = block.module
    heads, rank = block.heads, group.rank
    for name, by_rank in block.settings.items():
        setattr(attention, name, by_rank[rank])
    if len(block.columns) == 1 and hasattr(attention, "config"):  # it may cut its fused output by the config's counts
        attention.config = _ConfigOfRank(attention.config, heads, rank)
    hooks.before(attention, partial(_cut_biases, heads.query, rank), with_kwargs=True)

    for norm in block.spread_norms:
        spread_norm(norm, group, hooks)
    for column, needed in block.regrouped.items():
        hooks.after(column, partial(_regroup, block.columns[column].along(-1), needed.along(-1), group))
    for name in block.head_tables:
        if isinstance(table := getattr(attention, name), nn.Module):
            hooks.after(table, partial(_narrow, heads.query.along(-1), rank))
        else:
            attention.forward = partial(_with_own_values, attention, attention.forward, name, heads.query, rank)
    if block.indexer is not None:
        indexer: Any = block.indexer.module
        indexer.n_heads, indexer.forward = block.indexer.heads.sizes[rank], _IndexerForward(indexer, group)


class _IndexerForward(Replacement):
    """Runs an indexer's own forward on this rank's heads, and sums the ranks' scores before the keys are picked."""

    def __init__(self, module: nn.Module, group: Group) -> None:
        self.module, self.group = module, group

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _summing_scores(type(self.module).forward, self.group)(self.module, *args, **kwargs)


@cache
def _summing_scores(forward: Any, group: Group) -> Callable[..., Any]:
    def select(scores: Tensor, *args: Any, **kwargs: Any) -> Any:
        return globals_of(forward)[SELECTION_FUNCTION](all_reduce(scores, group), *args, **kwargs)

    return with_inner_globals(forward, **{SELECTION_FUNCTION: select})


class _ConfigOfRank:
    """The model's config, which may still change, with this rank's counts."""

    def __init__(self, config: PreTrainedConfig, heads: Heads, rank: int) -> None:
        self.full = config
        self.num_attention_heads, self.num_key_value_heads = heads.query.sizes[rank], heads.key_value.sizes[rank]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.full, name)


def _cut_biases(query: ShardSpec, rank: int, attention: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
    """Cuts ALiBi to this rank's heads. It comes from outside for all of them, by itself or added to the mask."""
    mask, alibi, bias = map(kwargs.get, ("attention_mask", "alibi", "position_bias"))
    if isinstance(mask, Tensor) and mask.ndim == 4 and mask.size(1) == query.total:  # [rows, heads, queries, keys]
        kwargs["attention_mask"] = query.along(1).cut(mask, rank)
    if alibi is not None:  # [rows * heads, 1, keys] or [rows, heads, 1, keys]
        by_head = alibi.reshape(-1, query.total, *alibi.shape[-2:])
        kwargs["alibi"] = query.along(1).cut(by_head, rank).flatten(0, 1)
    if bias is not None and bias.ndim == 3:  # [heads, 1, keys]
        kwargs["position_bias"] = query.cut(bias, rank)


def _narrow(spec: ShardSpec, rank: int, module: nn.Module, args: object, full: Tensor) -> Tensor:
    return spec.cut(full, rank).contiguous()


def _regroup(held: ShardSpec, needed: ShardSpec, group: Group, column: nn.Module, args: object, part: Tensor) -> Tensor:
    return needed.cut(all_gather_features(part, held, group), group.rank)


def _with_own_values(
    attention: nn.Module,
    forward: Callable[..., Any],
    name: str,
    query: ShardSpec,
    rank: int,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Runs a forward with this rank's part of a parameter. A hook would run before ZeRO-3 has gathered it."""
    with shadowed(attention, **{name: query.cut(getattr(attention, name), rank)}):
        return forward(*args, **kwargs)
