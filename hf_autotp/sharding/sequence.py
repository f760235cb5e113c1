"""Tells from a stack's structure whether each rank may hold only its own tokens between the blocks.

The dry run has the last word. Here are the obstacles that need no run, and those that a run without dropout, adapters
or a script's hooks would not show.
"""

import re
from collections.abc import Sequence

from torch import nn

from hf_autotp.sharding.attention import is_attention
from hf_autotp.sharding.parts import Block, Part
from hf_autotp.sharding.survey import Survey

_FINAL_NORM = re.compile(r"norm|norm_f|ln_f|final_\w*norm")
_CHOSEN_BY_TOKEN = re.compile(r"experts\.\w*\d|adapter_modules\.")
# All ranks would have to draw alike for these, which drop a layer or a row.
_DROPS_MORE_THAN_VALUES = re.compile("layerdrop|drop_path")


def allows_sequence_parallel(model: nn.Module, parts: Sequence[Part], survey: Survey) -> bool:
    layers = survey.stacks[model]
    if not all(part.allows_sequence_parallel for part in parts):
        return False
    if any(map(survey.is_shared, layers)) or not all(map(survey.is_familiar, layers)):
        return False
    if any(_DROPS_MORE_THAN_VALUES.search(key) and value for key, value in vars(model.config).items()):
        return False
    # An expert that is a module of its own is called for some tokens only, and so on some ranks only.
    if any(_CHOSEN_BY_TOKEN.search(survey.names[part.module]) for part in parts):
        return False
    # Attention that is no block would get a rank's tokens for a row.
    blocks = {part.module for part in parts if isinstance(part, Block)}
    attention = [module for layer in layers for module in layer.modules() if is_attention(module)]
    is_inside_blocks = all(not blocks.isdisjoint(module.modules()) for module in attention)
    return bool(blocks) and is_inside_blocks and blocks.isdisjoint(layers)


def final_norm_of(model: nn.Module, layers: Sequence[nn.Module]) -> nn.Module | None:
    """Returns the norm that follows a stack's layers. It too can work on a rank's tokens."""
    for parent in model.modules():
        if any(isinstance(child, nn.ModuleList) and layers[-1] in child for child in parent.children()):
            return next((child for name, child in parent.named_children() if _FINAL_NORM.fullmatch(name)), None)
    return None
