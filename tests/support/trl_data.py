"""A tokenizer, and data sets in the forms that TRL's trainers take."""

import random

import tokenizers
import transformers
from cases import GLOBAL_BATCH, make_model
from datasets import Dataset
from models import VOCABULARY

SPECIAL = ["<pad>", "<s>", "</s>", "<user>", "<assistant>"]
WORDS = [f"w{number}" for number in range(VOCABULARY - len(SPECIAL))]
TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'user' %}<user> {{ message.content }} {% else %}<assistant> "
    "{% generation %}{{ message.content }} {{ eos_token }}{% endgeneration %} {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
ROWS = 2 * GLOBAL_BATCH + 3  # the last step is short, so one replica gets a filler


def make_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(SPECIAL + WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE, **special)


def store(folder, name="llama", **options):
    """A model's folder, with its tokenizer."""
    make_model(name, **options).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def make_data(count=ROWS, seed=0, **roles):
    """A column of messages for each keyword, such as prompt="u". Few words are used, so that some are predicted."""
    draw = random.Random(seed)

    def messages(letters):
        texts = (" ".join(draw.choices(WORDS[::15], k=draw.randint(1, 7))) for _ in letters)
        return [{"role": {"u": "user", "a": "assistant"}[letter], "content": next(texts)} for letter in letters]

    return Dataset.from_list([{name: messages(letters) for name, letters in roles.items()} for _ in range(count)])


def chats(count=ROWS, seed=0):
    return make_data(count, seed, messages="uaua")


def completions(count=ROWS, seed=0):
    return make_data(count, seed, prompt="u", completion="a")


def preferences(count=ROWS, seed=0):
    return make_data(count, seed, prompt="u", chosen="a", rejected="a")


def unpaired(count=ROWS, seed=0):
    draw = random.Random(seed)
    return completions(count, seed).add_column("label", [draw.random() < 0.5 for _ in range(count)])


def prompts(count=ROWS, seed=0):
    return make_data(count, seed, prompt="u")


def routed(count=19, seed=0):
    return prompts(count, seed).add_column("teacher_id", ["second" if row % 4 else "first" for row in range(count)])
