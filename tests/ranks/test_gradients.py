"""Each autograd function that communicates, against autograd on the full tensors.

Every rank can compute every rank's values, since they follow from a seed. A loss is the sum of each output times a
random tensor: summed over the ranks where each has its own output, and counted once where all have the same.
"""

from dataclasses import replace
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import cross_entropy, linear, pad, rms_norm
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from hf_autotp.kernels.variants import IDENTITY, Activation, LogitTransform, Rope
from hf_autotp.mesh import get_mesh
from hf_autotp.parallel import collectives
from hf_autotp.parallel.loss import Scoring, score_tokens
from hf_autotp.parallel.matmul import Gather, all_gather_linear, gathering_linear, glu_mlp
from hf_autotp.parallel.spread_norm import Spread, norm_across_ranks
from hf_autotp.sharding.spec import ShardSpec

TP, SHAPE, WIDTH = 4, (2, 5, 6), 6  # 10 tokens, so the last ranks have padding
RANKS = range(TP)
FEATURES = replace(ShardSpec.even(WIDTH, TP), dim=2)  # 2, 2, 1 and 1


@pytest.fixture
def on_ranks(tp4):
    return lambda check, *args: tp4.run(lambda: check(get_mesh(TP, timedelta(minutes=30)).tp, *args))


def values(seed, *shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype).requires_grad_()


def own(tensor):
    return tensor.detach().clone().requires_grad_()


def loss_of(output, seed):
    return (output * values(100 + seed, *output.shape, dtype=output.dtype)).sum()


def tokens_of(full, rank):
    """[..., H] -> [1, T/n, H]"""
    flat = full.flatten(0, -2)
    return pad(flat, (0, 0, 0, -len(flat) % TP)).chunk(TP)[rank][None]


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


def column_layers(rank, are_adjacent, has_bias):
    """Query, key and value, with heads of 4 features."""
    weights = values(10 + rank, 16, WIDTH).detach().split([8, 4, 4])
    weights = [weight.requires_grad_() if are_adjacent else own(weight) for weight in weights]
    return [Column(weight, values(20 + rank, len(weight)) if has_bias else None) for weight in weights]


class Column:
    def __init__(self, weight, bias):
        self.weight, self.bias = weight, bias


def rope_tables():
    angles = values(30, 1, SHAPE[1], 2).detach().repeat(1, 1, 2)
    return angles.cos(), angles.sin()


def with_rope(query, key, value):
    by_head = (each.unflatten(-1, (-1, 4)) for each in (query, key))
    return *(each.flatten(2) for each in apply_rotary_pos_emb(*by_head, *rope_tables(), unsqueeze_dim=2)), value


@pytest.mark.parametrize("keeps_full_input", [False, True])
@pytest.mark.parametrize("rotates", [False, True])
@pytest.mark.parametrize(("are_adjacent", "has_bias"), [(True, True), (True, False), (False, True)])
def test_all_gather_linear(on_ranks, are_adjacent, has_bias, rotates, keeps_full_input):
    def loss(full, outputs, rank):
        return sum(loss_of(output, 4 * rank + index) for index, output in enumerate((full, *outputs)))

    def check(group):
        full, by_rank = values(0, *SHAPE), [column_layers(rank, False, has_bias) for rank in RANKS]
        for rank, columns in enumerate(by_rank):
            outputs = [linear(full, column.weight, column.bias) for column in columns]
            loss(full, with_rope(*outputs) if rotates else outputs, rank).backward()
        shard, columns = own(tokens_of(full, group.rank)), column_layers(group.rank, are_adjacent, has_bias)
        gather = Gather(SHAPE, group, keeps_full_input, Rope(*rope_tables(), 4) if rotates else None)
        gathered = all_gather_linear(shard, columns, gather)
        loss(gathered, gathered.projections.values(), group.rank).backward()

        torch.testing.assert_close(shard.grad, tokens_of(full.grad, group.rank))
        for column, true in zip(columns, by_rank[group.rank], strict=True):
            torch.testing.assert_close(column.weight.grad, true.weight.grad)
            if has_bias:
                torch.testing.assert_close(column.bias.grad, true.bias.grad)

    on_ranks(check)


@pytest.mark.parametrize("activation", Activation, ids=lambda activation: activation.name)
@pytest.mark.parametrize("long_from", [1, 1000], ids=["own tokens first", "all at once"])
def test_glu_mlp(on_ranks, activation, long_from):
    def check(group):
        full, gate, up, down = values(0, 12, WIDTH), values(1, 8, WIDTH), values(2, 8, WIDTH), values(3, WIDTH, 8)
        expected = linear(activation.apply(linear(full, gate)) * linear(full, up), down)
        sum(loss_of(tokens_of(expected, rank), rank) for rank in RANKS).backward()
        mine = slice(2 * group.rank, 2 * group.rank + 2)
        shard, own_down = own(tokens_of(full, group.rank)), own(down[:, mine])
        own_gate, own_up = (half.requires_grad_() for half in torch.cat([gate[mine], up[mine]]).detach().chunk(2))
        with patch.object(collectives, "LONG_COLLECTIVE", long_from):
            output = glu_mlp(shard, group, activation, own_down, own_gate, own_up)
            loss_of(output, group.rank).backward()

        torch.testing.assert_close(output, tokens_of(expected, group.rank))
        torch.testing.assert_close(
            [shard.grad, own_gate.grad, own_up.grad, own_down.grad],
            [tokens_of(full.grad, group.rank), gate.grad[mine], up.grad[mine], down.grad[:, mine]],
        )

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
