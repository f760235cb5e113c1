"""A subclass of `nn.Linear` is sharded, or the summary says why not."""

from contextlib import redirect_stdout
from functools import partial
from io import StringIO

import pytest
import torch
from cases import Case, assert_same_run, make_model, train, with_lora


class Tagged(torch.nn.Linear):
    def reset_parameters(self):
        torch.nn.init.normal_(self.weight)


class Normalising(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) / self.weight.norm()


def with_class(kind, ends=("proj", "lm_head")):
    model = make_model()
    for name, module in model.named_modules():
        if name.endswith(ends):
            module.__class__ = kind
    return model


def summary_and_held_part(ranks, model, folder):
    def script():
        with redirect_stdout(StringIO()) as output:
            return train(case, folder / "ranks", 2), output.getvalue()

    case = Case(model, micro_batch=4)
    runs, outputs = zip(*ranks.run(script), strict=True)
    reference = train(case, folder / "one")
    assert_same_run(runs, reference, model())
    return outputs[0], runs[0].held / reference.held


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora], ids=["all weights", "LoRA"])
def test_one_that_keeps_the_forward_is_sharded(tp2, wrap, tmp_path):
    summary, held = summary_and_held_part(tp2, lambda: wrap(with_class(Tagged)), tmp_path)
    assert "whole on each rank" not in summary
    assert held < 0.56


@pytest.mark.parametrize("ends", ["proj", "down_proj", "lm_head"])
def test_one_with_its_own_forward_is_replicated_and_named(tp2, ends, tmp_path):
    summary, held = summary_and_held_part(tp2, partial(with_class, Normalising, ends), tmp_path)
    assert "as a subclass of nn.Linear with a forward or weights of its own: Normalising" in summary
    assert 0.55 < held < 1
