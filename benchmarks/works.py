"""What the benchmark measures: each work in our layout, and with the fastest flags that a Trainer user has."""

from dataclasses import dataclass, replace
from math import gcd
from typing import Any

from shapes import LORA

RANKS = 8
BATCH_KEYS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"

OFFLOADED = {"none": [], "optimizer": ["offload_optimizer"], "all": ["offload_optimizer", "offload_param"]}


@dataclass(frozen=True)
class Setup:
    name: str
    library: str  # transformers, hf_autotp, trl or hf_autotp.trl
    tp_size: int = 1
    zero_stage: int | None = None  # None: no DeepSpeed config
    fsdp: bool = False
    liger: bool = False
    compiles_layers: bool = False
    fp8: str | None = None  # the scaling of its FP8 matmuls, which for a peer are torchao's
    switches: tuple[tuple[str, bool], ...] = ()  # further arguments of ours
    offload: str = "none"  # or "optimizer", or "all"

    @property
    def is_ours(self) -> bool:
        return self.library.startswith("hf_autotp")

    @property
    def label(self) -> str:
        return self.name.format(tp=self.tp_size)

    def arguments(self) -> dict[str, Any]:
        if self.fsdp:
            return {"fsdp": True, "fsdp_config": {"reshard_after_forward": True}, "use_liger_kernel": self.liger}
        if self.is_ours:
            flags = {"autotp_size": self.tp_size, "autotp_fp8": self.fp8 is not None, **dict(self.switches)}
            zero = {"stage": self.zero_stage, **{key: {"device": "cpu"} for key in OFFLOADED[self.offload]}}
            return flags if self.zero_stage is None else flags | {"deepspeed": {"zero_optimization": zero}}
        config = {
            **dict.fromkeys([*BATCH_KEYS, "gradient_clipping"], "auto"),
            "bf16": {"enabled": "auto"},
            "zero_optimization": {"stage": self.zero_stage, "overlap_comm": self.zero_stage == 3},  # its defaults
        }
        if self.tp_size > 1:
            config["tensor_parallel"] = {"autotp_size": self.tp_size}
        return {"deepspeed": config, "use_liger_kernel": self.liger}


def ours(tp_size: int, zero_stage: int | None = None, offload: str = "none", **switches: bool) -> Setup:
    return Setup("TP {tp}", "hf_autotp", tp_size, zero_stage, switches=tuple(switches.items()), offload=offload)


def with_fp8(setup: Setup) -> Setup:
    return replace(setup, name="TP {tp}, FP8", fp8="rowwise")


FSDP_LIGER = Setup("FSDP2 + Liger", "transformers", fsdp=True, liger=True)
FSDP_COMPILED = Setup("FSDP2, compiled", "transformers", fsdp=True, compiles_layers=True)
ZERO_LIGER = Setup("ZeRO-1 + Liger", "transformers", zero_stage=1, liger=True)
STOCK_AUTOTP = Setup("stock AutoTP {tp}", "transformers", 4, zero_stage=2)
OUR_SFT = Setup("TP {tp}, SFTTrainer", "hf_autotp.trl", 4)
OUR_TRL = Setup("TP {tp}", "hf_autotp.trl", 4)
TRL_ZERO3 = Setup("TRL, ZeRO-3", "trl", zero_stage=3)
TRL_LIGER = replace(TRL_ZERO3, name="TRL, ZeRO-3 + Liger", liger=True)


@dataclass(frozen=True)
class Run:
    """All that decides one measurement."""

    model: str
    setup: Setup
    length: int
    micro_batch: int
    accumulation: int = 1
    checkpointing: bool = False
    lora_dropout: float | None = None  # None: all weights are trained
    link: str | None = "NVLink"  # None: collectives take no time
    ranks: int = RANKS
    four_bit: bool = False  # the base under LoRA
    method: str | None = None  # DPO, where a row is a pair, or Distillation. Each has a second model of the same shape.
    generated: int = 0  # the tokens of each row that the model generates itself
    first_ranks_share: float | None = None  # of the routed rows, over an even one. None: as the random routers choose.
    patches: int = 0  # of the square picture in each row
    optimizer: str = "adamw_torch_fused"

    @property
    def rows(self) -> int:
        """Returns the rows of a step, over all ranks."""
        return self.micro_batch * self.accumulation * self.ranks // self.setup.tp_size

    @property
    def tokens(self) -> int:
        return self.rows * self.length * (2 if self.method == "DPO" else 1)


@dataclass(frozen=True)
class Work:
    ours: Run
    peer: Run | None

    def over(self, link: str) -> "Work":
        return Work(replace(self.ours, link=link), None if self.peer is None else replace(self.peer, link=link))

    def on_real_ranks(self, ranks: int) -> "Work":
        """Returns the work for a machine's own GPUs and links. With fewer GPUs than its TP size, they are one group."""

        def fitted(setup: Setup) -> Setup:
            return replace(setup, tp_size=gcd(setup.tp_size, ranks))

        run = replace(self.ours, setup=fitted(self.ours.setup), ranks=ranks, link=None)
        return Work(run, None) if self.peer is None else against(fitted(self.peer.setup), run, self.peer.micro_batch)


def against(peer: Setup, run: Run, micro_batch: int = 1) -> Work:
    """Gives the peer the same rows a step, or one for each of its replicas if that is more."""
    own_rows = max(1, run.rows * peer.tp_size // run.ranks)
    return Work(run, replace(run, setup=peer, micro_batch=micro_batch, accumulation=own_rows // micro_batch))


def in_fp8(work: Work, peers_scaling: str | None = None) -> Work:
    """Has our run multiply in FP8. The peer stays in bf16, unless it is given a scaling for torchao."""
    assert work.peer is not None
    run = replace(work.ours, setup=with_fp8(work.ours.setup))
    if peers_scaling is None:
        return Work(run, work.peer)
    torchao = replace(FSDP_LIGER, name=f"FSDP2, torchao {peers_scaling}", compiles_layers=True, fp8=peers_scaling)
    return Work(run, replace(work.peer, setup=torchao))


QWEN, LLAMA = "Qwen2.5-7B", "Llama-3-8B"
MICRO_1, MICRO_4 = Run(QWEN, ours(4), 4096, 1, 4), Run(QWEN, ours(4), 4096, 4)
DISTILLATION = Run(QWEN, OUR_TRL, 4096, 4, 2, method="Distillation")
EXPERTS = Run("Qwen3-30B-A3B, 12 layers", ours(4), 4096, 4, 4)
GPT_OSS = Run("GPT-OSS-20B, 6 layers", ours(4), 1024, 16, 2, first_ranks_share=1)  # whose attention is eager
HALF_A_MILLION = Run("Llama-3-8B, 2 layers", ours(8), 524288, 1, checkpointing=True)
LONG_ROWS = ours(8, autotp_offload_activations=True, autotp_keep_attention=True)
WORKS = {
    "qwen-7b-micro-batch-1": against(FSDP_LIGER, MICRO_1),
    "qwen-7b": against(FSDP_LIGER, MICRO_4),
    "qwen-7b-32-rows": against(FSDP_LIGER, Run(QWEN, ours(4), 4096, 4, 4), micro_batch=2),
    "qwen-32b": against(FSDP_LIGER, Run("Qwen3-32B, 16 layers", ours(8), 4096, 4, 2)),
    "llama-8b-8k-tokens": against(FSDP_LIGER, Run(LLAMA, ours(8), 8192, 1, 8)),
    "llama-8b-32k-tokens": against(FSDP_LIGER, Run(LLAMA, ours(8), 32768, 1, checkpointing=True)),
    "qwen-7b-lora-micro-batch-1": against(ZERO_LIGER, replace(MICRO_1, lora_dropout=0)),
    "qwen-7b-lora": against(ZERO_LIGER, replace(MICRO_4, lora_dropout=0)),
    "qwen-7b-lora-dropout": against(ZERO_LIGER, replace(MICRO_4, lora_dropout=LORA["lora_dropout"])),
    "qwen-7b-qlora-micro-batch-1": against(ZERO_LIGER, replace(MICRO_1, lora_dropout=0, four_bit=True)),
    "qwen-7b-qlora": against(ZERO_LIGER, replace(MICRO_4, lora_dropout=0, four_bit=True)),
    "qwen-7b-no-tp": against(ZERO_LIGER, Run(QWEN, ours(1), 4096, 1, 4)),
    "qwen-7b-against-stock-autotp": against(STOCK_AUTOTP, MICRO_1),
    "qwen-moe": against(FSDP_LIGER, EXPERTS, micro_batch=2),
    "qwen-moe-even-routing": Work(replace(EXPERTS, first_ranks_share=1), None),
    "qwen-moe-skewed-routing": Work(replace(EXPERTS, first_ranks_share=2), None),
    "qwen-moe-split-by-features": Work(replace(EXPERTS, setup=ours(4, autotp_deal_experts=False)), None),
    "gpt-oss": Work(GPT_OSS, None),
    "mixtral": Work(Run("Mixtral, 4 layers", ours(4), 4096, 4, 2), None),
    "gemma3": against(FSDP_LIGER, Run("Gemma-3-12B, 24 layers", ours(4), 4096, 2, 2)),
    "olmo3": against(FSDP_LIGER, Run("Olmo-3-7B", ours(4), 4096, 2, 2)),
    "ministral3": against(FSDP_COMPILED, Run("Ministral-3-8B", ours(4), 4096, 2, 2)),  # which Liger lacks
    "qwen3.5": against(FSDP_LIGER, Run("Qwen3.5-9B, 8 layers", ours(4), 4096, 2, 2)),
    "llama-512k-tokens": Work(HALF_A_MILLION, None),
    "llama-512k-tokens-offloaded": Work(replace(HALF_A_MILLION, setup=LONG_ROWS), None),
    "sft": against(FSDP_LIGER, replace(MICRO_1, setup=OUR_SFT)),
    "dpo": against(TRL_LIGER, Run(QWEN, OUR_TRL, 2048, 4, 2, method="DPO"), micro_batch=2),
    "distillation": against(TRL_LIGER, DISTILLATION, micro_batch=2),
    "distillation-generating": against(TRL_LIGER, replace(DISTILLATION, length=512, generated=128), micro_batch=2),
}
for name in ("qwen-7b-32-rows", "qwen-32b"):
    WORKS[f"{name}-fp8"] = in_fp8(WORKS[name])
    for scaling in ("rowwise", "tensorwise"):
        WORKS[f"{name}-fp8-against-{scaling}"] = in_fp8(WORKS[name], scaling)
for name in ("qwen-7b-micro-batch-1", "qwen-7b", "qwen-7b-32-rows", "qwen-7b-lora"):
    WORKS[f"{name}-pcie"] = WORKS[name].over("PCIe")
for name in ("dpo", "distillation", "distillation-generating"):
    WORKS[f"{name}-against-plain-trl"] = against(TRL_ZERO3, WORKS[name].ours, micro_batch=2)
CHECK = against(Setup("ZeRO-1", "transformers", zero_stage=1), Run("Qwen2.5, 2 small layers", ours(2), 128, 2, 2))
