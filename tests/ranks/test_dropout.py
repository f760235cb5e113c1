"""Random streams: shared where ranks compute copies, and apart where they compute shards or other rows."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from cases import Case, assert_same_run, make_model, make_trainer, on, rank, train
from models import VOCABULARY

# Dropout in attention, which is split, and before the classifier, which is copied.
TAGGER = partial(
    make_model, "smol", "TokenClassification", num_labels=VOCABULARY, attention_dropout=0.3, classifier_dropout=0.3
)


def draws(folder):
    trainer = make_trainer(Case(TAGGER, engine={"seed": rank()}, micro_batch=2), folder, 2)
    drawn = {"copied": [], "split": []}

    def draw(region, *_):
        drawn[region] += [torch.rand(()).item(), random.random(), np.random.rand()]

    trainer.model.score.register_forward_pre_hook(partial(draw, "copied"))
    trainer.model.model.layers[1].mlp.register_forward_pre_hook(partial(draw, "split"))
    trainer.train()
    return drawn


def test_which_ranks_share_a_stream_although_each_has_its_own_seed(tp2xdp2, tmp_path):
    drawn = tp2xdp2.run(draws, tmp_path)
    copied, split = ([each[region] for each in drawn] for region in ("copied", "split"))

    assert (copied[0], copied[2]) == (copied[1], copied[3])
    assert len({*copied[0], *copied[2]}) == 2 * 6 * 3  # replicas x micro-batches x libraries
    assert len({value for values in split for value in values}) == 4 * 6 * 3


@pytest.mark.parametrize("drawing_rank", [0, 1])
@pytest.mark.covering("1")
def test_what_a_callback_draws_on_one_rank_changes_nothing(tp2xdp2, drawing_rank, tmp_path):
    def draw():
        if rank() == drawing_rank:
            torch.rand(9)

    def callbacks(model):
        return {"callbacks": [on("on_step_begin", draw)]}

    case = Case(TAGGER, micro_batch=2)
    quiet = tp2xdp2.run(train, case, tmp_path / "quiet", 2)[0]
    drawing = tp2xdp2.run(train, replace(case, options=callbacks), tmp_path / "drawing", 2)[0]
    torch.testing.assert_close(drawing.weights, quiet.weights, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.covering("tp2-False", "tp2-True")
def test_gradient_checkpointing_replays_the_same_masks(ranks, reentrant, tmp_path):
    case = Case(TAGGER, micro_batch=4)
    arguments = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    kept = ranks.run(train, case, tmp_path / "kept", ranks.tp)[0]
    replayed = ranks.run(train, replace(case, arguments=arguments), tmp_path / "replayed", ranks.tp)
    assert_same_run(replayed, kept, TAGGER())
