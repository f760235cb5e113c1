"""Jobs that use only the released interface, so that any release can run them. `tests/stored/` has their checkpoints.

    torchrun --nproc_per_node 4 released_jobs.py OUT [CHECKPOINTS]

runs each job at TP 2 x DP 2 into `OUT/<job>`: from the start, or from its checkpoint in the folder CHECKPOINTS.
"""

import json
import sys
from functools import partial
from pathlib import Path

import tokenizers
import torch
import transformers
from datasets import Dataset
from safetensors.torch import load_model

import hf_autotp

STORED = Path(__file__).parents[1] / "stored"
ARGUMENTS = {
    "autotp_size": 2,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2,
    "optim": "adamw_torch",
    "learning_rate": 1e-2,
    "logging_steps": 1,
    "save_steps": 2,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def starting_model():
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(STORED / "format-1"))
    load_model(model, STORED / "start.safetensors")
    return model


def rows():
    ids = torch.randint(3, 67, (24, 11), generator=torch.Generator().manual_seed(1)).tolist()
    return [{"input_ids": row, "labels": [-100] * (index % 9) + row[index % 9 :]} for index, row in enumerate(ids)]


def add_noise(model):
    """Draws where a TP group shares its random numbers, and where each rank has its own.

    Unlike dropout, whose masks depend on how torch was built, `rand_like` gives the same values on any CPU.
    """
    for module in (model.model.embed_tokens, model.model.layers[0].post_attention_layernorm):
        module.register_forward_hook(lambda module, args, output: output * (0.5 + torch.rand_like(output)))


def finish(trainer, checkpoint):
    trainer.train(checkpoint and str(checkpoint))
    trainer.save_model()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def make_trainer(model, folder):
    args = hf_autotp.TrainingArguments(str(folder), **ARGUMENTS)
    return hf_autotp.Trainer(model, args, train_dataset=rows())


def noisy_trainer(folder, checkpoint):
    trainer = make_trainer(starting_model(), folder)
    add_noise(trainer.model)
    return finish(trainer, checkpoint)


class Projection(torch.nn.Linear):
    """The release that wrote the sample kept such layers whole."""


def linear_subclass(folder, checkpoint):
    model = starting_model()
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.__class__ = Projection
    return finish(make_trainer(model, folder), checkpoint)


def sft(folder, checkpoint):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>"))
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    from hf_autotp.trl import SFTConfig, SFTTrainer  # which an older TRL would stop

    args = SFTConfig(str(folder), bf16=False, **ARGUMENTS)
    data = Dataset.from_list(rows())
    trainer = SFTTrainer(starting_model(), args, train_dataset=data, processing_class=tokenizer)
    return finish(trainer, checkpoint)


def noisy_loop(folder, checkpoint):
    torch.manual_seed(0)
    engine, _, loader, _ = hf_autotp.initialize(
        model=starting_model(),
        optimizer=lambda parameters: torch.optim.AdamW(parameters, 1e-2),
        training_data=rows(),
        collate_fn=transformers.default_data_collator,
        config={"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2},
        autotp_size=2,
    )
    add_noise(engine.module)
    losses = engine.load_checkpoint(checkpoint)[1]["losses"] if checkpoint else []
    for _ in range(loader.epoch, 2):
        for batch in loader:
            engine.backward(engine.compute_loss(batch))
            ends_step = engine.is_gradient_accumulation_boundary()
            engine.step()
            if ends_step:
                losses.append(engine.step_loss.item())
                engine.save_checkpoint(folder, client_state={"losses": losses})
    engine.save_model(folder)
    return losses


def frozen_group(folder, checkpoint):
    """Under ZeRO-3, the release that wrote the sample kept a parameter group that has only frozen weights."""
    model = starting_model()
    model.model.norm.requires_grad_(False)
    groups = [{"params": [each for each in model.parameters() if each.requires_grad == trains]} for trains in (0, 1)]
    args = hf_autotp.TrainingArguments(str(folder), deepspeed={"zero_optimization": {"stage": 3}}, **ARGUMENTS)
    optimizers = torch.optim.AdamW(groups, 1e-2), None
    return finish(hf_autotp.Trainer(model, args, train_dataset=rows(), optimizers=optimizers), checkpoint)


def in_bf16(folder, checkpoint, kept_in_fp32=()):
    """The release that wrote the sample had another ZeRO optimizer for fp32 sums, and rounded the kept weights."""
    sizes = {"vocab_size": 67, "d_model": 8, "d_kv": 2, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    )
    # That release had neither fused norms nor the chunked loss for T5, and they round otherwise. These keep them off.
    model.lm_head.register_forward_hook(lambda *_: None)
    for norm in (module for module in model.modules() if type(module).__name__ == "T5LayerNorm"):
        norm.forward = partial(norm.forward)
    model._keep_in_fp32_modules_strict = list(kept_in_fp32)
    config = {"data_types": {"grad_accum_dtype": "fp32"}}
    args = hf_autotp.TrainingArguments(str(folder), bf16=True, deepspeed=config, **ARGUMENTS)
    return finish(hf_autotp.Trainer(model, args, train_dataset=rows()), checkpoint)


def family(name, folder, checkpoint):
    """The release that wrote the samples kept Qwen3-Next's mixer whole, and gathered for OLMo-3's norms.

    It split the experts of GPT-OSS and Qwen3-MoE by features, where they are now dealt.
    """
    config = transformers.AutoConfig.from_pretrained(STORED / f"format-1-{name}")
    model = transformers.AutoModelForCausalLM.from_config(config)
    load_model(model, STORED / f"start-{name}.safetensors")
    return finish(make_trainer(model, folder), checkpoint)


JOBS = {
    "format-1-noise": noisy_trainer,
    "format-1-loop": noisy_loop,
    "format-1-sft": sft,
    "format-1-linear-subclass": linear_subclass,
    "format-1-frozen-group": frozen_group,
    "format-1-bf16": in_bf16,
    "format-1-olmo3": partial(family, "olmo3"),
    "format-1-qwen3-next": partial(family, "qwen3-next"),
    "format-1-gpt-oss": partial(family, "gpt-oss"),
    "format-1-qwen3-moe": partial(family, "qwen3-moe"),
}

if __name__ == "__main__":
    out, *checkpoints = map(Path, sys.argv[1:])
    losses = {name: job(out / name, checkpoints[0] / name if checkpoints else None) for name, job in JOBS.items()}
    if torch.distributed.get_rank() == 0:
        (out / "losses.json").write_text(json.dumps(losses, indent=2) + "\n")
