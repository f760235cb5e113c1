"""A split model generates the tokens of the whole one, on every rank."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from cases import Case, make_model, make_rows, make_trainer, pad_rows

PROMPTS = {key: value for key, value in pad_rows(make_rows(3, lengths=(3, 6)), side="left").items() if key != "labels"}
MODES = {
    "greedy": {},
    "cached": {"use_cache": True},
    "static cache": {"use_cache": True, "cache_implementation": "static"},
    "sampled": {"use_cache": True, "do_sample": True},
    "beam": {"use_cache": True, "num_beams": 3},
}


def generate_in_all_modes(model):
    tokens = {}
    for mode, options in MODES.items():
        torch.manual_seed(7 + getattr(model.lm_head, "tp_index", 0))  # only a first rank has the reference's seed
        tokens[mode] = model.generate(**PROMPTS, max_new_tokens=6, **options).tolist()
    return tokens


class Generating(transformers.TrainerCallback):
    def __init__(self):
        self.tokens = []

    def on_epoch_end(self, args, state, control, model, **kwargs):
        self.tokens.append(generate_in_all_modes(model))


def generate_before_and_from_a_callback(case, folder, tp=None):
    trainer = make_trainer(case, folder, tp)
    trainer.add_callback(callback := Generating())
    before = generate_in_all_modes(trainer.model)
    trainer.train()
    return before, *callback.tokens


@pytest.mark.parametrize("family", ["mistral", "smol"])
@pytest.mark.covering("tp2-mistral", "tp4-smol")
def test_greedy_sampled_and_beam(ranks, family, tmp_path):
    case = Case(partial(make_model, family), partial(make_rows, 8), micro_batch=4)
    expected = generate_before_and_from_a_callback(case, tmp_path)

    assert ranks.run(generate_before_and_from_a_callback, case, tmp_path, ranks.tp) == [expected] * ranks.size
    assert expected[0]["sampled"] != expected[0]["greedy"] != expected[1]["greedy"]


def predict(case, folder, tp=None):
    trainer = make_trainer(case, folder, tp)
    trainer.train()
    return trainer.predict(make_rows(9, lengths=(4, 6, 5), seed=2), max_new_tokens=4)


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(("layout", "model"), [("tp2xdp2", ("smol",)), ("dp2", ("t5",)), ("tp2xdp2", ("flan-t5",))])
@pytest.mark.covering
def test_seq2seq_trainer_predicts_with_generate(layouts, layout, model, beams, tmp_path):
    case = Case(
        partial(make_model, *model),
        arguments={"predict_with_generate": True, "generation_num_beams": beams},
        micro_batch=2,
        trainer=lambda library: library.Seq2SeqTrainer,
        options=lambda model: {"data_collator": partial(pad_rows, side="left")},
    )
    expected = predict(case, tmp_path)
    for ours in layouts[layout].run(predict, case, tmp_path, layouts[layout].tp):
        assert len(ours.predictions) == 9
        np.testing.assert_array_equal(ours.predictions, expected.predictions)
        assert ours.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-3)


def test_max_time_is_refused(tp2, tmp_path):
    for message in tp2.errors(lambda: make_trainer(Case(), tmp_path, 2).model.generate(**PROMPTS, max_time=5.0)):
        assert "Use max_new_tokens" in message
