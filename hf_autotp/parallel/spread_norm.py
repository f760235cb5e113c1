"""Runs a norm whose features lie on several ranks. They exchange one number a token, forward and backward."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hf_autotp.kernels.choice import kernels_for
from hf_autotp.mesh import Group
from hf_autotp.parallel.collectives import all_gather_features, all_reduce
from hf_autotp.parallel.fused_ops import gated
from hf_autotp.parallel.hooks import Hooks
from hf_autotp.sharding.formulas import NormFormula
from hf_autotp.sharding.forwards import Replacement
from hf_autotp.sharding.parts import SpreadNorm
from hf_autotp.sharding.spec import ShardSpec


def spread_norm(norm: SpreadNorm, group: Group, hooks: Hooks) -> None:
    """Gives a norm our forward. Any other, such as one that Liger sets later, is given all the features."""
    if norm.formula is not None:
        norm.module.forward = _SpreadForward(norm.module, norm.features, norm.formula, group)
    hooks.before(norm.module, partial(_widen, norm.features.along(-1), group))
    hooks.after(norm.module, partial(_narrow, norm.features.along(-1), group.rank))


def _widen(spec: ShardSpec, group: Group, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    if isinstance(module.forward, _SpreadForward):
        return None
    return tuple(all_gather_features(each, spec, group) for each in args)


def _narrow(spec: ShardSpec, rank: int, module: nn.Module, args: object, full: Tensor) -> Tensor | None:
    return None if isinstance(module.forward, _SpreadForward) else spec.cut(full, rank).contiguous()


class Spread(NamedTuple):
    """The place of a rank's features among a norm's. They all belong to one of its groups."""

    ranks: Group
    groups: int
    own_group: int
    width: int  # of a group
    is_counted: bool  # not where an earlier rank has the same features

    def mean(self, sums: Tensor) -> Tensor:
        """Returns the mean over this rank's group, from each rank's sum over its own features: [T, 1, 1]."""
        by_group = sums if self.groups == 1 else pad(sums, (self.own_group, self.groups - 1 - self.own_group))
        return all_reduce(by_group, self.ranks).narrow(-1, self.own_group, 1) / self.width


class _SpreadForward(Replacement):
    def __init__(self, module: nn.Module, features: ShardSpec, formula: NormFormula, group: Group) -> None:
        self.module, self.formula, self.own = module, formula, features.spans[group.rank]
        width, is_counted = features.total // formula.groups, features.first_holder(group.rank) == group.rank
        self.spread = Spread(group, formula.groups, self.own.start // width, width, is_counted)

    @torch.compiler.disable
    def __call__(self, hidden: Tensor, gate: Tensor | None = None) -> Tensor:
        return gated(self._normalise, self.formula.gate, hidden, gate)

    def _normalise(self, hidden: Tensor) -> Tensor:
        weight, eps = self.module.weight[self.own.start : self.own.stop], getattr(self.module, self.formula.eps_name)
        return norm_across_ranks(hidden, weight, self.formula.offset, eps, self.spread)


def norm_across_ranks(hidden: Tensor, weight: Tensor, offset: int, eps: float, spread: Spread) -> Tensor:
    """Returns this rank's features of an RMSNorm: [..., F/n] and weight [F/n] -> [..., F/n]."""
    rows = hidden.reshape(-1, 1, hidden.size(-1))
    return _SpreadNorm.apply(rows if rows.stride(2) == 1 else rows.contiguous(), weight, offset, eps, spread).view(
        hidden.shape
    )


class _SpreadNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, offset: int, eps: float, spread: Spread) -> Tensor:
        precise = torch.promote_types(hidden.dtype, torch.float32)
        squares = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=precise).square_()
        inverse_rms = spread.mean(squares if spread.is_counted else squares.zero_()).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, inverse_rms)
        ctx.offset, ctx.spread = offset, spread
        return kernels_for(hidden.device).norm(hidden, weight, offset, eps, inverse_rms)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, inverse_rms), kernels = ctx.saved_tensors, kernels_for(gradient.device)
        # Each copy of a head has a term of its gradient, but only the first has had a say in the statistics.
        gradient = gradient.contiguous()
        mean_dot = ctx.spread.mean(kernels.norm_dot(gradient, hidden, weight, ctx.offset))
        if not ctx.spread.is_counted:
            mean_dot.zero_()
        return *kernels.norm_backward(gradient, hidden, weight, ctx.offset, inverse_rms, mean_dot), None, None, None
