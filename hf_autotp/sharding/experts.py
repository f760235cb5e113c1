"""Shards a mixture's fused experts by features. Each rank's work is then the same, whatever the routing."""

from typing import Any

from torch import nn

from hf_autotp._upstream import shape_of
from hf_autotp.sharding.parts import Experts
from hf_autotp.sharding.peft import parameter_adapters
from hf_autotp.sharding.spec import ShardSpec


def plan_experts(slot: Any, tp_size: int) -> Experts | None:
    """Returns the experts sharded by features, or None unless they have transformers' common form."""
    adapters = parameter_adapters(slot)
    experts = adapters[-1].base_layer if adapters else slot
    shapes = {name: shape_of(parameter) for name, parameter in experts.named_parameters()}
    up_name = "gate_up_proj" if "gate_up_proj" in shapes else "up_proj"
    known = {up_name, f"{up_name}_bias", "down_proj", "down_proj_bias"}
    if not {up_name, "down_proj"} <= shapes.keys() <= known or getattr(experts, "has_post_expert_norm", False):
        return None
    is_transposed = getattr(experts, "is_transposed", shapes[up_name][-1] == 2 * shapes["down_proj"][-2])
    inputs, outputs = (1, 2) if is_transposed else (2, 1)  # dimensions of [experts, ., .]
    if len(shapes["down_proj"]) != 3 or (width := shapes["down_proj"][inputs]) < tp_size:
        return None
    up = features = ShardSpec.even(width, tp_size, align_from=8)
    if up_name == "gate_up_proj":
        up = ShardSpec.packed(features, features) if getattr(experts, "is_concatenated", True) else features.scaled(2)
    specs = {up_name: up.along(outputs), f"{up_name}_bias": up.along(1), "down_proj": features.along(inputs)}
    factors: dict[nn.Module, ShardSpec] = {}
    for adapter in adapters:
        if adapter.parameter_name == up_name:
            factors |= dict.fromkeys(adapter.lora_B.values(), up)
        elif adapter.parameter_name == "down_proj":
            factors |= dict.fromkeys(adapter.lora_A.values(), features.along(1))
        else:
            return None
    return Experts(experts, slot, {name: specs[name] for name in specs if name in shapes}, factors)
