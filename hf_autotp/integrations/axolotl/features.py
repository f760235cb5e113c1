"""What we rely on in axolotl, and which of its settings a run cannot use."""

from typing import Any

from transformers.training_args import OptimizerNames

from hf_autotp.errors import RefusalError
from hf_autotp.integrations.framework import Framework

_FLASH_ATTENTION = [f"flash_attention_{version}" for version in (2, 3, 4)]

AXOLOTL = Framework(
    package="axolotl",
    tested="0.19.0",
    contract={
        "axolotl.utils.samplers:MultipackBatchSampler": {
            "gather_len_batches(num)": "would take the shortest of all ranks' estimates",
            "self.num_count_samples": "would depend on the number of ranks",
        },
    },
    refused={
        "rl reward_model process_reward_model orpo_alpha use_eaft trainer_cls": (
            "The plug-in has axolotl's own trainer and loss, for SFT and pretraining. Train without the plug-in."
        ),
        "fsdp fsdp_config use_ray deepcompile fp32_norms": "DeepSpeed divides the model here. Leave it out.",
        "relora qat lisa_n_layers fix_untrained_tokens peft_layer_replication use_onebitllms": (
            "It changes or saves layers as if each rank had them whole. Leave it out."
        ),
        "activation_offloading": "Set autotp_offload_activations in its place.",
        "layer_offloading selective_checkpointing tiled_mlp ple_cpu_offload lora_on_cpu": (
            "It is not shown to work on shards. Save memory with gradient_checkpointing or a larger "
            "tensor_parallel_size."
        ),
        "load_in_8bit gptq quantize_moe_experts": "Of the quantized bases, use adapter: qlora with load_in_4bit.",
        "fp8": "Set autotp_fp8 in its place.",
        "scaling_softmax gemma4_hybrid_attn_impl llama4_linearized_experts flash_optimum use_kernels": (
            "It replaces the model's code, and is not shown to work on shards. Leave it out."
        ),
        "do_bench_eval do_causal_lm_eval generate_samples dynamic_checkpoint": (
            "Its callback takes each rank for a replica. Leave it out."
        ),
    },
    limited={
        "plugins": ["hf_autotp.integrations.axolotl.AutoTPPlugin"],
        "adapter": ["lora", "qlora"],
        "dp_shard_size dp_replicate_size context_parallel_size": [1],
        "attn_implementation": ["sdpa", "eager", *_FLASH_ATTENTION],
        "experts_implementation": ["grouped_mm", "batched_mm", "eager"],
    },
    switched_off={
        "lora_mlp_kernel lora_qkv_kernel lora_o_kernel lora_embedding_kernel flash_attn_fuse_mlp fused_attn_kernel": (
            "these kernels take a shard for a whole weight, and hf_autotp fuses the layers itself."
        ),
        "chunked_cross_entropy flash_attn_cross_entropy": "hf_autotp computes the loss in chunks itself.",
    },
)

# With packing, axolotl replaces the code of these families' mixers.
_PATCHED_FOR_PACKING = "falcon_h1", "granitemoehybrid", "nemotron_h", "qwen3_next", "qwen3_5"


def check_config(cfg: Any) -> None:
    AXOLOTL.check_release()
    AXOLOTL.check_settings(cfg)
    if cfg.optimizer not in list(OptimizerNames):
        raise RefusalError(
            f"optimizer {cfg.optimizer.value} is axolotl's own, and is not shown to work on ZeRO's flat slices. Use "
            "one of transformers', such as adamw_torch_fused."
        )
    if cfg.sample_packing and cfg.model_config_type.startswith(_PATCHED_FOR_PACKING):
        raise RefusalError(
            f"With sample_packing, axolotl replaces the mixers of {cfg.model_config_type} by code that is not shown to "
            "work on shards. Leave sample_packing out."
        )
