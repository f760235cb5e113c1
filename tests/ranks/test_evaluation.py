"""`evaluate` and `predict` give what one process gives, at any time."""

from functools import partial

import numpy as np
import pytest
import torch
from cases import Case, Stream, assert_equals_one_process, make_model, make_rows, make_trainer, pad_rows
from models import VOCABULARY
from releases import needs

ROWS = make_rows(11, lengths=(5, 12, 7), seed=2)


def accuracy(prediction):
    guesses = prediction.predictions if prediction.predictions.ndim == 2 else prediction.predictions.argmax(-1)
    return {"rows": len(guesses), "hits": int((guesses[:, :-1] == prediction.label_ids[:, 1:]).sum())}


def without_timings(metrics):
    return {name: value for name, value in metrics.items() if not name.endswith(("time", "per_second"))}


def assert_same_metrics(ours, theirs):
    assert without_timings(ours) == pytest.approx(without_timings(theirs), rel=1e-4)


def predict_before_and_after(case, folder, rows, tp=None):
    trainer = make_trainer(case, folder, tp)
    before = trainer.predict(rows)
    trainer.train()
    return before, trainer.predict(rows)


@pytest.mark.parametrize("family", ["llama", "smol"])
@pytest.mark.covering
def test_predict_gives_each_row_once_in_order_with_whole_logits(ranks, family, tmp_path):
    case = Case(partial(make_model, family), micro_batch=4)
    expected = predict_before_and_after(case, tmp_path, ROWS)
    for outputs in ranks.run(predict_before_and_after, case, tmp_path, ROWS, ranks.tp):
        for ours, theirs in zip(outputs, expected, strict=True):
            assert ours.predictions.shape == (11, 12, VOCABULARY)
            np.testing.assert_allclose(ours.predictions, theirs.predictions, atol=1e-4)
            np.testing.assert_array_equal(ours.label_ids, theirs.label_ids)
            assert_same_metrics(ours.metrics, theirs.metrics)


def evaluate(case, folder, rows, tp=None):
    return make_trainer(case, folder, tp).evaluate(rows)


@pytest.mark.parametrize(
    "rows", [ROWS[:1], ROWS[:8], ROWS[:9], ROWS[:10], Stream(ROWS[:9])], ids=str.split("1 8 9 10 stream")
)
@pytest.mark.parametrize("metrics", [None, accuracy])
@pytest.mark.covering
def test_evaluate_without_training(tp2xdp2, rows, metrics, tmp_path):
    case = Case(options=lambda model: {"compute_metrics": metrics})
    expected = evaluate(case, tmp_path, list(rows))
    for ours in tp2xdp2.run(evaluate, case, tmp_path, rows, 2):
        assert_same_metrics(ours, expected)
        assert ours["eval_samples_per_second"] * ours["eval_runtime"] == pytest.approx(len(list(rows)), rel=0.02)


def test_several_sets_on_start_and_during_training(tp2xdp2, tmp_path):
    options = {
        "eval_dataset": {"a": ROWS, "b": ROWS[:3]},
        "compute_metrics": accuracy,
        "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1),
    }
    arguments = {"eval_on_start": True, "eval_strategy": "steps", "eval_accumulation_steps": 1}
    case = Case(arguments=arguments, micro_batch=2, options=lambda model: options)
    runs, reference = assert_equals_one_process(tp2xdp2, case, tmp_path)

    assert runs[0].series("eval_a_rows") == [11] * 4
    for key in ("eval_a_loss", "eval_a_hits", "eval_b_loss", "eval_b_hits", "eval_b_rows"):
        assert runs[0].series(key) == pytest.approx(reference.series(key), rel=1e-4)


class RunningAccuracy:
    rows = hits = 0

    def __call__(self, prediction, compute_result):
        batch = accuracy(prediction)
        self.rows, self.hits = self.rows + batch["rows"], self.hits + batch["hits"]
        return {"rows": self.rows, "hits": self.hits} if compute_result else None


def test_batch_eval_metrics(tp2xdp2, tmp_path):
    case = Case(arguments={"batch_eval_metrics": True}, options=lambda model: {"compute_metrics": RunningAccuracy()})
    for ours in tp2xdp2.run(evaluate, case, tmp_path, ROWS[:9], 2):
        assert ours["eval_rows"] == 9
        assert_same_metrics(ours, evaluate(case, tmp_path, ROWS[:9]))


def test_inputs_and_losses_for_metrics(tp2xdp2, tmp_path):
    def sums(prediction):
        return {"inputs": prediction.inputs.clip(0).sum(), "losses": prediction.losses.sum()}

    case = Case(arguments={"include_for_metrics": ["inputs", "loss"]}, options=lambda model: {"compute_metrics": sums})
    assert_same_metrics(tp2xdp2.run(evaluate, case, tmp_path, ROWS[:9], 2)[0], evaluate(case, tmp_path, ROWS[:9]))


@needs("transformers", "5.27", "keeps a NaN in the evaluation loss")
def test_a_batch_without_labels_is_left_out_of_the_loss_as_in_one_process(tp2, tmp_path):
    rows = [{**row, "labels": [-100] * len(row["labels"])} for row in ROWS[:2]] + ROWS
    assert_same_metrics(tp2.run(evaluate, Case(), tmp_path, rows, 2)[0], evaluate(Case(), tmp_path, rows))


def test_a_loss_that_draws_random_inputs_draws_the_first_ranks(tp2, tmp_path):
    def trainer(library):
        class Noisy(library.Trainer):
            def compute_loss(self, model, inputs, *args, **kwargs):
                inputs["input_ids"][torch.rand(inputs["input_ids"].shape) < 0.5] = 1
                return super().compute_loss(model, inputs, *args, **kwargs)

        return Noisy

    for ours in tp2.run(evaluate, Case(trainer=trainer), tmp_path, ROWS, 2):
        assert_same_metrics(ours, evaluate(Case(trainer=trainer), tmp_path, ROWS))


def own_loop(folder, tp=None):
    trainer = make_trainer(Case(), folder, tp)
    gather, sums, lengths = trainer.accelerator.gather_for_metrics, [], []
    for batch in trainer.get_eval_dataloader(ROWS[:9]):
        sums += gather(batch["input_ids"].sum(1)).tolist()
        lengths += gather(batch["attention_mask"].sum(1).tolist())
    return sums, lengths


def test_a_scripts_own_loop_over_the_trainers_loader(tp2xdp2, tmp_path):
    assert tp2xdp2.run(own_loop, tmp_path, 2) == [own_loop(tmp_path)] * 4


def inner_outputs(folder, tp=None):
    model = make_trainer(Case(partial(make_model, "smol", attn_implementation="eager")), folder, tp).model
    batch = pad_rows(ROWS[:3])
    with torch.no_grad():
        outputs = model(**batch, output_hidden_states=True, output_attentions=True)
        embedded = model.get_input_embeddings()(batch["input_ids"])
        from_embeddings = model.model(inputs_embeds=embedded, output_hidden_states=True, return_dict=False)
    return outputs.loss, outputs.hidden_states, outputs.attentions, from_embeddings


def test_hidden_states_and_attentions_are_whole(ranks, tmp_path):
    for outputs in ranks.run(inner_outputs, tmp_path, ranks.tp):
        torch.testing.assert_close(outputs, inner_outputs(tmp_path))
