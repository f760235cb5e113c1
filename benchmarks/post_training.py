"""Makes TRL's DPO and distillation trainers, or ours, for a run. Half of each row is the prompt."""

import random
from typing import Any

import tokenizers
import transformers
from datasets import Dataset
from works import Run

WORDS = [f"w{number}" for number in range(500)]


def make_tokenizer() -> Any:
    vocabulary = {word: number for number, word in enumerate(["<end>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")


def settings_of(run: Run) -> dict[str, Any]:
    if run.method == "DPO":
        return {"max_length": None}
    tokens = run.generated or run.length // 2
    return {"max_completion_length": tokens, "generation_kwargs": {"min_new_tokens": tokens}}


def make_trainer(run: Run, library: Any, frozen: Any, **options: Any) -> Any:
    """Returns a trainer whose reference, or teacher, is `frozen`."""
    draw, half = random.Random(0), run.length // 2

    def texts(tokens: int, end: str = "") -> list[str]:
        return [" ".join(draw.choices(WORDS, k=tokens)) + end for _ in range(run.rows * options["args"].max_steps)]

    options["processing_class"] = make_tokenizer()
    if run.method == "DPO":
        answers = {name: texts(half - 1, " <end>") for name in ("chosen", "rejected")}
        pairs = Dataset.from_dict({"prompt": texts(half, " "), **answers})
        return library.DPOTrainer(ref_model=frozen, train_dataset=pairs, **options)
    prompts = Dataset.from_dict({"prompt": texts(run.length - (run.generated or half))})
    trainer = library.DistillationTrainer(teacher_model=frozen, train_dataset=prompts, **options)
    if not run.generated:  # as if a server had generated them in no time
        trainer._generate_single_turn = lambda prompt_ids, images: [ids[::-1] for ids in prompt_ids]
    return trainer
