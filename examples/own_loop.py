"""Fine-tunes an encoder-decoder in a hand-written loop, under ZeRO-3 with its optimizer on the host.

    torchrun --nproc_per_node 2 examples/own_loop.py

The model learns to describe Python's functions. Run it again, with any number of processes that keeps the global
batch, and it goes on from its last checkpoint. DeepSpeed compiles its CPU Adam at the first run, which needs g++.
"""

import argparse
from pathlib import Path

import torch
from python_docs import described_functions
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, set_seed

import hf_autotp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--config", default=Path(__file__).with_name("configs") / "zero3-offload-own-loop.json")
    parser.add_argument("--output_dir", default="out/own-loop")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rows", type=int, help="Use only this many.")
    args = parser.parse_args()

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    collate = DataCollatorForSeq2Seq(tokenizer)
    rows = [
        tokenizer(f"What does {name} do in Python?", text_target=text) for name, text in described_functions().items()
    ]
    rows = rows[: args.rows]
    held_out, training = rows[::10], [row for index, row in enumerate(rows) if index % 10]

    engine, _, loader, _ = hf_autotp.initialize(
        model=args.model, config=args.config, training_data=training, collate_fn=collate
    )
    engine.load_checkpoint(args.output_dir)

    @torch.no_grad()
    def held_out_loss() -> float:
        engine.eval()
        batches = engine.prepare_loader(DataLoader(held_out, collate_fn=collate))
        losses = [loss for batch in batches for loss in batches.gather([engine.compute_loss(batch).item()])]
        engine.train()
        return sum(losses) / len(losses)

    before = held_out_loss()
    for _ in range(loader.epoch, args.epochs):
        for batch in loader:
            engine.backward(engine.compute_loss(batch))
            engine.step()
            if engine.is_main_process and engine.global_steps % 20 == 1:
                print(f"step {engine.global_steps}: loss {engine.step_loss:.3f}", flush=True)
        engine.save_checkpoint(args.output_dir, keep=1)
    after = held_out_loss()
    engine.save_model(args.output_dir, tokenizer)
    if engine.is_main_process:
        print(f"Held-out loss: {before:.4f} -> {after:.4f} at step {engine.global_steps}. See {args.output_dir}.")


if __name__ == "__main__":
    main()
