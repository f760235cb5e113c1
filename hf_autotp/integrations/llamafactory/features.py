"""What we rely on in LLaMA-Factory, and which of its settings a run cannot use."""

from hf_autotp.integrations.framework import Framework

LLAMA_FACTORY = Framework(
    package="llamafactory",
    tested="0.9.5",
    contract={
        "llamafactory.hparams.parser": {"_TRAIN_ARGS": "lists the classes of its settings"},
        "llamafactory.train.tuner": {"get_train_args(args)": "reads its settings"},
        "llamafactory.train.sft.workflow": {"CustomSeq2SeqTrainer": "is its trainer", "load_model": "loads the model"},
        "llamafactory.train.pt.workflow": {"CustomTrainer": "is its trainer", "load_model": "loads the model"},
    },
    refused={
        "use_dft_loss use_asft_loss use_eaft_loss": "The launcher has the model's own loss. Leave it out.",
        "use_ray use_mca use_hyper_parallel use_kt use_unsloth": "DeepSpeed runs the model here. Leave it out.",
        "use_galore use_apollo use_badam use_adam_mini use_muon pissa_init pissa_convert": (
            "It takes a shard for a whole weight. Leave it out."
        ),
        "shift_attn mixture_of_depths use_unsloth_gc": (
            "It replaces the model's code, and is not shown to work on shards. Leave it out."
        ),
        "predict_with_generate": "It is not shown to equal one process. Run it on the saved model.",
        "fp8": "Set autotp_fp8 in its place.",
    },
    limited={
        "stage": ["sft", "pt"],
        "finetuning_type": ["lora", "full", "freeze"],
        "quantization_method": ["bnb"],
        "quantization_bit": [4],
    },
    switched_off={
        "enable_liger_kernel use_v1_kernels": "hf_autotp fuses the layers and the loss itself.",
        "upcast_lmhead_output": "the loss is computed in fp32 without it.",
    },
)
