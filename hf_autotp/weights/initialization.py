"""A model with random weights that are drawn one at a time when they are read, on the device that will keep them."""

from copy import deepcopy
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_autotp import _upstream, launch
from hf_autotp.deferred import HOST, Deferred, Values
from hf_autotp.errors import RefusalError
from hf_autotp.overrides import temporarily
from hf_autotp.rng import draw_key, fork_rng


def with_random_weights(skeleton: PreTrainedModel) -> PreTrainedModel:
    """Returns a copy of a model on the meta device. Its values follow from torch's seed, whatever the layout."""
    seed = draw_key()
    stand_ins: dict[int, Tensor] = {}  # as deepcopy's memo, which keeps tied weights tied
    for index, (name, parameter) in enumerate(skeleton.named_parameters()):
        values = Values(partial(_draw, skeleton, name, (seed, index)), parameter.dtype, seed)
        stand_ins[id(parameter)] = nn.Parameter(Deferred.of(parameter.shape, values), parameter.requires_grad)
    for name, buffer in skeleton.named_buffers():
        stand_ins[id(buffer)] = _draw(skeleton, name, (0,)).to(HOST)  # ranks keep their own, so no seed may show
    return deepcopy(skeleton, stand_ins)


@torch.no_grad()
def _draw(skeleton: PreTrainedModel, name: str, key: tuple[int, ...]) -> Tensor:
    """Runs the model's own initialisation with one tensor real. A module may initialise its children's weights."""
    *path, attribute = name.split(".")
    modules: list[Any] = list(accumulate(path, getattr, initial=skeleton))
    models: Any = accumulate(modules, lambda outer, module: module if isinstance(module, PreTrainedModel) else outer)
    like, device = getattr(modules[-1], attribute), launch.current_device()
    tensor: Any = torch.full_like(like, torch.nan if like.is_floating_point() else 0, device=device)
    if isinstance(like, nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=False)
    with temporarily(modules[-1], **{attribute: tensor}), fork_rng(device, *key):
        for model, module in reversed(list(zip(models, modules, strict=True))):
            _upstream.initialise_weights(model, module)
    if tensor.numel() and tensor.max().isnan():
        raise RefusalError(
            f"{type(skeleton).__name__}._init_weights leaves {name} unset, so it cannot be drawn on its own. Build "
            "the model with from_config instead."
        )
    return tensor.detach()
