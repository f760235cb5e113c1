"""Tunes a LoRA adapter on chats. `make demo-chat` runs this on sample data, and then dpo.py on the result.

    torchrun --nproc_per_node 2 examples/sft.py --autotp_size 2 --data chats.jsonl --output_dir sft

Each line of the file is {"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}.
Every flag of `SFTConfig` works too.
"""

from dataclasses import dataclass, field

from chat_files import read_conversations
from peft import LoraConfig
from text_files import ENCODING
from transformers import HfArgumentParser

from hf_autotp.trl import SFTConfig, SFTTrainer


@dataclass
class Job:
    data: str = field(metadata={"help": "A JSONL file of chats."})
    model: str = field(default="HuggingFaceTB/SmolLM2-135M-Instruct", metadata={"help": "A Hub name or a folder."})
    rank: int = field(default=16, metadata={"help": "Of the adapters."})
    encoding: str = field(default=ENCODING, metadata={"help": "That of the data file, such as cp1252 or utf-16."})


def main() -> None:
    job, args = HfArgumentParser((Job, SFTConfig)).parse_args_into_dataclasses()
    chats = read_conversations(job.data, "messages", encoding=job.encoding).train_test_split(0.1, seed=args.seed)
    lora = LoraConfig(r=job.rank, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(job.model, args, train_dataset=chats["train"], eval_dataset=chats["test"], peft_config=lora)
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"Held-out loss: {before:.4f} -> {after:.4f}. The adapter is in {args.output_dir}.")


if __name__ == "__main__":
    main()
