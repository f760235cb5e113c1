"""Has a mixer work on this rank's heads."""

from contextlib import ExitStack
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Group
from hf_autotp.overrides import shadowed, with_inner_globals
from hf_autotp.parallel.collectives import all_gather_features
from hf_autotp.parallel.fused_ops import FusedDeltaRule, with_our_delta_rule
from hf_autotp.parallel.hooks import Hooks
from hf_autotp.parallel.spread_norm import spread_norm
from hf_autotp.sharding.families import WITHOUT_TP, is_unpatched
from hf_autotp.sharding.forwards import Replacement, globals_of
from hf_autotp.sharding.parts import Mixer, SharedStates

# mamba_ssm's one kernel for the whole mixer, which would skip the row layer, its adapters and a norm across ranks.
_WHOLE_MIXER_KERNEL = "mamba2_split_conv1d_scan_combined"
_ZERO_PADDING, _CONVOLUTION = "apply_mask_to_padding_states", "causal_conv1d_forward"
_ALIGNMENT = 8  # causal-conv1d's kernel demands that the tokens lie a multiple of so many values apart


def keep_own_channels(mixer: Mixer, group: Group, hooks: Hooks) -> None:
    for (owner, name), by_rank in mixer.settings.items():
        setattr(owner, name, by_rank[group.rank])
    mixer.module.forward = forward = _ShardedForward(mixer, group.rank)
    hooks.before(mixer.module, forward.require_in_force)
    if mixer.shared_states is not None:
        hooks.after(mixer.shared_states.column, partial(_gather_states, mixer, mixer.shared_states, group))
    if mixer.spread_norm is not None:
        spread_norm(mixer.spread_norm, group, hooks)


class _ShardedForward(Replacement):
    """Runs a mixer's own forward with this rank's part of each table. A hook would run before ZeRO-3 gathers those."""

    def __init__(self, mixer: Mixer, rank: int) -> None:
        self.module, self.tables, self.rank = mixer.module, mixer.tables, rank
        self.written = type(mixer.module).forward
        self.fused = mixer.module.forward if isinstance(mixer.module.forward, FusedDeltaRule) else None

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_fused = self.fused is not None and self.fused.applies()
        forward = _calling_its_layers(with_our_delta_rule(self.written) if is_fused else self.written)
        with ExitStack() as stack:
            for (owner, name), spec in self.tables.items():
                stack.enter_context(shadowed(owner, **{name: spec.cut(getattr(owner, name), self.rank)}))
            return forward(self.module, *args, **kwargs)

    def require_in_force(self, module: nn.Module, args: object) -> None:
        if module.forward is not self or not is_unpatched(type(module).forward):
            raise RefusalError(
                f"The forward of {type(module).__name__} has been replaced, by code that may skip its split layers. "
                f"Remove that patch, or keep the module whole with autotp_check=False. {WITHOUT_TP}"
            )


@cache
def _calling_its_layers(forward: Any) -> FunctionType:
    """Returns a mixer's forward that calls its norm and its row layer, and hands its columns the gathered input."""
    own = globals_of(forward)
    stand_ins = {
        _WHOLE_MIXER_KERNEL: _not_installed,
        _ZERO_PADDING: partial(_zero_padding_once, own.get(_ZERO_PADDING)),
        _CONVOLUTION: partial(_convolve_aligned, own.get(_CONVOLUTION)),
    }
    return with_inner_globals(forward, **stand_ins)


def _not_installed(*args: Any, **kwargs: Any) -> None:
    """Answers as transformers does without the kernel. The convolution and the scan then have a kernel each."""


def _zero_padding_once(zero_padding: Any, hidden: Tensor, mask: Tensor | None) -> Tensor:
    return hidden if getattr(hidden, "zeroed_by", None) is mask else zero_padding(hidden, mask)


def _convolve_aligned(convolve: Any, convolution: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Convolves [rows, channels, positions]. That is a slice of a rank's projections, which may have any width."""
    if hidden.stride(1) == 1 and hidden.stride(2) % _ALIGNMENT:
        hidden = hidden.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)
    return convolve(convolution, hidden, *args, **kwargs)


def _gather_states(
    mixer: Mixer, states: SharedStates, group: Group, column: nn.Module, args: object, outputs: Tensor
) -> Tensor:
    """Replaces this rank's part of B and C, among the column's outputs, by those that its heads read."""
    start, size = 2 * mixer.features.sizes[group.rank], states.held.sizes[group.rank]
    before, held, after = outputs.split([start, size, outputs.size(-1) - start - size], -1)
    needed = states.needed.along(-1).cut(all_gather_features(held, states.held.along(-1), group), group.rank)
    return torch.cat([before, needed, after], -1)
