"""Mixtures with enough experts to be dealt at TP 4, and a way to send all their tokens to the same experts."""

from functools import partial

import torch
from cases import Case, make_model, make_trainer, with_lora
from torch.overrides import TorchFunctionMode

# No TP size divides 9. DeepSeek's experts come in two groups.
MIXTURES = {
    "mixtral": partial(make_model, "mixtral", num_local_experts=9),
    "qwen3_moe": partial(make_model, "qwen3_moe", num_experts=8, num_experts_per_tok=3, mlp_only_layers=[]),
    "qwen3.5_moe": partial(make_model, "qwen3.5_moe", num_experts=9),
    "gpt_oss": partial(make_model, "gpt_oss", num_local_experts=9),
    "deepseek_v3": partial(make_model, "deepseek_v3", n_routed_experts=10),
}

# Its experts have no gate, and work on a narrower form of the tokens.
LATENT = partial(
    make_model,
    "nemotron_h",
    layers_block_type=["mamba", "attention", "moe"],
    **{"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_latent_size": 16},
    **{"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32},
)


def with_adapted_experts(make):
    return with_lora(make(), target_modules=["o_proj"], target_parameters=["gate_up_proj", "down_proj"])


class _PickingOne(TorchFunctionMode):
    def __init__(self, expert):
        super().__init__()
        self.expert = expert

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is not torch.topk or args[0].ndim != 2 or args[0].size(1) < 8:  # DeepSeek's choice of groups
            return result
        index = torch.full_like(result.indices, self.expert % args[0].size(1))
        return args[0].gather(1, index), index


def to_one_expert(make, expert):
    """Has each router make all its choices of one expert. The ranks that do not own it get no rows."""
    model = make()

    def routing(forward, *args):
        with _PickingOne(expert):
            return forward(*args)

    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.forward = partial(routing, module.forward)
    return model


def experts_held(case, folder, tp):
    """Returns the shape of this rank's part of the last layer's `down_proj`."""
    weights = dict(make_trainer(case, folder, tp).model.named_parameters())
    weight = [each for name, each in weights.items() if name.endswith(".down_proj")][-1]
    return tuple(getattr(weight, "ds_shape", weight.shape))


def assert_dealt(ranks, case, folder):
    shapes, (full,) = ranks.run(experts_held, case, folder, ranks.tp), [experts_held(Case(case.model), folder, None)]
    assert {shape[1:] for shape in shapes} == {full[1:]}
    assert sum(shape[0] for shape in shapes[: ranks.tp]) == full[0]
