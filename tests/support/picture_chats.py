"""A tiny Qwen3.5 with its processor, and chats of which every other one has a picture."""

import json

import numpy
import transformers
from cases import make_model
from models import MODELS
from PIL import Image

FIRST_SPECIAL = 248_053  # as in the real vocabulary, since ms-swift has the ids in its code
SPECIAL = ["<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% if turn.content is string %}{{ turn.content }}{% else %}"
    "{% for part in turn.content %}{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}"
    "{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
)
PICTURES = {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 32**2, "longest_edge": 96**2}}


def store_model(folder, tokenizer_folder):
    tokenizer = json.loads((tokenizer_folder / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words |= {f"unused{number}": number for number in range(len(words), FIRST_SPECIAL)}
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    processor = {"processor_class": "Qwen3VLProcessor", **PICTURES}
    (folder / "preprocessor_config.json").write_text(
        json.dumps(processor | {"image_processor_type": "Qwen2VLImageProcessor"})
    )
    (folder / "video_preprocessor_config.json").write_text(
        json.dumps(processor | {"video_processor_type": "Qwen3VLVideoProcessor"})
    )

    name, (start, end, _, image, video) = "qwen3.5 with pictures", tokenizer.convert_tokens_to_ids(SPECIAL)
    make_model(
        name,
        text_config=MODELS[name]["text_config"] | {"vocab_size": len(tokenizer)},
        vision_config=MODELS[name]["vision_config"] | {"patch_size": 16},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    ).save_pretrained(folder)


def add_pictures(file, in_parts):
    """`in_parts` gives each turn a list of texts and pictures. Otherwise a tag marks a picture's place in the text."""
    chats, draw = list(map(json.loads, file.read_text().splitlines())), numpy.random.default_rng(0)
    for number, chat in enumerate(chats):
        chat["images"] = [str(file.with_name(f"{number}.png"))] if number % 2 else []
        for path in chat["images"]:
            Image.fromarray(draw.integers(256, size=(64, 32 * (1 + number % 3), 3), dtype=numpy.uint8)).save(path)
        question = chat["messages"][0]
        if in_parts:
            for turn in chat["messages"]:
                turn["content"] = [{"type": "text", "text": turn["content"]}]
            question["content"] += [{"type": "image", "path": path} for path in chat.pop("images")]
        elif chat["images"]:
            question["content"] += "<image>"
    file.write_text("".join(f"{json.dumps(chat)}\n" for chat in chats))
