"""Tells which terms of an estimate no GPU run has checked. A test holds the two lists to benchmarks/measured.jsonl."""

from hf_autotp.planner.machines import Hardware
from hf_autotp.planner.sizes import ShardSizes
from hf_autotp.planner.terms import Choice, Workload

TIMED = {
    *("ZeRO-2", "ZeRO-3", "ZeRO-3 with TP", "optimizer offload", "parameter offload", "AdamW"),
    *("checkpointing", "offloaded activations", "kept attention"),
    *("LoRA", "LoRA under ZeRO-3", "4-bit weights", "FP8"),
    *("dealt experts", "experts split by features", "mixers", "pairs", "a frozen model"),
}
MEASURED_IN_MEMORY = TIMED | {"8-bit AdamW", "RMSprop", "SGD", "an encoder-decoder", "eager attention", "pictures"}


def features_in(sizes: ShardSizes, workload: Workload, choice: Choice) -> list[str]:
    """Returns what sets a job apart from a dense decoder under ZeRO-1. Each has terms of its own in the estimate."""
    is_partitioned, method = choice.zero_stage == 3, workload.method
    dealt = any(layer.deals_experts for layer in sizes.layers)
    features = {
        "ZeRO-2": choice.zero_stage == 2,
        "ZeRO-3": is_partitioned,
        "ZeRO-3 with TP": is_partitioned and choice.tp_size > 1,
        "TP above 8": choice.tp_size > 8,
        "TP without sequence parallelism": choice.tp_size > 1 and all(each.token_part == 1 for each in sizes.layers),
        "optimizer offload": choice.offload != "none",
        "parameter offload": choice.offload == "all",
        "checkpointing": choice.checkpointing,
        "offloaded activations": choice.offload_activations,
        "kept attention": choice.keep_attention,
        "LoRA": sizes.is_adapted,
        "LoRA under ZeRO-3": sizes.is_adapted and is_partitioned,
        "4-bit weights": sizes.packed > 0,
        "FP8": sizes.in_fp8 > 0,
        "FP8 under ZeRO-3": sizes.in_fp8 > 0 and is_partitioned,
        "fp32": workload.value_bytes == 4,
        "dealt experts": dealt,
        "experts split by features": not dealt and any(layer.copied for layer in sizes.layers),
        "mixers": any(layer.scanned for layer in sizes.layers),
        "eager attention": any(layer.scores for layer in sizes.layers),
        "whole logits": sizes.vocabulary > 0 and not sizes.chunked_loss,
        "an encoder-decoder": sizes.is_encoder_decoder,
        "pictures": workload.patches > 0,
        "pairs": method.pairs,
        "a frozen model": bool(sizes.frozen),
        "further passes of the model itself": method.own_passes > 0,
        "generation": method.holds_cache,
        workload.optimizer.name: True,
    }
    return [name for name, applies in features.items() if applies]


def unmeasured_terms(sizes: ShardSizes, workload: Workload, choice: Choice, hardware: Hardware) -> tuple[str, ...]:
    terms = []
    for feature in features_in(sizes, workload, choice):
        if feature not in MEASURED_IN_MEMORY:
            terms.append(f"memory and time with {feature}")
        elif feature not in TIMED:
            terms.append(f"time with {feature}")
    if choice.uses_host:
        terms.append("host memory, and offload by several ranks of a host at once")
    if hardware.nodes > 1:
        terms.append("collectives between nodes")
    return (*terms, *_assumed_rates(hardware))


def _assumed_rates(hardware: Hardware) -> list[str]:
    rates = hardware.measured
    is_assumed = {
        "the GPU's matmul rate": rates is None,
        "the link's rate": hardware.gpus_per_node > 1 and not (rates and rates.links),
        "the network's rate": hardware.nodes > 1 and not (rates and rates.network),
    }
    return [name for name, assumed in is_assumed.items() if assumed]
