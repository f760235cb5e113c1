"""Splits a mixture's fused experts by features. Each rank's work is then the same, whatever the routing."""

from typing import Any

from hf_autotp._upstream import shape_of
from hf_autotp.plan.layout import Layout


def plan_experts(experts: Any, tp_size: int) -> dict[str, Layout] | None:
    """By the parameters' names. None unless the module is experts in transformers' common form."""
    shapes = {name: shape_of(parameter) for name, parameter in experts.named_parameters()}
    up_name = "gate_up_proj" if "gate_up_proj" in shapes else "up_proj"
    known = {up_name, f"{up_name}_bias", "down_proj", "down_proj_bias"}
    if not {up_name, "down_proj"} <= shapes.keys() <= known or getattr(experts, "has_post_expert_norm", False):
        return None
    is_transposed = getattr(experts, "is_transposed", shapes[up_name][-1] == 2 * shapes["down_proj"][-2])
    inputs, outputs = (1, 2) if is_transposed else (2, 1)  # dimensions of [experts, ., .]
    if len(shapes["down_proj"]) != 3 or (width := shapes["down_proj"][inputs]) < tp_size:
        return None
    up = features = Layout.even(width, tp_size, align_from=8)
    if up_name == "gate_up_proj":
        up = Layout.packed(features, features) if getattr(experts, "is_concatenated", True) else features.scaled(2)
    layouts = {up_name: up.along(outputs), f"{up_name}_bias": up.along(1), "down_proj": features.along(inputs)}
    return {name: layout for name, layout in layouts.items() if name in shapes}
