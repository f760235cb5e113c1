"""Dealt experts on CUDA and NCCL."""

from functools import partial

import pytest
import torch
from cases import Case, assert_same_run, make_model, train, zero3
from gpus import BF16, assert_same_curve, needs_gpu, real_text
from mixtures import MIXTURES, assert_dealt, to_one_expert, with_adapted_experts

from hf_autotp.kernels.variants import Activation
from hf_autotp.parallel.matmul.grouped import ExpertWeights, Form, grouped_experts
from hf_autotp.parallel.routing import Pairs

pytestmark = needs_gpu

FP32 = {name: Case(MIXTURES[name], micro_batch=4) for name in ("qwen3_moe", "gpt_oss", "deepseek_v3")}
FP32["one expert"] = Case(partial(to_one_expert, MIXTURES["mixtral"], 0), engine=zero3(), micro_batch=4)
FP32["LoRA"] = Case(partial(with_adapted_experts, MIXTURES["qwen3_moe"]), micro_batch=4)


@pytest.mark.parametrize("name", FP32)
def test_fp32_equals_one_process(four, one, name, tmp_path):
    runs = four.run(train, FP32[name], tmp_path / "ranks", 4)
    assert_same_run(runs, one.run(train, FP32[name], tmp_path / "one")[0], FP32[name].model())


def small(family, **experts):
    sizes = {"hidden_size": 256, "head_dim": 32, "intermediate_size": 128, "vocab_size": 256}
    return make_model(family, **sizes, **experts, initializer_range=0.02).bfloat16().float()


QWEN = partial(small, "qwen3_moe", num_experts=16, num_experts_per_tok=4, moe_intermediate_size=64, mlp_only_layers=[])
IN_BF16 = {
    "qwen3_moe": QWEN,
    "gpt_oss": partial(small, "gpt_oss", num_local_experts=9),
    "one expert": partial(to_one_expert, QWEN, -1),
}


@pytest.mark.parametrize("name", IN_BF16)
def test_bf16_follows_one_process(two, one, name, tmp_path):
    held_out = {"options": lambda model: {"eval_dataset": real_text(count=404)[400:]}}
    case = Case(IN_BF16[name], real_text, BF16, micro_batch=8, **held_out)
    runs = two.run(train, case, tmp_path / "ranks", 2)
    assert_same_curve(name, runs[0], one.run(train, case, tmp_path / "one")[0])
    assert_dealt(two, case, tmp_path)


def _last_tokens(tokens, last):
    """Returns the results that only the `last` tokens bear on. Experts 1 and 3 get no rows."""
    torch.manual_seed(0)
    up, down = (torch.randn(4, *shape, device="cuda").bfloat16() / 16 for shape in ((128, 2048), (2048, 64)))
    hidden, gradient = torch.zeros(2, tokens, 2048, device="cuda", dtype=torch.bfloat16)
    hidden[-last:], gradient[-last:] = torch.randn(2, last, 2048, device="cuda")
    inputs = [each.requires_grad_() for each in (hidden.detach(), up, down)]
    index = torch.tensor([[0, 2]], device="cuda").repeat(tokens, 1)
    pairs = Pairs.of_all(index, torch.ones_like(index).float(), 4)
    output = grouped_experts(inputs[0], pairs, ExpertWeights(up, None, down, None), Form(False, Activation.SILU))
    of_hidden, *of_weights = torch.autograd.grad(output, inputs, gradient)
    return [each.detach().float().cpu() for each in (output[-last:], of_hidden[-last:], *of_weights)]


def test_experts_reach_past_two_to_the_31_values(one):
    (far,), (near,) = one.run(_last_tokens, 2**20 + 64, 64), one.run(_last_tokens, 64, 64)
    torch.testing.assert_close(far, near, rtol=2e-2, atol=2e-2)
    assert [bool(each.any()) for each in far[-1]] == [True, False, True, False]
