"""Fine-tunes a causal language model on a file of text, with tensor parallelism.

    accelerate launch --use_deepspeed --num_processes 2 examples/finetune.py --autotp_size 2 \\
        --model HuggingFaceTB/SmolLM2-135M-Instruct --data notes.jsonl --output_dir out/notes

Every flag of `TrainingArguments` works too.
"""

import sys
from dataclasses import dataclass, field
from itertools import chain

import torch
from datasets import Dataset
from text_files import ENCODING, read_documents
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    HfArgumentParser,
    PreTrainedTokenizerBase,
    default_data_collator,
)

from hf_autotp import Trainer, TrainingArguments  # in place of transformers' own


@dataclass
class Job:
    model: str = field(metadata={"help": "A model's name on the Hub, or its folder."})
    data: str | None = field(
        default=None, metadata={"help": "A text, JSONL, CSV or Parquet file. Default: Python's manual."}
    )
    text_column: str = field(default="text", metadata={"help": "The column or key that holds the text."})
    encoding: str = field(default=ENCODING, metadata={"help": "That of the data file, such as cp1252 or utf-16."})
    length: int = field(default=512, metadata={"help": "Tokens in a training row."})
    held_out_rows: int = field(default=64, metadata={"help": "Rows kept for evaluation, up to a tenth of all."})


def pack(documents: Dataset, tokenizer: PreTrainedTokenizerBase, length: int) -> Dataset:
    """Joins the documents, each with an end token, and cuts them into rows of `length` tokens."""

    def cut(texts: list[str]) -> dict[str, list[list[int]]]:
        encoded = tokenizer(list(texts), verbose=False)["input_ids"]
        tokens = list(chain.from_iterable([*ids, tokenizer.eos_token_id] for ids in encoded))
        rows = [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length)]
        return {"input_ids": rows, "labels": rows}

    return documents.map(cut, batched=True, input_columns="text", remove_columns="text")


def main() -> None:
    job, args = HfArgumentParser((Job, TrainingArguments)).parse_args_into_dataclasses()
    if job.length < 2 or job.held_out_rows < 1:
        sys.exit("--length must be at least 2, and --held_out_rows at least 1.")
    try:
        documents = read_documents(job.data, job.text_column, job.encoding)
    except ValueError as error:
        sys.exit(str(error))
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    rows = pack(documents, tokenizer, job.length)
    if len(rows) < 2:
        sys.exit(f"The text fills {len(rows)} rows of {job.length} tokens, and 2 are needed. Lower --length.")
    split = rows.train_test_split(min(job.held_out_rows, max(1, len(rows) // 10)), seed=args.seed)

    model = AutoModelForCausalLM.from_pretrained(job.model, dtype="auto" if args.bf16 else torch.float32)
    # The rows are full, so the collator need not pad, which many tokenizers cannot.
    trainer = Trainer(model, args, default_data_collator, split["train"], split["test"], processing_class=tokenizer)
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"Held-out loss: {before:.4f} -> {after:.4f}. The model is in {args.output_dir}.")


if __name__ == "__main__":
    main()
