"""Chats with tools, in Qwen3's template over single bytes, and completions that call those tools."""

import json
import random

import tokenizers
import transformers
import trl
from cases import make_model
from datasets import Dataset
from trl.chat_template_utils import qwen3_chat_template

MARKS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())


def make_tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.BPE({each: i for i, each in enumerate(MARKS + BYTES)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(MARKS)
    special = {"pad_token": MARKS[0], "eos_token": MARKS[2]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=qwen3_chat_template, **special)


def make_byte_model(seed=0):
    return make_model(seed=seed, vocab_size=len(MARKS + BYTES), max_position_embeddings=4096)


def store(folder):
    make_byte_model().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def questions(count=4, seed=0):
    return Dataset.from_list([{"prompt": [{"role": "user", "content": f"{seed} {row}?"}]} for row in range(count)])


def completion_for(prompt_ids, number):
    """Calls `double` with its own number, which fails for 3. Only the first rows do, and so only the first replica."""
    tokenizer = make_tokenizer()
    if "<tool_response>" in tokenizer.decode(prompt_ids):
        text = "So " + "x" * random.Random(str(prompt_ids)).randint(1, 5)
    elif number < 4:
        text = f"<tool_call>\n{json.dumps({'name': 'double', 'arguments': {'number': number}})}\n</tool_call>"
    else:
        text = "No" + "o" * number
    return tokenizer.encode(text + MARKS[2])


def calling_tools(base):
    class CallingTools(base):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            first = self.accelerator.process_index * len(prompt_ids)
            ids = [completion_for(each, first + place) for place, each in enumerate(prompt_ids)]
            return (ids, None, None) if isinstance(self, trl.GRPOTrainer) else ids

    return CallingTools


def doubled(number):
    if number == 3:
        raise ValueError("Not three.")
    return 2 * number
