"""What the benchmark measures: each work, and the ways in which a Trainer user could run it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

RANKS = 8


@dataclass(frozen=True)
class Setup:
    library: str  # transformers, hf_autotp, or hf_autotp.trl for its SFTTrainer
    tp_size: int
    zero_stage: int | None = None  # None: no DeepSpeed config, only the flag
    liger: bool = False

    @property
    def name(self) -> str:
        stack = {"transformers": "stock AutoTP", "hf_autotp.trl": "hf_autotp SFT"}.get(self.library, self.library)
        zero = "flag alone" if self.zero_stage is None else f"ZeRO-{self.zero_stage}"
        liger = " + Liger" * self.liger
        is_plain = self.library == "transformers" and self.tp_size == 1
        return f"stock {zero}{liger}, no TP" if is_plain else f"{stack} {self.tp_size}, {zero}{liger}"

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
class Run:
    """All that decides one measurement."""

    model: str
    setup: Setup
    length: int
    micro_batch: int
    accumulation: int = 1
    checkpointing: bool = False
    lora: bool = False


@dataclass(frozen=True)
class Work:
    model: str
    rows: int  # a step, over all ranks
    length: int
    micro_batch: int
    setups: list[Setup]  # the first that fits is the baseline
    checkpointing: bool = False
    lora: bool = False

    def run_of(self, setup: Setup) -> Run:
        """Each replica takes a row, even if that makes more than `rows`."""
        own = max(1, self.rows * setup.tp_size // RANKS)
        micro_batch = min(self.micro_batch, own)
        return Run(self.model, setup, self.length, micro_batch, own // micro_batch, self.checkpointing, self.lora)


stock, ours, our_sft = (partial(Setup, library) for library in ("transformers", "hf_autotp", "hf_autotp.trl"))
WITHOUT_TP = [stock(1, 2, liger=True), stock(1, 3)]
WORKS = {
    "lean": Work("Qwen2.5-7B", 8, 4096, 1, [stock(4, 2), ours(4, 2), ours(4), our_sft(4), *WITHOUT_TP]),
    "fast": Work("Qwen2.5-7B", 8, 4096, 4, [stock(4, 2, liger=True), ours(4), *WITHOUT_TP]),
    "wide": Work("Llama-3-8B", 8, 8192, 1, [stock(8, 1), ours(8), *WITHOUT_TP]),
    "long": Work("Llama-3-8B", 1, 32768, 1, [stock(1, 3, liger=True), stock(1, 3), ours(8)], checkpointing=True),
    "longest": Work("Llama-3-8B", 1, 131072, 1, [stock(1, 3), ours(8)], checkpointing=True),
    "lora": Work("Qwen2.5-7B", 8, 4096, 1, [stock(1, 3), ours(4)], lora=True),
    "lora-fast": Work("Qwen2.5-7B", 8, 4096, 4, [stock(1, 3), ours(4)], lora=True),
}
