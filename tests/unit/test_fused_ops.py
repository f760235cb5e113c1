"""The fused RMSNorm and RoPE compute what the families' own do, and give way to a user's patches."""

from functools import wraps

import pytest
import torch
from cases import make_model, make_rows, pad_rows
from operations import Calls, nodes_behind
from transformers.models.llama import modeling_llama

from hf_autotp.parallel.fused_ops import use_fused_ops


def logits_and_operations(model):
    with Calls() as calls:
        logits = model(**pad_rows(make_rows(2))).logits
    return logits, calls.counts


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral", "granite"])
def test_the_same_logits_from_fused_operations(family):
    model = make_model(family)
    expected, before = logits_and_operations(model)
    use_fused_ops(model)
    logits, after = logits_and_operations(model)

    torch.testing.assert_close(logits, expected)
    assert after["rms_norm"] >= 5
    assert nodes_behind(logits)["_RopeBackward"] == 2
    assert after["rsqrt"] == 0 < before["rsqrt"]


def test_rotary_tables_for_a_part_of_a_head_are_refused():
    model = make_model()
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq[:1]
    use_fused_ops(model)
    with pytest.raises(ValueError, match="rotary tables have 2 features"):
        model(**pad_rows(make_rows(2)))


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
    ],
)
def test_a_patched_function_stays_in_force(owner, name, monkeypatch):
    original = getattr(owner, name)

    @wraps(original)
    def doubled(*args, **kwargs):
        result = original(*args, **kwargs)
        return (2 * result[0], result[1]) if isinstance(result, tuple) else 2 * result

    monkeypatch.setattr(owner, name, doubled)
    model = make_model()
    expected, _ = logits_and_operations(model)
    use_fused_ops(model)

    torch.testing.assert_close(logits_and_operations(model)[0], expected)
