"""What the benchmark measures: each work, and the ways in which a Trainer user could run it."""

from dataclasses import dataclass
from typing import Any

RANKS = 8

MODELS = {
    "Qwen2.5-7B": {
        "model_type": "qwen2",
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "tie_word_embeddings": False,
    },
}


@dataclass(frozen=True)
class Setup:
    library: str
    tp_size: int
    zero_stage: int | None = None  # None: no DeepSpeed config, only the flag
    liger: bool = False

    def arguments(self) -> dict[str, Any]:
        if self.zero_stage is None:
            return {"autotp_size": self.tp_size, "use_liger_kernel": self.liger}
        batch_keys = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
        config = {
            **dict.fromkeys([*batch_keys, "gradient_clipping"], "auto"),
            "bf16": {"enabled": "auto"},
            "zero_optimization": {"stage": self.zero_stage, "overlap_comm": False},
            "tensor_parallel": {"autotp_size": self.tp_size},
        }
        return {"deepspeed": config, "use_liger_kernel": self.liger}


@dataclass(frozen=True)
class Work:
    model: str
    rows: int  # a step, over all ranks
    length: int
    micro_batch: int
    setups: dict[str, Setup]  # the first is the baseline


WORKS = {
    "lean": Work(
        "Qwen2.5-7B",
        rows=8,
        length=4096,
        micro_batch=1,
        setups={
            "stock AutoTP 4, ZeRO-2": Setup("transformers", 4, zero_stage=2),
            "hf_autotp 4, ZeRO-2": Setup("hf_autotp", 4, zero_stage=2),
            "hf_autotp 4, flag alone": Setup("hf_autotp", 4),
            "stock ZeRO-2 + Liger, no TP": Setup("transformers", 1, zero_stage=2, liger=True),
        },
    ),
}
