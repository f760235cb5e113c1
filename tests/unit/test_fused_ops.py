"""Each fused op computes what the module that it replaces does, and gives way to a user's patches."""

import pickle
from copy import deepcopy
from functools import wraps

import pytest
import torch
from cases import make_model, make_rows, pad_rows
from operations import Calls, nodes_behind
from releases import needs, needs_default_kernels
from transformers.models.llama import modeling_llama

from hf_autotp.mesh import Group
from hf_autotp.parallel.apply import apply_plan
from hf_autotp.sharding.plan import plan_without_tp

ALL = ["norms", "RoPE", "gated MLPs"]
FUSED_OPS = {
    **dict.fromkeys(["llama", "qwen2", "qwen3", "qwen3_moe", "granite", "ministral3", "olmo3"], ALL),
    "deepseek_v3": ["norms", "gated MLPs"],
    **dict.fromkeys(["gemma2", "gemma3", "gemma4", "phi3", "glm4", "lfm2", "falcon_h1"], ALL),
    **{name: ["norms", "RoPE"] for name in ("mixtral", "gpt_oss", "apertus")},
    "qwen3.5": [*ALL, "delta rule"],
    "cohere": ["RoPE", "gated MLPs"],
    "gpt_neox": ["RoPE"],
    "t5": ["norms"],
}


def use_fused_ops(model):
    plan = plan_without_tp(model)
    apply_plan(model, plan, Group(range(1), 0))
    return plan


def logits_and_operations(model):
    with Calls() as calls:
        logits = model(**pad_rows(make_rows(2))).logits
    return logits, calls.counts


@pytest.mark.parametrize("family", FUSED_OPS)
def test_the_same_logits_and_gradients_from_fused_operations(family):
    def results(model):
        logits, _ = logits_and_operations(model)
        gradients = torch.autograd.grad(logits.square().mean(), list(model.parameters()), materialize_grads=True)
        return logits, gradients

    model = make_model(family)
    expected = results(model)
    plan = use_fused_ops(model)
    logits, gradients = results(model)

    torch.testing.assert_close((logits, gradients), expected, rtol=1e-4, atol=1e-4)
    assert (plan.fused_ops, plan.remarks) == (FUSED_OPS[family], [])
    nodes = nodes_behind(logits)
    assert (nodes["_RopeBackward"] > 0) == ("RoPE" in plan.fused_ops)
    assert (nodes["_GluBackward"] + nodes["_GluLinearBackward"] > 0) == ("gated MLPs" in plan.fused_ops)


def test_a_norm_runs_as_one_operation():
    model = make_model()
    _, before = logits_and_operations(model)
    use_fused_ops(model)
    _, after = logits_and_operations(model)

    assert after["rms_norm"] == before["rsqrt"] == 5
    assert after["rsqrt"] == 0


def test_rotary_tables_for_a_part_of_a_head_fail_as_they_do_in_a_family_that_turns_whole_heads():
    model = make_model()
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq[:1]
    use_fused_ops(model)
    with pytest.raises(RuntimeError, match="must match the size"):
        model(**pad_rows(make_rows(2)))


PICKLED = pytest.param(
    lambda model: pickle.loads(pickle.dumps(model)), marks=needs("transformers", "5.27", "cannot pickle this model")
)


@pytest.mark.parametrize("copy", [deepcopy, PICKLED], ids=["deep", "pickled"])
def test_a_copy_of_a_fused_model_uses_its_own_weights(copy):
    model = make_model("qwen3.5")
    expected, _ = logits_and_operations(model)
    use_fused_ops(model)
    copied = copy(model)
    for parameter in model.parameters():
        parameter.data.zero_()

    torch.testing.assert_close(logits_and_operations(copied)[0], expected, rtol=1e-4, atol=1e-4)


@needs_default_kernels
def test_the_hubs_kernels_do_not_displace_ours_when_the_mode_changes(tmp_path):
    make_model("qwen3.5").save_pretrained(tmp_path)
    model = type(make_model("qwen3.5")).from_pretrained(tmp_path)
    assert model.use_kernels
    forwards = {module: module.forward for module in use_fused_ops(model).fusions}

    assert {module: module.forward for module in forwards} == forwards
    model.train()
    assert {module: module.forward for module in forwards} == forwards


def test_training_after_a_first_call_in_inference_mode():
    model, batch = make_model(head_dim=6), pad_rows(make_rows(2))
    use_fused_ops(model)
    with torch.inference_mode():
        model(**batch)
    model(**batch).loss.backward()

    assert model.model.layers[0].self_attn.q_proj.weight.grad.any()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_llama, "apply_rotary_pos_emb"),
        (modeling_llama.LlamaAttention, "forward"),
        (modeling_llama.LlamaRMSNorm, "forward"),
        (modeling_llama.LlamaMLP, "forward"),
    ],
)
@pytest.mark.parametrize("is_patched_first", [True, False])
def test_a_patched_function_stays_in_force(owner, name, is_patched_first, monkeypatch):
    original = getattr(owner, name)

    @wraps(original)
    def doubled(*args, **kwargs):
        result = original(*args, **kwargs)
        return (2 * result[0], result[1]) if isinstance(result, tuple) else 2 * result

    model = make_model()
    if not is_patched_first:
        use_fused_ops(model)
    monkeypatch.setattr(owner, name, doubled)
    if is_patched_first:
        use_fused_ops(model)

    torch.testing.assert_close(logits_and_operations(model)[0], logits_and_operations(make_model())[0])
