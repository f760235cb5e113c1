"""Plans a mixture's experts: whole ones are dealt to the ranks, or each is sharded by its features.

By features, each rank's work is the same whatever the routing. But each then copies all routed rows at full width, and
beside narrow shards those copies take longer than the matmuls.
"""

from typing import Any

from torch import nn

from hf_autotp._upstream import shape_of
from hf_autotp.sharding.capabilities import Extra, Extras
from hf_autotp.sharding.matching import gate_activation
from hf_autotp.sharding.parts import Experts, GroupedLinear
from hf_autotp.sharding.peft import parameter_adapters
from hf_autotp.sharding.spec import ShardSpec, even_spans

FEWEST_DEALT = 2  # experts on a rank; with one, the most popular expert would set the pace of the whole group
_WIDEST_DEALT = 1024  # features of a shard, beside whose matmuls the copies still take about a quarter of the time


def plan_experts(slot: Any, tp_size: int, extras: Extras) -> Experts | None:
    """Returns the plan of fused experts, or None unless they have transformers' common form or DBRX's."""
    adapters = parameter_adapters(slot)
    experts = adapters[-1].base_layer if adapters else slot
    shapes = {name: shape_of(parameter) for name, parameter in experts.named_parameters()}
    if shapes.keys() == {"mlp.w1", "mlp.v1", "mlp.w2"} and Extra.FURTHER_SHARDS in extras:
        return _plan_flat_experts(experts, tp_size)
    up_name = "gate_up_proj" if "gate_up_proj" in shapes else "up_proj"
    known = {up_name, f"{up_name}_bias", "down_proj", "down_proj_bias"}
    if not {up_name, "down_proj"} <= shapes.keys() <= known or getattr(experts, "has_post_expert_norm", False):
        return None
    if len(shapes["down_proj"]) != 3 or any(each.parameter_name not in (up_name, "down_proj") for each in adapters):
        return None
    is_transposed = getattr(experts, "is_transposed", shapes[up_name][-1] == 2 * shapes["down_proj"][-2])
    inputs, outputs = (1, 2) if is_transposed else (2, 1)  # dimensions of [experts, ., .]
    count, width = shapes["down_proj"][0], shapes["down_proj"][inputs]
    if Extra.EXPERT_PARALLEL in extras and _suits_dealing(experts, count, width, tp_size):
        return _deal(slot, experts, count, width, tp_size)
    if width < tp_size:
        return None

    up = features = ShardSpec.even(width, tp_size, align_from=8)
    if up_name == "gate_up_proj":
        up = ShardSpec.packed(features, features) if getattr(experts, "is_concatenated", True) else features.scaled(2)
    specs = {up_name: up.along(outputs), f"{up_name}_bias": up.along(1), "down_proj": features.along(inputs)}
    factors: dict[nn.Module, ShardSpec] = {}
    for adapter in adapters:
        if adapter.parameter_name == up_name:
            factors |= dict.fromkeys(adapter.lora_B.values(), up)
        else:
            factors |= dict.fromkeys(adapter.lora_A.values(), features.along(1))
    weights = {name: specs[name] for name in specs if name in shapes}
    return Experts(experts, slot, experts, weights, count, max(features.sizes), factors, gate_activation(experts))


def _suits_dealing(experts: nn.Module, count: int, width: int, tp_size: int) -> bool:
    # Such a module is given each token's experts by number, and has no others than those that it holds weights for.
    takes_numbers = hasattr(experts, "has_gate") and getattr(experts, "num_experts", None) == count
    if tp_size == 1 or not takes_numbers or any(shape_of(weight)[0] != count for weight in experts.parameters()):
        return False
    return count >= FEWEST_DEALT * tp_size and width <= _WIDEST_DEALT * tp_size


def _deal(slot: nn.Module, experts: nn.Module, count: int, width: int, tp_size: int) -> Experts:
    owned, adapters = ShardSpec.of(even_spans(count, tp_size)), parameter_adapters(slot)
    factors: dict[nn.Module, ShardSpec] = {}
    for adapter in adapters:
        for name, rank in adapter.r.items():
            factors[adapter.lora_A[name]] = owned.scaled(rank)  # [experts x rank, inputs]
            factors[adapter.lora_B[name]] = ShardSpec.packed(*[owned] * rank).along(1)  # [outputs, rank x experts]
    weights = {name: owned for name, _ in experts.named_parameters()}
    settings = {(module, "num_experts"): owned.sizes for module in (experts, *adapters)}
    return Experts(experts, slot, experts, weights, count, width, factors, gate_activation(experts), settings, owned)


def _plan_flat_experts(experts: Any, tp_size: int) -> Experts | None:
    """Shards DBRX's experts by features. Each of their three weights is [experts x features, H]."""
    count, width = experts.num_experts, experts.ffn_hidden_size
    if width < tp_size:
        return None
    features = ShardSpec.even(width, tp_size)
    weights = dict.fromkeys(["w1", "v1", "w2"], ShardSpec.packed(*[features] * count))
    settings = {(experts, "ffn_hidden_size"): features.sizes}
    return Experts(experts, experts, experts.mlp, weights, count, max(features.sizes), settings=settings)


def plan_grouped_linear(layer: nn.Module, parent: nn.Module, tp_size: int, extras: Extras) -> GroupedLinear | None:
    """Returns the plan of a module that holds one layer of each expert, as JetMoE's do, or None for any other."""
    if not _is_grouped_linear(layer) or Extra.FURTHER_SHARDS not in extras:
        return None
    _, outputs, inputs = shape_of(layer.get_parameter("weight"))
    if min(outputs, inputs) < tp_size:
        return None
    if not _is_gated_pair(parent):  # attention's experts, say
        return GroupedLinear(layer, ShardSpec.even(outputs, tp_size).along(1), gathers=True)
    if layer is parent.output_linear:
        return GroupedLinear(layer, ShardSpec.even(inputs, tp_size).along(2))
    features = ShardSpec.even(outputs // 2, tp_size)
    return GroupedLinear(layer, ShardSpec.packed(features, features).along(1))


def _is_grouped_linear(module: nn.Module) -> bool:
    dims = {name: len(shape_of(weight)) for name, weight in module.named_parameters()}
    return type(module).__name__.endswith("ParallelExperts") and dims == {"weight": 3}


def _is_gated_pair(module: Any) -> bool:
    """Tells whether a module's first grouped layer gives the gates and the features that its second reads."""
    names = {name for name, child in module.named_children() if _is_grouped_linear(child)}
    if names != {"input_linear", "output_linear"} or not hasattr(module, "activation"):
        return False
    return shape_of(module.input_linear.weight)[1] == 2 * shape_of(module.output_linear.weight)[2]
