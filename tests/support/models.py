"""The configs of the tests' models."""

VOCABULARY = 67  # no TP size divides it, nor the MLP width

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 4,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
FAMILIES = {
    "llama": {**_DECODER, "model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "mistral": {**_DECODER, "model_type": "mistral", "sliding_window": 5},
    "qwen2": {**_DECODER, "model_type": "qwen2", "tie_word_embeddings": True, "num_key_value_heads": 2},
    "qwen3": {**_DECODER, "model_type": "qwen3", "head_dim": 8},
    # Fused projections, and attention beside the MLP.
    "gpt_neox": {
        **{key: value for key, value in _DECODER.items() if key not in ("num_key_value_heads", "head_dim")},
        "model_type": "gpt_neox",
        "hidden_size": 40,
        "num_attention_heads": 5,
    },
    # SmolLM2's heads: uneven at TP 2, and fewer key-value heads than ranks at TP 4.
    "smol": {
        **_DECODER,
        "model_type": "llama",
        "hidden_size": 36,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
    },
}

_SEQ2SEQ = {"vocab_size": VOCABULARY, "d_model": 16, "decoder_start_token_id": 0, "pad_token_id": 0}
_T5 = {**_SEQ2SEQ, "model_type": "t5", "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 4, "dropout_rate": 0.0}
_GROUPED = {**_DECODER, "num_key_value_heads": 2}  # so that TP 4 copies them
_MIXTURE = {**_GROUPED, "intermediate_size": 48, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
_GEMMA = {
    **_GROUPED,
    "tie_word_embeddings": True,
    "final_logit_softcapping": 2.0,
    "attn_logit_softcapping": 1.0,
    "query_pre_attn_scalar": 4,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
}
_FALCON = {
    **{key: value for key, value in _DECODER.items() if key not in ("num_key_value_heads", "head_dim")},
    "model_type": "falcon",
}
# The other families that get everything, in each form that is split in another way.
MORE_FAMILIES = {
    "gemma2": {**_GEMMA, "model_type": "gemma2", "attn_implementation": "eager"},
    "gemma3": {**_GEMMA, "model_type": "gemma3_text"},
    "phi3": {**_GROUPED, "model_type": "phi3"},
    "olmo2": {**_GROUPED, "model_type": "olmo2"},
    "granite": {**_GROUPED, "model_type": "granite", "logits_scaling": 3.0, "embedding_multiplier": 2.0},
    "glm4": {**_GROUPED, "model_type": "glm4"},
    "multi-query falcon": _FALCON,
    "grouped falcon": {**_FALCON, "new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon with ALiBi": {**_FALCON, "alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    "mixtral": {**_MIXTURE, "model_type": "mixtral", "num_key_value_heads": 4, "num_local_experts": 3},
    "qwen3_moe": {
        **_MIXTURE,
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "moe_intermediate_size": 40,
        "mlp_only_layers": [0],
    },
    "gpt_oss": {**_MIXTURE, "model_type": "gpt_oss", "num_local_experts": 3, "sliding_window": 5},
    "deepseek_v3": {
        **_MIXTURE,
        **{"model_type": "deepseek_v3", "num_key_value_heads": 8, "first_k_dense_replace": 1},
        **{"q_lora_rank": 6, "kv_lora_rank": 8, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8},
        **{"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 40},
    },
    "t5": _T5,
    "flan-t5": {**_T5, "num_layers": 2, "num_heads": 6, "feed_forward_proj": "gated-gelu"},
}

_HYBRID = {**_GROUPED, "layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET = {
    **_HYBRID,
    **{"linear_num_key_heads": 5, "linear_num_value_heads": 10, "linear_key_head_dim": 4, "linear_value_head_dim": 6},
    "head_dim": 16,  # of which a quarter is rotated
}
_MULTI_AXIS = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_QWEN3_5 = {
    **_DELTA_NET,
    "model_type": "qwen3_5_text",
    "rope_parameters": {**_MULTI_AXIS, "partial_rotary_factor": 0.5},
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 3, "mamba_chunk_size": 4}
_GEMMA4 = {
    **_GROUPED,
    **{"model_type": "gemma4_text", "tie_word_embeddings": True, "final_logit_softcapping": 2.0, "sliding_window": 5},
    **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    **{"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY, "global_head_dim": 8},
}
MIXERS = {
    "qwen3.5": _QWEN3_5,
    "qwen3_next": {
        **_DELTA_NET,
        **{"model_type": "qwen3_next", "num_experts": 4, "num_experts_per_tok": 2},
        **{"moe_intermediate_size": 32, "shared_expert_intermediate_size": 18},
    },
    # Two groups of B and C: one for each rank at TP 2, and each shared by two ranks at TP 4.
    "nemotron_h": {
        **_GROUPED,
        **{"model_type": "nemotron_h", "num_hidden_layers": 3, "layers_block_type": ["mamba", "attention", "mlp"]},
        **{"mamba_num_heads": 6, "mamba_head_dim": 4, "ssm_state_size": 3, "n_groups": 2, "chunk_size": 4},
    },
    "granite4": {
        **_HYBRID,
        **_MAMBA,
        "model_type": "granitemoehybrid",
        "num_local_experts": 0,
        "shared_intermediate_size": 50,
        "logits_scaling": 3.0,
    },
    "falcon_h1": {
        **_GROUPED,
        **_MAMBA,
        **{"model_type": "falcon_h1", "mamba_d_ssm": 64, "mamba_rms_norm": True, "mamba_proj_bias": True},
        **{"ssm_in_multiplier": 1.5, "ssm_multipliers": [0.5, 1.5, 2.0, 0.7, 1.2], "lm_head_multiplier": 0.5},
    },
    "lfm2": {
        **_GROUPED,
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"],
        "conv_bias": True,
        "block_multiple_of": 2,
    },
}
# Families that are on no list of ours, so that their structure and the dry run decide what they get.
UNLISTED = {
    **MIXERS,
    "olmo3": {**_GROUPED, "model_type": "olmo3", "sliding_window": 5, "layer_types": _GEMMA["layer_types"]},
    "ministral3": {**_GROUPED, "model_type": "ministral3"},
    "smollm3": {**_GROUPED, "model_type": "smollm3", "no_rope_layers": [1, 0]},
    "cohere": {**_GROUPED, "model_type": "cohere", "logit_scale": 0.5},  # whose RoPE is interleaved
    "gemma4": _GEMMA4,
}

_GPT = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_TOWER = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 4, "patch_size": 2}
_QWEN_TOWER = {
    **{"hidden_size": 32, "intermediate_size": 20, "depth": 2, "num_heads": 4, "patch_size": 2},
    **{"out_hidden_size": 32, "num_position_embeddings": 16, "initializer_range": 0.1},
}
IMAGE_TOKEN = 2
_QWEN_TOKENS = {"image_token_id": IMAGE_TOKEN, "video_token_id": 1}
VISION_LANGUAGE = {
    "llava": {
        "model_type": "llava",
        "image_token_index": IMAGE_TOKEN,
        "vision_feature_layer": -1,
        "text_config": FAMILIES["llama"],
        "vision_config": {**_TOWER, "model_type": "clip_vision_model", "image_size": 4, "patch_size": 4},
    },
    "mistral3": {
        "model_type": "mistral3",
        "image_token_index": IMAGE_TOKEN,
        "text_config": UNLISTED["ministral3"],
        "vision_config": {**_TOWER, "model_type": "pixtral", "image_size": 8, "head_dim": 4},
    },
    "gemma3 with pictures": {
        **{"model_type": "gemma3", "image_token_index": IMAGE_TOKEN, "mm_tokens_per_image": 4},
        "text_config": MORE_FAMILIES["gemma3"],
        "vision_config": {**_TOWER, "image_size": 8, "vision_use_head": False},
    },
    "gemma4 with pictures": {
        **{"model_type": "gemma4", "image_token_id": IMAGE_TOKEN},
        "text_config": {**_GEMMA4, "use_bidirectional_attention": "vision"},
        "vision_config": {
            **_TOWER,
            "num_key_value_heads": 4,
            "head_dim": 4,
            "pooling_kernel_size": 2,
            "position_embedding_size": 8,
        },
    },
    "qwen3_vl": {
        **{"model_type": "qwen3_vl", **_QWEN_TOKENS},
        "text_config": {**_GROUPED, "head_dim": 8, "num_hidden_layers": 3, "rope_parameters": _MULTI_AXIS},
        "vision_config": {**_QWEN_TOWER, "deepstack_visual_indexes": [0, 1]},
    },
    # Its experts' weights are square, so that no shape would show them transposed.
    "qwen3_vl_moe": {
        **{"model_type": "qwen3_vl_moe", **_QWEN_TOKENS},
        "text_config": {
            **{**_GROUPED, "head_dim": 8, "rope_parameters": _MULTI_AXIS},
            **{"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        },
        "vision_config": {**_QWEN_TOWER, "deepstack_visual_indexes": [0]},
    },
    "qwen3.5 with pictures": {
        "model_type": "qwen3_5",
        **_QWEN_TOKENS,
        "text_config": _QWEN3_5,
        "vision_config": _QWEN_TOWER,
    },
}
_SPARSE_ATTENTION = {  # each query reads four keys
    **MORE_FAMILIES["deepseek_v3"],
    **{"index_n_heads": 8, "index_head_dim": 8, "index_topk": 4, "mlp_layer_types": ["dense", "sparse"]},
}
MODELS = {
    **FAMILIES,
    **MORE_FAMILIES,
    **UNLISTED,
    **VISION_LANGUAGE,
    "qwen3.5_moe": {
        **_QWEN3_5,
        **{"model_type": "qwen3_5_moe_text", "num_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5},
        **{"moe_intermediate_size": 32, "shared_expert_intermediate_size": 18},
    },
    "dbrx": {
        **{"model_type": "dbrx", "vocab_size": VOCABULARY, "d_model": 32, "n_heads": 8, "n_layers": 2},
        "attn_config": {"kv_n_heads": 4, "rope_theta": 100.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 50, "moe_num_experts": 3, "moe_top_k": 2},
        "initializer_range": 0.1,
    },
    "jetmoe": {
        **{key: value for key, value in _DECODER.items() if key not in ("num_attention_heads", "head_dim")},
        **{"model_type": "jetmoe", "kv_channels": 6, "num_key_value_heads": 3, "num_local_experts": 3},
    },
    **{name: {**_SPARSE_ATTENTION, "model_type": name} for name in ("deepseek_v32", "glm_moe_dsa")},
    "bart": {
        **_SEQ2SEQ,
        "model_type": "bart",
        "dropout": 0.0,
        "max_position_embeddings": 32,
        **{f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")},
    },
    "gpt2": {
        **_GPT,
        **{"model_type": "gpt2", "n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": 32},
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    },
    "bloom": {**_GPT, "model_type": "bloom", "hidden_size": 24, "n_layer": 2, "n_head": 6, "initializer_range": 0.1},
    "mpt": {**_GPT, "model_type": "mpt", "d_model": 24, "n_layers": 2, "n_heads": 6, "initializer_range": 0.1},
    "apertus": {**_DECODER, "model_type": "apertus"},  # whose activation learns
    "bitnet": {**_DECODER, "model_type": "bitnet"},  # with norms inside its blocks
    "bert": {
        **_DECODER,
        **{"model_type": "bert", "max_position_embeddings": 32, "tie_word_embeddings": True},
        **dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0),
    },
    "jamba": {  # whose mixer is the first Mamba's, which has no heads
        **_DECODER,
        **{"model_type": "jamba", "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    },
}
