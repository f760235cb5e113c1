"""A user's script, for the launchers to start: it takes its arguments from the command line."""

import json
from pathlib import Path

from cases import make_model, make_rows, pad_rows
from transformers import HfArgumentParser

from hf_autotp import Trainer, TrainingArguments

if __name__ == "__main__":
    (args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
    trainer = Trainer(make_model("smol"), args, pad_rows, make_rows())
    trainer.evaluate(make_rows(3))  # DeepSpeed's shared-memory op would crash in a pass without gradients
    trainer.train(args.resume_from_checkpoint)
    report = {"tp": args.autotp_size, "losses": [log["loss"] for log in trainer.state.log_history if "loss" in log]}
    Path(args.output_dir, f"rank{args.process_index}.json").write_text(json.dumps(report))
