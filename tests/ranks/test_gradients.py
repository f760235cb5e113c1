"""The autograd functions that communicate outside a block's matmuls, against autograd on the full tensors."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from seeded import RANKS, TP, WIDTH, loss_of, own, tokens_of, values
from torch.nn.functional import cross_entropy, kl_div, linear, rms_norm

from hf_autotp.kernels.variants import IDENTITY, Divergence, LogitTransform
from hf_autotp.parallel import collectives
from hf_autotp.parallel.divergence import Teaching, divergence_from
from hf_autotp.parallel.loss import Scoring, score_tokens
from hf_autotp.parallel.matmul.local import gathering_linear
from hf_autotp.parallel.spread_norm import Spread, norm_across_ranks
from hf_autotp.sharding.spec import ShardSpec

SHAPE = 2, 5, WIDTH  # 10 tokens, so the last ranks have padding
FEATURES = replace(ShardSpec.even(WIDTH, TP), dim=2)  # 2, 2, 1 and 1


def features_of(full, rank):
    return FEATURES.cut(full, rank)


def replicated(full, rank):
    return full


def partial_sum(full, rank):
    """Marks a tensor of which each rank has a term."""


# For each exchange: how the ranks hold its input, how they hold its output, and whether each goes on in its own way.
EXCHANGES = {
    "scatter_to_sequence_region": ((), replicated, tokens_of, True),
    "gather_from_sequence_region": ((SHAPE,), tokens_of, replicated, False),
    "reduce_scatter_to_sequence_region": ((), partial_sum, tokens_of, True),
    "all_gather_sequence": ((SHAPE,), tokens_of, replicated, True),
    "reduce_from_tp_region": ((), partial_sum, replicated, False),
    "copy_to_tp_region": ((), replicated, replicated, True),
    "gather_from_tp_region": ((FEATURES,), features_of, replicated, False),
    "all_gather_features": ((FEATURES,), features_of, replicated, True),
}


@pytest.mark.parametrize("name", EXCHANGES)
def test_an_exchange(on_ranks, name):
    arguments, held_before, held_after, diverges = EXCHANGES[name]

    def check(group):
        terms = [values(rank, *SHAPE) for rank in RANKS]
        full = own(sum(terms))
        mine = own(terms[group.rank] if held_before is partial_sum else held_before(full, group.rank))
        output = getattr(collectives, name)(mine, *arguments, group)
        loss_of(output, group.rank if diverges else 0).backward()
        sum(loss_of(held_after(full, rank), rank) for rank in (RANKS if diverges else [0])).backward()

        torch.testing.assert_close(output, held_after(full, group.rank))
        expected = full.grad if held_before is partial_sum else held_before(full.grad, group.rank)
        torch.testing.assert_close(mine.grad, expected)

    on_ranks(check)


def test_gathering_linear(on_ranks):
    def check(group):
        full, weight, spec = values(0, 12, WIDTH), values(1, 7, WIDTH), ShardSpec.even(7, TP)
        expected = linear(full, weight)
        sum(loss_of(tokens_of(expected, rank), rank) for rank in RANKS).backward()
        shard, own_weight = own(tokens_of(full, group.rank)), own(spec.cut(weight, group.rank))
        output = gathering_linear(shard, own_weight, spec, group)
        loss_of(output, group.rank).backward()

        torch.testing.assert_close(
            [output, shard.grad, own_weight.grad],
            [tokens_of(expected, group.rank), tokens_of(full.grad, group.rank), spec.cut(weight.grad, group.rank)],
        )

    on_ranks(check)


@pytest.mark.parametrize(
    ("spans", "groups"),
    [
        ([(0, 2), (2, 3), (3, 5), (5, 6)], 1),
        ([(0, 2), (2, 3), (3, 5), (5, 6)], 2),
        ([(0, 3), (0, 3), (3, 6), (3, 6)], 1),
    ],
    ids=["uneven", "two groups", "copies"],
)
def test_norm_across_ranks(on_ranks, spans, groups):
    def check(group):
        spec, rank, width = ShardSpec.of(range(*span) for span in spans).along(-1), group.rank, WIDTH // groups
        full, weight = values(0, *SHAPE, dtype=torch.float32), values(1, WIDTH, dtype=torch.float32)
        expected = rms_norm(full.unflatten(-1, (groups, -1)), [width], eps=0.1).flatten(-2) * (1 + weight)
        sum(loss_of(spec.cut(expected, each), each) for each in RANKS).backward()
        inputs = own(full), own(weight)
        spread = Spread(group, groups, spans[rank][0] // width, width, spec.first_holder(rank) == rank)
        output = norm_across_ranks(*(spec.cut(each, rank) for each in inputs), 1, 0.1, spread)
        loss_of(output, rank).backward()

        torch.testing.assert_close(output, spec.cut(expected, rank))
        torch.testing.assert_close(
            [collectives.all_reduce(each.grad, group) for each in inputs], [full.grad, weight.grad]
        )

    on_ranks(check)


@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize("transform", [IDENTITY, LogitTransform(3, 2)], ids=["plain", "scaled and capped"])
def test_cross_entropy(on_ranks, transform, with_entropy):
    def check(group):
        hidden, weight, bias = (values(0, *shape, dtype=torch.float32) for shape in [(11, WIDTH), (13, WIDTH), (13,)])
        targets, logits = torch.arange(11) * 5 % 13, linear(hidden, weight, bias)
        if transform != IDENTITY:
            logits = 2 * (logits / 3 / 2).tanh()
        expected = [cross_entropy(logits, targets, reduction="none")]
        if with_entropy:
            expected.append(torch.distributions.Categorical(logits=logits).entropy())
        sum(loss_of(each, index) for index, each in enumerate(expected)).backward()
        span = ShardSpec.even(13, TP).spans[group.rank]
        rows = slice(span.start, span.stop)
        inputs = own(hidden), own(weight[rows]), own(bias[rows])
        with patch.multiple("hf_autotp.parallel.loss", CHUNK_LOGITS=16, KEPT_LOGITS=16):  # some are computed again
            losses, statistics = score_tokens(*inputs, Scoring(targets - span.start, transform, with_entropy), group)
            outputs = [losses, statistics.entropy] if with_entropy else [losses]
            sum(loss_of(each, index) for index, each in enumerate(outputs)).backward()

        torch.testing.assert_close(outputs, expected)
        torch.testing.assert_close([each.grad for each in inputs], [hidden.grad, weight.grad[rows], bias.grad[rows]])

    on_ranks(check)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_divergence(on_ranks, beta):
    def check(group):
        shapes = (11, WIDTH), (13, WIDTH), (13,)
        student, teacher = ([values(seed, *shape, dtype=torch.float32) for shape in shapes] for seed in (0, 1))
        log_p = (2 * (linear(*student) / 3 / 2).tanh()).log_softmax(1)
        log_q = (linear(*teacher) / 2).log_softmax(1).detach()

        def kl(first, second):
            return kl_div(second, first, log_target=True, reduction="none").sum(1)

        log_m = (beta * log_q.exp() + (1 - beta) * log_p.exp()).log()
        mixed = beta * kl(log_q, log_m) + (1 - beta) * kl(log_p, log_m)
        expected = {0: kl(log_q, log_p), 1: kl(log_p, log_q)}.get(beta, mixed)
        loss_of(expected, 0).backward()
        spec = ShardSpec.even(13, TP)
        rows = slice(spec.spans[group.rank].start, spec.spans[group.rank].stop)
        inputs = own(student[0]), own(student[1][rows]), own(student[2][rows])
        kind = Divergence(beta, LogitTransform(3, 2), LogitTransform(2))
        teaching = Teaching(kind, teacher[0].detach(), *(each[rows].detach() for each in teacher[1:]))
        with patch("hf_autotp.parallel.loss.CHUNK_LOGITS", 13):  # 2 tokens of 4 rows, or 4 tokens of 3
            divergence, entropy = divergence_from(teaching, *inputs, spec, group)
            loss_of(divergence, 0).backward()

        torch.testing.assert_close([divergence, entropy], [expected, -(log_p.exp() * log_p).sum(1)])
        hidden, weight, bias = student
        torch.testing.assert_close([each.grad for each in inputs], [hidden.grad, weight.grad[rows], bias.grad[rows]])

    on_ranks(check)
