"""Loads an exported model with plain transformers, in one process, and continues a prompt."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--prompt", default='The "with" statement is used to')
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.folder)
    model = AutoModelForCausalLM.from_pretrained(args.folder)
    tokens = model.generate(**tokenizer(args.prompt, return_tensors="pt"), max_new_tokens=48, use_cache=True)
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))
