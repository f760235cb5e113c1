"""A chat with an exported model, in one process with plain transformers. It ends at an empty line."""

import argparse
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    folder = parser.parse_args().folder

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    messages = []
    print("Ask a question, such as: What does math.sqrt do?")
    while question := sys.stdin.readline().strip():
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=48, use_cache=True, pad_token_id=tokenizer.pad_token_id)
        answer = tokenizer.decode(tokens[0, prompt["input_ids"].size(1) :], skip_special_tokens=True).strip()
        messages.append({"role": "assistant", "content": answer})
        print(f"> {answer}", flush=True)
