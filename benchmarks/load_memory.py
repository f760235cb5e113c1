"""The private memory that a rank needs to load a checkpoint as fp32 at TP 2, evaluate it and export it.

It runs two real ranks on CPU, where a rank's weights are host memory too, and needs Linux.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from quantized_files import quantize_files

import hf_autotp

SHAPES = {
    "0.2B": {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 11, "num_attention_heads": 16},
    "2B": {"hidden_size": 2560, "intermediate_size": 6912, "num_hidden_layers": 24, "num_attention_heads": 20},
}
VOCABULARY, ROWS, LENGTH = 32000, 4, 128


def write_checkpoint(size: str, folder: Path, stored: str = "bf16") -> int:
    """Gives the model's size in fp32, in bytes."""
    config = transformers.LlamaConfig(**SHAPES[size], vocab_size=VOCABULARY)
    if stored == "mxfp4":  # which only GPT-OSS has. Its experts together are as wide as the MLP.
        experts = {"num_local_experts": 4, "intermediate_size": config.intermediate_size // 4, "num_experts_per_tok": 2}
        heads = {"num_key_value_heads": config.num_attention_heads, "head_dim": config.head_dim}
        config = transformers.GptOssConfig(**SHAPES[size] | experts | heads, vocab_size=VOCABULARY)
    model = hf_autotp.load_model(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="1GB")
    if stored != "bf16":
        quantize_files(folder, stored)
    return 4 * model.num_parameters()


def private_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_rise(work: Callable[[], object]) -> int:
    """The kernel keeps no peak of private memory, so it is sampled every millisecond."""
    samples, is_done = [private_bytes()], threading.Event()

    def sample() -> None:
        while not is_done.wait(0.001):
            samples.append(private_bytes())

    (sampler := threading.Thread(target=sample)).start()
    try:
        work()
    finally:
        is_done.set()
        sampler.join()
    return max(samples) - samples[0]


def our_rise(folder: Path, only_loads: bool = False) -> int:
    args = hf_autotp.TrainingArguments(folder / "out", autotp_size=2, per_device_eval_batch_size=2, disable_tqdm=True)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(VOCABULARY, (ROWS, LENGTH))]

    def work() -> None:
        trainer = hf_autotp.Trainer(hf_autotp.load_model(folder / "model", args, dtype=torch.float32), args)
        if not only_loads:
            trainer.evaluate(rows)
            trainer.save_model()

    return peak_rise(work)


def stock_rise(folder: Path) -> int:
    """For the load alone, which each rank does."""
    return peak_rise(lambda: transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32))


SETUPS = {  # each with its ranks
    "stock, the load alone": (1, stock_rise),
    "hf_autotp, the load alone": (2, partial(our_rise, only_loads=True)),
    "hf_autotp": (2, our_rise),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SHAPES, nargs="?", default="2B")
    parser.add_argument("--stored", choices=["bf16", "fp8", "mxfp4"], default="bf16")
    parser.add_argument("--rank-of", nargs=3, help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if chosen.rank_of:
        setup, folder, model_bytes = chosen.rank_of
        rise = SETUPS[setup][1](Path(folder))
        print(f"| {setup}, rank {os.environ['RANK']} | {rise / 1e9:.2f} | {rise / int(model_bytes):.2f} |", flush=True)
        return
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        model_bytes = write_checkpoint(chosen.size, Path(folder, "model"), chosen.stored)
        print(f"{model_bytes / 4e9:.2f}B parameters, {model_bytes / 1e9:.2f} GB in fp32.\n")
        print("| Setup | Peak rise, GB | Of the model's size |\n|---|---|---|", flush=True)
        for setup, (ranks, _) in SETUPS.items():
            launcher = [sys.executable, "-m", "torch.distributed.run", "--master_addr=127.0.0.1"]
            script = [__file__, "--rank-of", setup, folder, str(model_bytes)]
            subprocess.run([*launcher, f"--nproc_per_node={ranks}", *script], env=environment, check=True)


if __name__ == "__main__":
    main()
