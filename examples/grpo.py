"""Teaches a model to give sums and differences as a bare number, with GRPO and a reward that checks the answer.

    torchrun --nproc_per_node 2 examples/grpo.py --autotp_size 2 --output_dir grpo --max_completion_length 4 \\
        --max_steps 16 --bf16 false

Every flag of `GRPOConfig` works too.
"""

import re
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from datasets import Dataset
from transformers import HfArgumentParser

from hf_autotp.trl import GRPOConfig, GRPOTrainer


@dataclass
class Job:
    model: str = field(default="HuggingFaceTB/SmolLM2-135M-Instruct", metadata={"help": "A name or a folder."})
    held_out_rows: int = field(default=32, metadata={"help": "The questions that are never trained on."})


def questions() -> Dataset:
    pairs = list(product(range(1, 13), repeat=2))
    tasks = [(f"{a} + {b}", a + b) for a, b in pairs] + [(f"{a} - {b}", a - b) for a, b in pairs if a > b]
    return Dataset.from_list([{"prompt": f"What is {task}?\nAnswer:", "answer": answer} for task, answer in tasks])


def is_right(completions: list[str], answer: list[int], **kwargs: Any) -> list[float]:
    """Gives 1 to each completion whose first line is the answer, with at most a full stop after it."""
    lines = (text.partition("\n")[0].strip() for text in completions)
    return [float(re.fullmatch(rf"{right}\.?", line) is not None) for line, right in zip(lines, answer, strict=True)]


def main() -> None:
    job, args = HfArgumentParser((Job, GRPOConfig)).parse_args_into_dataclasses()
    rows = questions().train_test_split(job.held_out_rows, seed=args.seed)
    trainer = GRPOTrainer(job.model, is_right, args, train_dataset=rows["train"], eval_dataset=rows["test"])
    before = trainer.evaluate()["eval_reward"]
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    after = trainer.evaluate()["eval_reward"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"Held-out reward: {before:.4f} -> {after:.4f}. The model is in {args.output_dir}.")


if __name__ == "__main__":
    main()
