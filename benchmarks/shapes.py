"""The true shapes of the benchmarks' models, whose weights are random."""

from copy import deepcopy
from typing import Any

import transformers

LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
NF4 = {
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
    "bnb_4bit_compute_dtype": "bfloat16",
}


def _neox(width: int, layers: int, heads: int, vocabulary: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": vocabulary}
    return {"model_type": "gpt_neox", **sizes, "num_hidden_layers": layers, "num_attention_heads": heads}


def _decoder(kind: str, width: int, mlp: int, layers: int, heads: tuple[int, int], vocabulary: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return {"model_type": kind, **sizes, "num_attention_heads": heads[0], "num_key_value_heads": heads[1]}


def _t5(width: int, mlp: int, heads: int) -> dict[str, Any]:
    sizes = {"d_model": width, "d_ff": mlp, "d_kv": 64, "num_heads": heads, "num_layers": 24, "vocab_size": 32128}
    return {"model_type": "t5", **sizes, "feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0}


def _with_tower(kind: str, text: dict[str, Any], sections: list[int], **tower: Any) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}
    tower["out_hidden_size"] = text["hidden_size"]
    return {"model_type": kind, "text_config": text | {"rope_parameters": rope}, "vision_config": tower}


_QWEN3_EXPERTS = {"head_dim": 128, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
_GPT_OSS_EXPERTS = {"head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4}
_GEMMA3 = {"head_dim": 256, "sliding_window": 1024, "tie_word_embeddings": False}

MODELS = {
    "Qwen2.5-7B": _decoder("qwen2", 3584, 18944, 28, (28, 4), 152064),
    "Qwen2.5, 2 small layers": _decoder("qwen2", 128, 256, 2, (4, 2), 512),
    "Llama-3-8B": _decoder("llama", 4096, 14336, 32, (32, 8), 128256),
    "Llama-2-70B": _decoder("llama", 8192, 28672, 80, (64, 8), 32000),
    "Mixtral, 2 layers": _decoder("mixtral", 4096, 14336, 2, (32, 8), 32000),
    "Mixtral, 4 layers": _decoder("mixtral", 4096, 14336, 4, (32, 8), 32000),
    "GPT-OSS-20B, 6 layers": _decoder("gpt_oss", 2880, 2880, 6, (64, 8), 201088) | _GPT_OSS_EXPERTS,
    "Llama-3-8B, 2 layers": _decoder("llama", 4096, 14336, 2, (32, 8), 128256),
    "Qwen3-32B, 16 layers": _decoder("qwen3", 5120, 25600, 16, (64, 8), 151936) | {"head_dim": 128},
    "Qwen3-30B-A3B, 4 layers": _decoder("qwen3_moe", 2048, 6144, 4, (32, 4), 151936) | _QWEN3_EXPERTS,
    "Qwen3-30B-A3B, 12 layers": _decoder("qwen3_moe", 2048, 6144, 12, (32, 4), 151936) | _QWEN3_EXPERTS,
    "Qwen3.5-9B, 8 layers": _decoder("qwen3_5_text", 4096, 12288, 8, (16, 4), 248320) | {"head_dim": 256},
    "Gemma-3-12B, 24 layers": _decoder("gemma3_text", 3840, 15360, 24, (16, 8), 262208) | _GEMMA3,
    "Olmo-3-7B": _decoder("olmo3", 4096, 11008, 32, (32, 32), 100278),
    "Ministral-3-8B": _decoder("ministral3", 4096, 14336, 34, (32, 8), 131072) | {"head_dim": 128},
    "Qwen2.5-3B": _decoder("qwen2", 2048, 11008, 36, (16, 2), 151936) | {"tie_word_embeddings": True},
    "Llama-3.2-1B": _decoder("llama", 2048, 8192, 16, (32, 8), 128256) | {"tie_word_embeddings": True},
    "Llama-3.2-3B": _decoder("llama", 3072, 8192, 28, (24, 8), 128256) | {"tie_word_embeddings": True},
    "Llama-2-70B, 16 layers": _decoder("llama", 8192, 28672, 16, (64, 8), 32000),
    "Mistral-7B, 16 layers": _decoder("mistral", 4096, 14336, 16, (32, 8), 32768) | {"sliding_window": None},
    "Qwen3-14B, 10 layers": _decoder("qwen3", 5120, 17408, 10, (40, 8), 151936) | {"head_dim": 128},
    "Qwen3.5-4B, 12 layers": _decoder("qwen3_5_text", 2560, 9216, 12, (16, 4), 248320) | {"head_dim": 256},
    "OLMoE-1B-7B, 8 layers": _decoder("olmoe", 2048, 1024, 8, (16, 16), 50304),
    "Qwen3-VL-2B": _with_tower(
        "qwen3_vl",
        _decoder("qwen3_vl_text", 2048, 6144, 28, (16, 8), 151936),
        [24, 20, 20],
        depth=24,
        hidden_size=1024,
        intermediate_size=4096,
        deepstack_visual_indexes=[5, 11, 17],
    ),
    "Qwen2.5-VL-3B": _with_tower(
        "qwen2_5_vl",
        _decoder("qwen2_5_vl_text", 2048, 11008, 36, (16, 2), 151936),
        [16, 24, 24],
        hidden_size=1280,
        intermediate_size=3420,
    ),
    "Flan-T5-xl": _t5(2048, 5120, 32),
    "Flan-T5-xxl": _t5(4096, 10240, 64),
    "Pythia-1b": _neox(2048, 16, 8, 50304),
    "Pythia-2.8b": _neox(2560, 32, 32, 50304),
    "Pythia-6.9b": _neox(4096, 32, 32, 50432),
    "Pythia-12b": _neox(5120, 36, 40, 50688),
    "GPT-NeoX-20b": _neox(6144, 44, 64, 50432),
    "Falcon-40B": {
        "model_type": "falcon",
        "hidden_size": 8192,
        "num_hidden_layers": 60,
        "num_attention_heads": 128,
        "num_kv_heads": 8,
        "new_decoder_architecture": True,
        "vocab_size": 65024,
    },
}


def config_of(model: str, **changes: Any) -> Any:
    return transformers.AutoConfig.for_model(**deepcopy(MODELS[model]) | changes)
