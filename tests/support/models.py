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

_GPT = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_TOWER = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGE_TOKEN = 2
MODELS = {
    **FAMILIES,
    **MORE_FAMILIES,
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
    "bamba": {
        **_DECODER,
        **{"model_type": "bamba", "attn_layer_indices": [1]},
        **{"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 4},
    },
    "bert": {
        **_DECODER,
        **{"model_type": "bert", "max_position_embeddings": 32, "tie_word_embeddings": True},
        **dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0),
    },
    "llava": {
        "model_type": "llava",
        "image_token_index": IMAGE_TOKEN,
        "vision_feature_layer": -1,
        "text_config": FAMILIES["llama"],
        "vision_config": {**_TOWER, "model_type": "clip_vision_model", "image_size": 4, "patch_size": 4},
    },
}
