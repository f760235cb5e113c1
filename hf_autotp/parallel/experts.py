"""A mixture's experts. Each rank has some whole ones or a slice of every one, and a replica of the router.

The collectives are hooks, since a kernel library may replace the experts' `forward`.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hf_autotp import _upstream
from hf_autotp.kernels.routes import Deal
from hf_autotp.kernels.variants import Activation
from hf_autotp.overrides import shadowed
from hf_autotp.parallel.collectives import copy_to_tp_region, gather_from_tp_region, reduce_from_tp_region
from hf_autotp.parallel.hooks import Call
from hf_autotp.parallel.layer import ShardedLayer
from hf_autotp.parallel.linear import on_first_rank
from hf_autotp.parallel.matmul.grouped import ExpertWeights, Form, grouped_experts
from hf_autotp.parallel.routing import Copies, Dispatch, Pairs, copy_rows, sum_copies
from hf_autotp.parallel.stack import StackBoundary
from hf_autotp.sharding.families import is_unpatched
from hf_autotp.sharding.spec import ShardSpec


class ShardedExperts(ShardedLayer):
    glu_activation: Activation | None = None
    load: "Load | None" = None  # if they are dealt
    pairs: Pairs | None = None  # for one call, which is then given only the tokens

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if getattr(self, "down_proj_bias", None) is None or "down_proj_bias" in self.shardings:
            return self._run(*args, **kwargs)
        with shadowed(self, down_proj_bias=on_first_rank(self.down_proj_bias, self.group)):
            return self._run(*args, **kwargs)

    def takes_pairs(self, device: torch.device) -> bool:
        """Tells whether the module's own forward would be transformers' grouped matmuls, and so may give way."""
        if "forward" in vars(self) or not (hasattr(self, "has_gate") and is_unpatched(self.original_class.forward)):
            return False
        return _upstream.runs_grouped_matmuls(self) and _has_grouped_matmul(device)

    def _run(self, *args: Any, **kwargs: Any) -> Tensor:
        pairs, self.pairs = self.pairs, None
        if pairs is None:
            return super().forward(*args, **kwargs)
        up = "gate_up_proj" if self.has_gate else "up_proj"
        up_bias, down_bias = (getattr(self, f"{name}_bias") if self.has_bias else None for name in (up, "down_proj"))
        weights = ExpertWeights(getattr(self, up), up_bias, self.down_proj, down_bias)
        activation = self._activate if self.glu_activation is None else self.glu_activation
        return grouped_experts(args[0], pairs, weights, Form(self.is_transposed, activation))

    def _activate(self, inner: Tensor) -> Tensor:
        # Backward comes here too, where a call of a module would upset ZeRO-3's hooks.
        with shadowed(self, **{name: child.forward for name, child in self.named_children() if name == "act_fn"}):
            return _upstream.apply_gate(self, inner) if self.has_gate else self.act_fn(inner)


@cache
def _has_grouped_matmul(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0))


class SlicedExpertsBoundary:
    """Gives experts that are sharded by features all the tokens, and sums their output."""

    def __init__(self, experts: nn.Module, stack: StackBoundary) -> None:
        self.stack = stack
        stack.hooks.before(experts, self.enter, with_kwargs=True)
        stack.hooks.after(experts, self.leave)

    def enter(self, experts: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Call:
        # The routing weights enter like the tokens, or the router would get only a part of its gradient.
        enter = self.stack.enter_experts
        args, kwargs = tuple(map(enter, args)), {name: enter(tensor) for name, tensor in kwargs.items()}
        # For the few tokens of generation, transformers has a faster way.
        if isinstance(experts, ShardedExperts) and experts.training and (routed := _routed(args, kwargs)):
            tokens, index, weights = routed
            if experts.takes_pairs(tokens.device) and not torch.compiler.is_compiling():
                experts.pairs = Pairs.of_all(index, weights, experts.num_experts)
                return (tokens,), {}
        return args, kwargs

    def leave(self, experts: nn.Module, args: tuple[Tensor, ...], part: Tensor) -> Tensor:
        return self.stack.leave_experts(part)


@dataclass
class Load:
    """The pairs of a token and an expert that dealt experts have been trained on, summed over their calls."""

    fullest: float = 0  # on the rank that had the most, which the others wait for
    mean: float = 0

    def take(self) -> tuple[float, float]:
        """Returns both, and starts again."""
        taken, self.fullest, self.mean = (self.fullest, self.mean), 0, 0
        return taken


class DealtExpertsBoundary:
    """Gives a rank's whole experts the tokens that have chosen them, and brings their output back."""

    def __init__(self, experts: ShardedExperts, owned: ShardSpec, stack: StackBoundary) -> None:
        self.stack, self.group = stack, stack.group
        self.deal = Deal((0, *(span.stop for span in owned.spans)), self.group.rank, stack.sequence_parallel)
        self.load = experts.load = Load()
        self.dispatch: Dispatch | None = None  # of the running call
        self.unsummed: Copies | None = None  # of the tokens, where the module's own forward gets those
        stack.hooks.before(experts, self.enter, with_kwargs=True)
        stack.hooks.after(experts, self.leave, always_call=True)  # a checkpoint's replay ends by raising

    @torch.compiler.disable
    def enter(self, experts: ShardedExperts, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Call:
        if (routed := _routed(args, kwargs)) is None:
            raise TypeError("Dealt experts take tokens, experts' numbers and weights. Set autotp_deal_experts=False.")
        tokens, (index, weights) = routed[0], map(self.stack.enter_experts, routed[1:])
        dispatch = self.dispatch = Dispatch(self.deal, self.group)
        pairs = dispatch.route(index, weights)
        tokens = dispatch.send(tokens) if self.deal.is_scattered else self.stack.enter_experts(tokens)
        if experts.training:
            self.load.fullest += max(dispatch.pairs_by_rank)
            self.load.mean += sum(dispatch.pairs_by_rank) / self.group.size
        if experts.takes_pairs(tokens.device):
            experts.pairs = pairs
            return (tokens,), {}
        self.unsummed = pairs.copies  # any other forward gets each pair as a token with one expert
        return (copy_rows(tokens, pairs.copies), pairs.experts[:, None], pairs.scales[:, None]), {}

    @torch.compiler.disable
    def leave(self, experts: nn.Module, args: tuple[Tensor, ...], terms: Tensor | None) -> Tensor | None:
        dispatch, unsummed = self.dispatch, self.unsummed
        self.dispatch = self.unsummed = None
        if terms is None or dispatch is None:
            return None
        terms = terms if unsummed is None else sum_copies(terms, unsummed)
        return dispatch.bring_back(terms) if self.deal.is_scattered else self.stack.leave_experts(terms)


def _routed(args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor] | None:
    """Returns a call's tokens [T, H], and their experts' numbers and weights [T, k], which each family names anew."""
    given = [*args, *kwargs.values()]
    if len(given) != 3 or any(each.ndim != 2 for each in given):
        return None
    tokens = args[0] if args else kwargs.get("hidden_states")
    routing = {each.is_floating_point(): each for each in given if each is not tokens}
    return (tokens, routing[False], routing[True]) if tokens is not None and len(routing) == 2 else None


class ShardedGroupedLinear(ShardedLayer):
    """One layer of each expert, for rows that are sorted by expert. All ranks have all rows."""

    gathers: bool

    def forward(self, rows: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        spec = self.shardings["weight"].spec
        if spec.dim == 2:  # its inputs
            return reduce_from_tp_region(super().forward(rows, *args, **kwargs), self.group)
        part = super().forward(copy_to_tp_region(rows, self.group), *args, **kwargs)
        return gather_from_tp_region(part, spec.along(-1), self.group) if self.gathers else part
