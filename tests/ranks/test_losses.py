"""Every way to change the loss or the model gives the true mean over the global batch."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from cases import Case, assert_equals_one_process, assert_same_run, make_model, make_rows, train
from models import VOCABULARY
from torch.nn.functional import cross_entropy

from hf_autotp import AutoTPMixin
from hf_autotp.rng import fork_rng


@pytest.fixture(params=[False, True], ids=["untied", "tied"])
def case(request):
    """With evaluation, and a last step in which one replica has only a filler."""
    return Case(
        model=partial(make_model, tie_word_embeddings=request.param),
        data=partial(make_rows, 18),
        arguments={"eval_strategy": "epoch"},
        micro_batch=2,
        options=lambda model: {"eval_dataset": make_rows(5, seed=2)},
    )


def next_token_loss(logits, labels, reduction):
    return cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction=reduction)


def test_label_smoothing(tp2xdp2, case, tmp_path):
    case.arguments["label_smoothing_factor"] = 0.2
    assert_equals_one_process(tp2xdp2, case, tmp_path)


def test_compute_loss_func(tp2xdp2, case, tmp_path):
    def sharpened(outputs, labels, num_items_in_batch):
        return next_token_loss(2 * outputs.logits, labels, "sum") / num_items_in_batch

    options = case.options(None) | {"compute_loss_func": sharpened}
    assert_equals_one_process(tp2xdp2, replace(case, options=lambda model: options), tmp_path)


def overriding(library, how):
    class Overriding(library.Trainer):
        loss_is_scaled_for_ga = {"declared mean": False, "declared sum": True}.get(how)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            if how == "through super":
                _, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            else:
                outputs = model(**inputs, output_hidden_states=True)
            logits = outputs.logits
            if how == "hidden states":
                logits = logits + sum(state.mean(-1, keepdim=True) * logits for state in outputs.hidden_states)
            if how == "declared sum":
                loss = next_token_loss(logits, inputs["labels"], "sum") / num_items_in_batch
            else:
                loss = next_token_loss(logits, inputs["labels"], "mean")
            return (loss, {"logits": logits}) if return_outputs else loss

    return Overriding


@pytest.mark.parametrize("how", ["mean", "declared mean", "declared sum", "through super", "hidden states"])
@pytest.mark.covering
def test_an_overridden_compute_loss_that_reads_logits(tp2xdp2, case, how, tmp_path):
    assert_equals_one_process(tp2xdp2, replace(case, trainer=partial(overriding, how=how)), tmp_path)


def test_the_mixin_in_front_of_someone_elses_trainer(tp2xdp2, case, tmp_path):
    def trainer(library):
        theirs = overriding(transformers, "mean")
        return theirs if library is transformers else type("Mixed", (AutoTPMixin, theirs), {})

    assert_equals_one_process(tp2xdp2, replace(case, trainer=trainer), tmp_path)


def test_an_overridden_training_step(tp2xdp2, case, tmp_path):
    def trainer(library):
        class OwnStep(library.Trainer):
            def training_step(self, model, inputs, num_items_in_batch=None):
                model.train()
                loss = model(**inputs).loss
                self.accelerator.backward(loss)
                return loss.detach()

        return OwnStep

    assert_equals_one_process(tp2xdp2, replace(case, trainer=trainer), tmp_path)


def test_a_models_own_loss_function(tp2xdp2, case, tmp_path):
    def model():
        model = case.model()
        model.loss_function = lambda logits, labels, **_: next_token_loss(logits.tanh(), labels, "mean")
        return model

    assert_equals_one_process(tp2xdp2, replace(case, model=model), tmp_path)


def test_hooks_on_the_embedding_and_the_head_still_see_whole_tensors(tp2xdp2, case, tmp_path):
    def model():
        model = case.model()
        model.model.embed_tokens.register_forward_hook(lambda module, args, output: output.roll(1, -1))
        model.lm_head.register_forward_hook(lambda module, args, output: output.roll(1, -1))
        return model

    assert_equals_one_process(tp2xdp2, replace(case, model=model), tmp_path)


def test_resized_embeddings(tp2xdp2, case, tmp_path):
    def model():
        model = case.model()
        model.resize_token_embeddings(VOCABULARY + 6)
        return model

    rows = [{key: [*row[key], VOCABULARY + 5] for key in row} for row in make_rows()]
    runs, _ = assert_equals_one_process(tp2xdp2, replace(case, model=model, data=lambda: rows), tmp_path)
    assert transformers.AutoModelForCausalLM.from_pretrained(runs[0].folder).config.vocab_size == VOCABULARY + 6


def test_model_init(tp2xdp2, case, tmp_path):
    options = case.options(None) | {"model": None, "model_init": lambda: case.model()}
    runs, reference = assert_equals_one_process(tp2xdp2, replace(case, options=lambda model: options), tmp_path)
    assert runs[0].held < 0.6 * reference.held


def test_neftune_equals_one_process_that_draws_the_same_noise(tp2, case, tmp_path):
    class SameNoise(transformers.Trainer):
        def training_step(self, *args):
            with fork_rng(torch.device("cpu"), self.args.seed, self.state.global_step, 0):
                return super().training_step(*args)

    noisy = replace(case, arguments={"neftune_noise_alpha": 5.0}, micro_batch=8)
    reference = train(replace(noisy, trainer=lambda library: SameNoise), tmp_path / "one")

    assert_same_run(tp2.run(train, noisy, tmp_path / "ranks", 2), reference, case.model())
    assert reference.series("loss") != pytest.approx(train(case, tmp_path / "quiet").series("loss"), rel=1e-3)


def classes(count=18):
    return [{**row, "labels": index % 3} for index, row in enumerate(make_rows(count, lengths=(4, 9, 6)))]


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.covering
def test_sequence_classification(tp2xdp2, case, family, tmp_path):
    model = partial(case.model, family, "SequenceClassification", num_labels=3)
    case = replace(case, model=model, data=classes, options=lambda model: {"eval_dataset": classes(5)})
    assert_equals_one_process(tp2xdp2, case, tmp_path)


def test_token_classification(tp2xdp2, tmp_path):
    model = partial(make_model, "qwen2", "TokenClassification", num_labels=VOCABULARY, classifier_dropout=0.0)
    assert_equals_one_process(tp2xdp2, Case(model, micro_batch=2), tmp_path)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_models_that_ignore_num_items_in_batch(dp2, family, tmp_path):
    def rows():
        return [{**row, "labels": row["input_ids"][: 2 + index % 7]} for index, row in enumerate(make_rows(18))]

    case = Case(partial(make_model, family, "Seq2SeqLM"), rows, micro_batch=2)
    assert_equals_one_process(dp2, case, tmp_path)
