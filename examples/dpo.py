"""Goes on training an adapter from sft.py, on preference pairs. A frozen copy of that adapter is the reference.

    torchrun --nproc_per_node 2 examples/dpo.py --autotp_size 2 --adapter sft --data pairs.jsonl --output_dir dpo

Each line of the file has a list of messages under "prompt", "chosen" and "rejected". Every flag of `DPOConfig` works
too.
"""

from dataclasses import dataclass, field

import torch
from chat_files import read_conversations
from text_files import ENCODING
from transformers import AutoTokenizer, HfArgumentParser

from hf_autotp import load_model
from hf_autotp.trl import DPOConfig, DPOTrainer


@dataclass
class Job:
    data: str = field(metadata={"help": "A JSONL file of preference pairs."})
    adapter: str = field(metadata={"help": "The folder that sft.py wrote."})
    encoding: str = field(default=ENCODING, metadata={"help": "That of the data file, such as cp1252 or utf-16."})


def main() -> None:
    job, args = HfArgumentParser((Job, DPOConfig)).parse_args_into_dataclasses()
    pairs = read_conversations(job.data, "prompt", "chosen", "rejected", encoding=job.encoding)
    pairs = pairs.train_test_split(0.1, seed=args.seed)
    trainer = DPOTrainer(
        load_model(job.adapter, args, dtype=torch.float32),
        args=args,
        train_dataset=pairs["train"],
        eval_dataset=pairs["test"],
        processing_class=AutoTokenizer.from_pretrained(job.adapter),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"Held-out loss: {before:.4f} -> {after:.4f}. The adapter is in {args.output_dir}.")


if __name__ == "__main__":
    main()
