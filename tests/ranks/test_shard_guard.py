"""Code that uses the weight of a split head or embedding directly."""

import io
from copy import deepcopy

import pytest
import torch
from cases import Case, assert_equals_one_process, lora_model, make_model, make_trainer, train
from torch.nn.functional import embedding, linear, normalize

from hf_autotp.parallel.vocabulary import GuardedParameter

HIDDEN, IDS = torch.ones(3, 36), torch.tensor([1, 2])


class InChunks(torch.autograd.Function):
    """As fused losses are written."""

    @staticmethod
    def forward(ctx, hidden, weight):
        return torch.cat([torch.mm(hidden, part.float().t()) for part in weight.split(8)], dim=1)


USES = {
    "linear": lambda weight: linear(HIDDEN, weight),
    "by keyword": lambda weight: linear(HIDDEN, weight=weight),
    "transposed": lambda weight: HIDDEN @ weight.T,
    "from the left": lambda weight: weight @ HIDDEN.T,
    "detached and cast": lambda weight: HIDDEN.double() @ weight.detach().double().t(),
    "through data": lambda weight: torch.einsum("th,vh->tv", HIDDEN, weight.data),
    "normalised": lambda weight: linear(HIDDEN, 2 * normalize(weight)),
    "sliced": lambda weight: torch.matmul(HIDDEN, weight[:8].transpose(0, 1)),
    "in an autograd function": lambda weight: InChunks.apply(HIDDEN, weight),
    "looked up": lambda weight: embedding(IDS, weight),
    "indexed": lambda weight: weight[IDS],
}


def guarded():
    weight = make_model("smol").lm_head.weight
    weight.__class__ = GuardedParameter
    return weight


@pytest.mark.parametrize("use", USES)
def test_each_direct_use_is_refused(use):
    USES[use](make_model("smol").lm_head.weight)
    with pytest.raises(RuntimeError, match=r"used directly.*part of the vocabulary.*Call the module"):
        USES[use](guarded())


def test_a_stored_shard_is_a_plain_tensor():
    weight, file = guarded(), io.BytesIO()
    torch.save([weight, weight.detach(), deepcopy(weight.detach())], file)
    stored = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert [type(each) for each in stored] == [torch.nn.Parameter, torch.Tensor, torch.Tensor]
    assert all(torch.equal(each, weight) for each in stored)


def with_own_loss(project):
    def trainer(library):
        class Fused(library.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                hidden = self.model.model(inputs["input_ids"]).last_hidden_state
                logits = project(hidden, self.model.lm_head)[:, :-1]
                return torch.nn.functional.cross_entropy(logits.transpose(1, 2), inputs["labels"][:, 1:])

        return Fused

    return Case(trainer=trainer)


def test_a_trainers_own_loss_may_call_the_head_but_not_take_its_weight(tp2, tmp_path):
    assert_equals_one_process(tp2, with_own_loss(lambda hidden, head: head(hidden)), tmp_path)
    for message in tp2.errors(train, with_own_loss(lambda hidden, head: hidden @ head.weight.T), tmp_path, 2):
        assert "used directly (in matmul)" in message


def test_a_frozen_heads_weight_is_guarded_outside_training_too(tp2, tmp_path):
    def script():
        head = make_trainer(Case(lambda: lora_model("smol")), tmp_path, 2).model.get_output_embeddings()
        return HIDDEN @ head.weight.T

    assert all("used directly" in message for message in tp2.errors(script))
