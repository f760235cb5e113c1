"""Sets which experts the tokens go to. A model with random weights routes in no way that a trained one would."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

RANKS = 4  # of the works' TP groups


def force_routing(model: nn.Module, first_ranks_share: float) -> None:
    """Draws each token's experts at random, so that the first rank's get about this multiple of an even share."""
    count = getattr(model.config, "num_local_experts", None) or model.config.num_experts

    def choose(experts: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        tokens, index, weights = args
        return tokens, _drawn(index.shape, count, first_ranks_share, index.device), weights

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(choose, prepend=True)


@cache
def _drawn(shape: torch.Size, count: int, first_ranks_share: float, device: torch.device) -> Tensor:
    odds = torch.full([count], (RANKS - first_ranks_share) / (RANKS - 1), device="cpu")
    odds[: count // RANKS] = first_ranks_share
    generator = torch.Generator().manual_seed(0)
    return torch.multinomial(odds.expand(shape[0], -1), shape[1], generator=generator).to(device)
