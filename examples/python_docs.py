"""Sample data that needs no download: the first sentence of the docstrings in Python's standard library.

Run as a script, it writes them to a folder as chats.jsonl and preferences.jsonl.
"""

import argparse
import builtins
import inspect
import itertools
import json
import math
import operator
import os
import random
import statistics
from pathlib import Path


def described_functions() -> dict[str, str]:
    """Such as "math.sqrt": "Return the square root of x."."""
    descriptions = {}
    for module in (builtins, itertools, math, operator, os, statistics):
        for name, function in inspect.getmembers(module, inspect.isroutine):
            sentence = (inspect.getdoc(function) or "").partition("\n")[0]
            if not name.startswith("_") and sentence.endswith(".") and "->" not in sentence:
                descriptions[f"{module.__name__}.{name}".removeprefix("builtins.")] = sentence
    return descriptions


def write_samples(folder: Path) -> None:
    """A rejected answer is the description of another function."""
    descriptions, draw = described_functions(), random.Random(0)
    chats, preferences = [], []
    for name, text in descriptions.items():
        wrong = draw.choice([other for other in descriptions.values() if other != text])
        prompt = [{"role": "user", "content": f"What does {name} do?"}]
        chosen, rejected = ([{"role": "assistant", "content": answer}] for answer in (text, wrong))
        chats.append({"messages": prompt + chosen})
        preferences.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    folder.mkdir(parents=True, exist_ok=True)
    for file, rows in (("chats.jsonl", chats), ("preferences.jsonl", preferences)):
        (folder / file).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_samples(parser.parse_args().folder)
