"""Teaches a language model to answer questions about Python, with LoRA. `make demo-lora` runs all three steps.

    accelerate launch --use_deepspeed --num_processes 2 examples/lora.py --autotp_size 2 --output_dir out/lora \\
        --num_train_epochs 1 --learning_rate 1e-3
    hf-autotp export --merge out/lora out/merged
    python examples/chat.py out/merged

Every flag of `TrainingArguments` works too. For ZeRO-3, add --zero_stage 3 after `accelerate launch`.
With --load_in_4bit it is QLoRA, which needs bitsandbytes: see `make demo-qlora`.
"""

from dataclasses import dataclass, field

import torch
from peft import LoraConfig, get_peft_model
from python_docs import described_functions
from transformers import (
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    PreTrainedTokenizerBase,
    set_seed,
)

from hf_autotp import Trainer, TrainingArguments, load_model

# For a model that has none.
CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'user' %}Question: {{ message.content }}\nAnswer:"
    "{% else %} {{ message.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


@dataclass
class Job:
    model: str = field(default="EleutherAI/pythia-160m", metadata={"help": "A name on the Hub, or a folder."})
    rank: int = field(default=16, metadata={"help": "Of the adapters."})
    load_in_4bit: bool = field(default=False, metadata={"help": "Whether the frozen base is held in 4 bits."})


def encode(question: str, answer: str, tokenizer: PreTrainedTokenizerBase) -> dict[str, list[int]]:
    """Only the answer's tokens count in the loss."""
    asked = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template([*asked, {"role": "assistant", "content": answer}])["input_ids"]
    return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}


def main() -> None:
    job, args = HfArgumentParser((Job, TrainingArguments)).parse_args_into_dataclasses()
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    tokenizer.chat_template = tokenizer.chat_template or CHAT_TEMPLATE
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = [encode(f"What does {name} do?", text, tokenizer) for name, text in described_functions().items()]
    held_out, training = rows[::10], [row for index, row in enumerate(rows) if index % 10]

    set_seed(args.seed)  # for the adapters
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if job.load_in_4bit else None
    # Each rank will keep only its part, and cast it for --bf16.
    base = load_model(job.model, args, dtype=torch.float32, quantization_config=quantization)
    model = get_peft_model(base, LoraConfig(r=job.rank, target_modules="all-linear", task_type="CAUSAL_LM"))
    trainer = Trainer(model, args, DataCollatorForSeq2Seq(tokenizer), training, held_out, processing_class=tokenizer)
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"Held-out loss: {before:.4f} -> {after:.4f}. The adapter is in {args.output_dir}.")


if __name__ == "__main__":
    main()
