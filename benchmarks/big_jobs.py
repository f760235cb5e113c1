"""The jobs whose GPU memory users have published, with the true shapes of their models."""

from dataclasses import dataclass
from typing import Any

LENGTH = 512  # tokens in a row, and in an encoder-decoder's labels
LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


def _neox(width: int, layers: int, heads: int, vocabulary: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": vocabulary}
    return {"model_type": "gpt_neox", **sizes, "num_hidden_layers": layers, "num_attention_heads": heads}


MODELS = {
    "Flan-T5-xxl": {
        "model_type": "t5",
        "d_model": 4096,
        "d_ff": 10240,
        "d_kv": 64,
        "num_heads": 64,
        "num_layers": 24,
        "feed_forward_proj": "gated-gelu",
        "vocab_size": 32128,
        "decoder_start_token_id": 0,
    },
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
    "Llama-2-70B": {
        "model_type": "llama",
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "vocab_size": 32000,
    },
}


@dataclass(frozen=True)
class Job:
    model: str
    training: str  # "full", "full, optimizer offload" or "LoRA"
    gpus: int
    published_gb: float | None
    room_gb: float  # to set aside for it on the GPU, which several jobs share
    tp_size: int = 1  # 1 runs under ZeRO-3, beside the stock stack. More runs under ZeRO-1.


OFFLOAD = "full, optimizer offload"
JOBS = [
    Job("Flan-T5-xxl", OFFLOAD, 8, 33, 14),
    Job("Flan-T5-xxl", "full", 8, 48, 40),
    Job("Flan-T5-xxl", "full", 16, None, 24),
    Job("Flan-T5-xxl", "full", 32, None, 16),
    Job("Pythia-1b", "full", 3, 11.5, 13),
    Job("Pythia-1b", OFFLOAD, 3, 5, 6),
    Job("Pythia-2.8b", OFFLOAD, 3, 10.5, 8),
    Job("Pythia-2.8b", "LoRA", 3, 4.5, 7),
    Job("Pythia-6.9b", "LoRA", 3, 8.5, 10),
    Job("Pythia-12b", "LoRA", 3, 12.5, 14),
    Job("GPT-NeoX-20b", "LoRA", 3, 18.5, 21),
    Job("GPT-NeoX-20b", "LoRA", 8, 10.5, 12),
    Job("Falcon-40B", "LoRA", 8, 22, 21),
    Job("Llama-2-70B", "LoRA", 8, 28, 28),
    Job("Llama-2-70B", "LoRA", 8, 28, 24, tp_size=8),
]
