"""Puts a split model's weights together again."""

from torch import Tensor, nn

from hf_autotp.mesh import Group
from hf_autotp.parallel.layer import split_layers


def whole_state_dict(model: nn.Module, group: Group, keep: bool) -> dict[str, Tensor]:
    """The whole weights, on the host of each rank that wants to `keep` them. All ranks of the group must call it.

    A device holds one whole tensor at a time. Tied weights stay one tensor, so that they are written once.
    """
    if not any(group.collect(keep)):
        return {}
    layers = split_layers(model)
    state: dict[str, Tensor] = {}
    first_names: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if (first_name := first_names.setdefault(tensor, name)) != name:
            whole = state.get(first_name, tensor)
        else:
            whole = layers[tensor].gather(tensor.detach()) if tensor in layers else tensor.detach()
        if keep:
            # A copy, because ZeRO makes every weight a view of one flat buffer.
            state[name] = whole.to("cpu", copy=first_name == name)
    return state
