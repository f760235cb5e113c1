"""Settings for the model types whose default config leaves out a needed value, or a kind of layer or a tower."""

_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_HALF_ROTATED = {"head_dim": 128, "rope_parameters": {**_ROPE, "partial_rotary_factor": 0.5}}
_CONVOLVING = {"layer_types": ["conv", "full_attention"] * 16}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}

SETTINGS = {
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model", "patch_size": 14}},
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "gemma4": {"vision_config": {}, "text_config": {"num_kv_shared_layers": 12}},
    "gemma4_text": {
        **{"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 704},
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 2},
    },
    "gemma4_unified": {"vision_config": {}},
    **{name: {"text_config": _HALF_ROTATED} for name in ("glm46v", "glm4v", "glm4v_moe", "glmga")},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8, "moe_topk": 2},
    "lfm2": _CONVOLVING,
    "lfm2_vl": {"text_config": _CONVOLVING},
    "lfm2_moe": _CONVOLVING,
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "nemotron_h": {"moe_latent_size": 1024},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"is_decoder": True},
    "xmod": {"default_language": "en_XX"},
}
