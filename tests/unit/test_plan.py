"""Layouts and plans, which need no ranks."""

import peft
import pytest
import torch
import transformers
from cases import lora_model, make_model, with_lora
from hypothesis import given, settings
from hypothesis import strategies as st
from shapes import MODELS as SHAPES
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.module_tracker import ModuleTracker
from transformers.utils.quantization_config import QuantizationMethod

from hf_autotp.sharding.plan import build_plan
from hf_autotp.sharding.spec import ShardSpec, split_heads


@st.composite
def head_counts(draw):
    key_value = draw(st.integers(1, 8))
    query = key_value * draw(st.integers(1, 8))
    return query, key_value, draw(st.integers(1, query))


@settings(derandomize=True, deadline=None)
@given(head_counts())
def test_each_query_head_is_on_one_rank_with_the_key_value_head_that_it_reads(counts):
    query, key_value, tp = counts
    heads = split_heads(query, key_value, tp)

    assert [head for span in heads.query.spans for head in span] == list(range(query))
    for rank in range(tp):
        mine, read = heads.query.spans[rank], heads.key_value.spans[rank]
        local_reads = [read[index // heads.queries_per_key_value(rank)] for index in range(len(mine))]
        assert local_reads == [head // (query // key_value) for head in mine] != []


@settings(derandomize=True, deadline=None)
@given(head_counts(), st.sampled_from([0, 1]), st.sampled_from(["single", "packed", "grouped"]))
def test_cutting_joining_and_deepspeeds_map_agree(counts, dim, form):
    heads = split_heads(*counts)
    packed = ShardSpec.packed(heads.query, heads.key_value, heads.key_value)
    spec = {"single": heads.key_value, "packed": packed, "grouped": heads.grouped()}[form].scaled(2).along(dim)
    whole = torch.randn(spec.shape_with((3, 3), spec.total))
    shards = [spec.cut(whole, rank).contiguous() for rank in range(counts[2])]

    assert torch.equal(spec.join(shards), whole)
    assert torch.equal(spec.affine_map(whole.shape).rebuild(dict(enumerate(shards))), whole)


def test_a_large_model_is_planned_without_weights_and_its_shards_suit_tensor_cores():
    with torch.device("meta"):
        model = make_model(
            "qwen2", vocab_size=152064, intermediate_size=18944, num_attention_heads=28, num_key_value_heads=4
        )
    specs, layer = build_plan(model, 6).specs(), model.model.layers[0]

    assert specs[layer.mlp.down_proj]["weight"].sizes == (3160, 3160, 3160, 3160, 3152, 3152)
    assert specs[layer.self_attn.q_proj]["weight"].sizes == (16, 12, 16, 12, 28, 28)


def with_hook(family, name):
    model = make_model(family)
    model.get_submodule(name).register_forward_hook(lambda module, args, output: output - output.mean(1, keepdim=True))
    return model


def marked_quantised():
    """As transformers' quantisers mark a model. They need a GPU."""
    model = make_model()
    model.quantization_method = QuantizationMethod.BITS_AND_BYTES
    return model


@pytest.mark.parametrize(
    ("model", "tp", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), 2, "Linear cannot be split, for it is no transformers model.*autotp_size=1"),
        (lambda: lora_model(use_dora=True), 2, r"DoRA \(use_dora\) cannot be split.*autotp_size=1"),
        (lambda: lora_model(lora_bias=True), 2, "LoRA with lora_bias cannot be split"),
        (lambda: lora_model(target_modules=["q_proj"], trainable_token_indices={"up_proj": [3]}), 2, "projection"),
        (lambda: lora_model(alora_invocation_tokens=[3]), 2, "variant of LoRA .alora_invocation_tokens"),
        (lambda: lora_model(target_modules=["lm_head"]), 2, "LoRA on .*lm_head cannot be split.*modules_to_save"),
        (lambda: lora_model(target_modules=["embed_tokens"]), 2, "LoRA on .*embed_tokens cannot be split"),
        (lambda: peft.get_peft_model(make_model(), peft.IA3Config()), 2, "PEFT's IA3 cannot be split.*Use LoRA"),
        (lambda: with_lora(marked_quantised()), 2, r"A quantised model \(bitsandbytes\) cannot be split"),
        (lambda: with_hook("llama", "model.layers.1.mlp"), 2, "model.layers.1.mlp has a hook"),
        (lambda: with_hook("gpt2", "transformer.h.1.mlp.act"), 2, "transformer.h.1.mlp.act has a hook"),
        (make_model, 16, "autotp_size=16 is more than the model's 8 attention heads"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_with_the_reason(model, tp, message):
    with pytest.raises(ValueError, match=message):
        build_plan(model(), tp)


def test_a_hook_on_all_modules_is_refused_unless_it_is_torchs_own_tracker():
    model = make_model()
    with register_module_forward_hook(lambda *_: None), pytest.raises(ValueError, match="has a hook"):
        build_plan(model, 2)
    expected = build_plan(model, 2)
    with ModuleTracker():
        assert build_plan(model, 2) == expected


@pytest.mark.parametrize(
    ("name", "tp", "is_dealt"),
    [
        ("Qwen3-30B-A3B, 4 layers", 2, True),
        ("Qwen3-30B-A3B, 4 layers", 8, True),
        ("GPT-OSS-20B, 6 layers", 2, False),  # whose shards are wide
        ("GPT-OSS-20B, 6 layers", 4, True),
        ("GPT-OSS-20B, 6 layers", 32, False),  # where a rank would have one expert
        ("Mixtral, 2 layers", 4, False),
    ],
)
def test_the_experts_shapes_decide_whether_they_are_dealt(name, tp, is_dealt):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**SHAPES[name]))
    assert build_plan(model, tp).deals_experts == is_dealt
