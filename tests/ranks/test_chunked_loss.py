"""The chunked loss for any head: what a model does between its head and its loss is followed, or gets true logits."""

import inspect
from functools import partial

import pytest
import torch
import transformers
from cases import Case, assert_equals_one_process, make_model, make_rows, make_trainer, pad_rows, with_lora, zero, zero3
from operations import Recorder, nodes_behind
from releases import enable_checkpointing
from torch.nn.functional import cross_entropy

from hf_autotp.engine.sharded_model import loss_only

VOCABULARY = 1024
ROWS = partial(make_rows, 16)


def holds_whole_logits(case, folder, tp):
    """Of one training step on a batch of 88 tokens, whose loss takes chunks of fewer."""
    trainer = make_trainer(case, folder, tp)
    trainer.args.max_steps = 1
    with pytest.MonkeyPatch.context() as patch, Recorder() as recorder:
        patch.setattr("hf_autotp.parallel.loss.CHUNK_LOGITS", 8 * VOCABULARY)
        trainer.train()
    tokens = case.micro_batch * 10
    return any(shape[-1:] == (VOCABULARY,) and torch.Size(shape[:-1]).numel() >= tokens for shape in recorder.stored)


def own_head(loss_of):
    """A user's subclass whose loss is `loss_of(model, logits, labels)`."""

    class Own(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
            logits = self.lm_head(self.model(input_ids, attention_mask).last_hidden_state)
            loss = None if labels is None else loss_of(self, logits, labels)
            return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    torch.manual_seed(0)
    return Own(make_model(vocab_size=VOCABULARY).config)


def shifted(logits, labels, **options):
    return cross_entropy(logits[..., :-1, :].contiguous().view(-1, logits.size(-1)), labels[:, 1:].flatten(), **options)


def picked(model, logits, labels):
    is_target = labels[:, 1:] != -100
    return cross_entropy(logits[:, :-1][is_target].float(), labels[:, 1:][is_target])


def weighted(model, logits, labels):
    losses = shifted(3 * torch.tanh(logits * 2) / 1.5, labels, reduction="none")
    return (losses * torch.linspace(0, 2, len(losses))).mean()


def changed_in_place(model, logits, labels):
    doubled = logits * 2
    logits[..., 5] = -3
    return shifted(logits, labels) + shifted(doubled, labels)


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, logits: logits / 2)
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


def kept(model, logits, labels):
    model.last_logits = logits
    return shifted(logits, labels)


FOLLOWED = {
    "shifted": partial(own_head, lambda model, logits, labels: shifted(logits, labels)),
    "picked": partial(own_head, picked),
    "capped and weighted": partial(own_head, weighted),
    "T5": partial(make_model, "t5", vocab_size=VOCABULARY),
    "BERT": partial(make_model, "bert", "MaskedLM", vocab_size=VOCABULARY),
    "Gemma 4": partial(make_model, "gemma4", vocab_size=VOCABULARY, vocab_size_per_layer_input=VOCABULARY),
    "a saved head": lambda: with_lora(make_model(vocab_size=VOCABULARY), modules_to_save=["lm_head"]),
}
NEEDING_LOGITS = {
    "a z-loss": lambda model, logits, labels: shifted(logits, labels) + logits.logsumexp(-1).square().mean() / 50,
    "smoothed": lambda model, logits, labels: shifted(logits, labels, label_smoothing=0.2),
    "changed in place": changed_in_place,
    "an autograd function": lambda model, logits, labels: shifted(Halved.apply(logits), labels),
    "kept": kept,
}


def bart_with_bias():
    model = make_model("bart", vocab_size=VOCABULARY)
    model.final_logits_bias.normal_()
    return model


@pytest.mark.parametrize("name", [*FOLLOWED, "BART"])
@pytest.mark.parametrize("layout", ["tp2", "alone"])
def test_it_equals_one_process_without_whole_logits(layouts, layout, name, tmp_path):
    ranks, case = layouts[layout], Case(FOLLOWED.get(name, bart_with_bias), ROWS, engine=zero(1), micro_batch=8)
    assert_equals_one_process(ranks, case, tmp_path)
    assert not any(ranks.run(holds_whole_logits, case, tmp_path, ranks.tp))


@pytest.mark.parametrize("name", ["T5", "BERT", "Gemma 4", "a saved head"])
@pytest.mark.parametrize("layout", ["tp2xdp2", "dp2"])
@pytest.mark.covering
def test_under_zero_3(layouts, layout, name, tmp_path):
    ranks, case = layouts[layout], Case(FOLLOWED[name], ROWS, engine=zero3(), micro_batch=4)
    assert_equals_one_process(ranks, case, tmp_path)
    assert set(ranks.run(holds_whole_logits, case, tmp_path, ranks.tp)) == {name == "BERT"}  # whose head is nested


@pytest.mark.parametrize("name", NEEDING_LOGITS)
@pytest.mark.parametrize("layout", ["tp2", "alone"])
@pytest.mark.covering
def test_a_loss_that_needs_the_logits_gets_them(layouts, layout, name, tmp_path):
    ranks, case = layouts[layout], Case(partial(own_head, NEEDING_LOGITS[name]), ROWS, engine=zero(1), micro_batch=8)
    assert_equals_one_process(ranks, case, tmp_path)
    assert all(ranks.run(holds_whole_logits, case, tmp_path, ranks.tp))


def at_full_size(loss_of):
    """The dry run's copy has a smaller vocabulary, so it sees the plain loss."""

    def loss(model, logits, labels):
        if logits.size(-1) == VOCABULARY:
            return loss_of(model, logits, labels)
        return cross_entropy(logits.flatten(0, 1), labels.flatten())

    return partial(own_head, loss)


@pytest.mark.parametrize("name", ["a z-loss", "smoothed", "changed in place"])
@pytest.mark.parametrize("engine", [zero(1), zero3()], ids="13")
@pytest.mark.covering
def test_logits_that_the_dry_run_did_not_see_read_are_computed_when_they_are(tp2, name, engine, tmp_path):
    assert_equals_one_process(
        tp2, Case(at_full_size(NEEDING_LOGITS[name]), ROWS, engine=engine, micro_batch=8), tmp_path
    )


def test_an_autograd_function_that_the_dry_run_did_not_see_is_refused(tp2, tmp_path):
    case = Case(at_full_size(NEEDING_LOGITS["an autograd function"]), ROWS, micro_batch=8)
    for message in tp2.errors(lambda: make_trainer(case, tmp_path, 2).train()):
        assert "gave its logits to an autograd function of its own" in message


@pytest.mark.parametrize("checkpointing", [False, True])
def test_without_tp_a_model_gets_the_fused_ops_and_the_chunked_loss(layouts, checkpointing, tmp_path):
    case = Case(
        partial(make_model, "gemma3"), ROWS, {"activation_checkpointing": checkpointing}, zero(2), micro_batch=4
    )

    def nodes():
        trainer = make_trainer(case, tmp_path, 1)
        if checkpointing:
            enable_checkpointing(trainer.model)
        return nodes_behind(trainer.compute_loss(trainer.model.train(), pad_rows(make_rows(2))))

    assert_equals_one_process(layouts["dp2"], case, tmp_path)
    counts = layouts["dp2"].run(nodes)[0]
    mlp = "_GluBackward" if checkpointing else "_GluLinearBackward"
    assert [counts[name] for name in ("_CrossEntropyBackward", "_NormBackward", "_RopeBackward", mlp)] == [1, 13, 2, 2]


def test_without_tp_a_gradient_penalty_equals_one_process(layouts, tmp_path):
    def trainer(library):
        class Penalised(library.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                embedded = self.model.get_input_embeddings()(inputs["input_ids"])
                with loss_only(self.model):
                    loss = model(inputs_embeds=embedded, labels=inputs["labels"]).loss
                return loss + torch.autograd.grad(loss, embedded, create_graph=True)[0].square().sum()

        return Penalised

    case = Case(partial(make_model, "gemma2"), ROWS, engine=zero(1), micro_batch=8, trainer=trainer)
    assert_equals_one_process(layouts["alone"], case, tmp_path)


def test_without_tp_a_model_whose_loss_fails_in_the_dry_run_trains_with_whole_logits(layouts, tmp_path):
    def only_at_full_size(model, logits, labels):
        return cross_entropy(logits.view(-1, VOCABULARY), labels.flatten())

    case = Case(partial(own_head, only_at_full_size), ROWS, engine=zero(1), micro_batch=8)
    assert_equals_one_process(layouts["alone"], case, tmp_path)
    assert all(layouts["alone"].run(holds_whole_logits, case, tmp_path, 1))


def test_a_hook_finds_the_forwards_own_signature(tp2, tmp_path):
    """ms-swift drops the positions of a model whose forward seems not to take them."""

    def script():
        model = make_trainer(Case(), tmp_path, 2).model
        with loss_only(model):
            return "forward" in vars(model), list(inspect.signature(model.forward).parameters)

    assert tp2.run(script) == [(True, list(inspect.signature(make_model().forward).parameters))] * 2


@pytest.mark.parametrize("layout", ["tp2", "dp2"])
def test_it_tells_which_targets_were_the_likeliest_tokens(layouts, layout, tmp_path):
    batch = pad_rows(make_rows(2))
    labels = make_model()(**batch).logits.argmax(-1).roll(1, dims=-1)
    labels[:, ::3] = (labels[:, ::3] + 1) % 60

    def script(tp):
        model, hits = make_trainer(Case(), tmp_path, tp).model, []
        with loss_only(model, hits):
            model(**batch | {"labels": labels})
        return [each.view_as(labels)[:, :-1].tolist() for each in hits]

    expected = [[position % 3 != 0 for position in range(1, labels.size(1))]] * 2
    assert layouts[layout].run(script, layouts[layout].tp) == [[expected]] * 2
