"""What we rely on in ms-swift, and which of its settings a run cannot use."""

from hf_autotp.integrations.framework import Framework

SWIFT = Framework(
    package="ms-swift",
    tested="4.6.0",
    prefix="--",
    contract={
        "swift.arguments:SftArguments": {"_prepare_training_args(training_args)": "adds our training arguments"},
        "swift.arguments.base_args.base_args": {"get_model_processor": "loads the model"},
        "swift.trainers:TrainerFactory": {
            "TRAINER_MAPPING": "names the trainer",
            "TRAINING_ARGS_MAPPING": "names its arguments",
        },
        "swift.trainers:Seq2SeqTrainer": {
            "_compute_acc(outputs, labels, cu_seqlens)": "would read the whole logits",
            "_update_last_checkpoint_symlink(barrier)": "would link to a checkpoint before it is complete",
        },
        "swift.trainers.mixin": {
            "BatchSamplerShard": "would give a replica's rows for all",
            "DataLoaderDispatcher": "would take each rank for a replica",
        },
    },
    refused={
        "rlhf_type loss_type enable_channel_loss": (
            "The plug-in has ms-swift's trainer and loss for SFT and pretraining. Train without the plug-in."
        ),
        "fsdp use_ray": "DeepSpeed divides the model here. Leave it out.",
        "use_galore lisa_activated_layers use_swift_lora": "It takes a shard for a whole weight. Leave it out.",
        "predict_with_generate eval_use_evalscope": "It takes each rank for a replica. Run it on the saved model.",
        "use_flash_ckpt": "hf_autotp writes the checkpoints. Leave it out.",
        "resume_only_model": "Start a new run from the checkpoint, with --model or --adapters.",
        "push_to_hub": "ms-swift would save the model from one rank alone. Upload it afterwards, with swift export.",
    },
    limited={
        "task_type": ["causal_lm"],
        "tuner_type": ["lora", "full"],
        "tuner_backend": ["peft"],
        "init_weights": [True, "gaussian"],
        "quant_method": ["bnb"],
        "quant_bits": [4],
        "sequence_parallel_size": [1],
        "optimizer": ["default", "lorap", "multimodal"],
        "callbacks": ["early_stop"],
        "experts_impl": ["grouped_mm", "batched_mm", "eager"],
    },
    switched_off={"use_liger_kernel": "hf_autotp fuses the layers and the loss itself."},
)
