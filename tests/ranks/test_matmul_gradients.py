"""The autograd functions at the ends of a block, against autograd on the full tensors."""

from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, pairwise, starmap

import pytest
import torch
from overlapping import LINKS, late_collectives, overlapping
from seeded import RANKS, TP, WIDTH, loss_of, own, tokens_of, values
from torch.nn.functional import linear
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from hf_autotp.kernels.variants import Activation, Rope
from hf_autotp.parallel import collectives
from hf_autotp.parallel.matmul.backlog import keeping_backlog
from hf_autotp.parallel.matmul.ends import Source
from hf_autotp.parallel.matmul.pack import Adapter, Adapters, Pack
from hf_autotp.parallel.matmul.sequence import (
    Gather,
    all_gather_linear,
    glu_mlp,
    linear_reduce_scatter,
    replayed_glu_mlp,
)

SHAPE = 2, 21, WIDTH  # 11 tokens a rank, of which the last two of all are padding


class Layers:
    """A rank's layers that read one input. Of three, the second has no adapter."""

    def __init__(self, rank, sizes, inputs, training, has_bias=False, are_adjacent=True, is_row=False):
        weights = values(10 + rank + 20 * is_row, sum(sizes), inputs).detach().split(sizes)
        self.weights = [
            (each if are_adjacent else each.clone()).requires_grad_("LoRA" not in training) for each in weights
        ]
        self.biases = [values(20 if is_row else 20 + rank, size) if has_bias else None for size in sizes]
        self.adapted = [index for index in range(len(sizes)) if "LoRA" in training and (index != 1 or len(sizes) < 3)]
        own_seed, shared_seed = 50 + 10 * rank, 40
        down_seed, up_seed = (own_seed, shared_seed) if is_row else (shared_seed, own_seed)
        self.downs = [values(down_seed + index, 2 + index, inputs) for index in self.adapted]
        self.ups = [values(up_seed + 5 + index, sizes[index], 2 + index) for index in self.adapted]
        self.dropout, self.is_row = 0.25 * ("dropout" in training), is_row
        self.pack = Pack(self.weights, self.biases, inputs if is_row else sum(sizes))
        if self.adapted:
            places = [slice(sum(sizes[:index]), sum(sizes[: index + 1])) for index in self.adapted]
            ranks = starmap(slice, pairwise(accumulate(map(len, self.downs), initial=0)))
            torch.manual_seed(rank + 10 * is_row)
            self.pack.adapters = Adapters(
                list(map(Adapter, self.downs, self.ups, places, ranks)), sum(sizes), 1.5, self.dropout
            )

    def outputs(self, inputs, by_rank):
        """Computes what PEFT would, with the masks that the ranks draw: a row's own, or each's for its tokens."""
        outputs = [linear(inputs, weight) for weight in self.weights]
        padded = -(-inputs[..., 0].numel() // TP) * TP
        drawers = [self] if self.is_row else by_rank
        for place, (index, down, up) in enumerate(zip(self.adapted, self.downs, self.ups, strict=True)):
            dropped = inputs
            if self.dropout:
                masks = [each.pack.adapters.masks_for(padded // len(drawers)) for each in drawers]
                mask = torch.cat(masks, 1)[place, : inputs[..., 0].numel()]
                dropped = inputs * mask.view(inputs.shape) / (1 - self.dropout)
            outputs[index] = outputs[index] + 1.5 * linear(linear(dropped, down), up)
        share = 1 / TP if self.is_row else 1
        return [each if bias is None else each + share * bias for each, bias in zip(outputs, self.biases, strict=True)]

    def replicated(self):
        return [*self.ups, *self.biases] if self.is_row else self.downs

    def assert_gradients(self, by_rank, group):
        for index, parameter in enumerate(self.pack.parameters):
            if parameter is None or not parameter.requires_grad:
                continue
            true = [each.pack.parameters[index].grad for each in by_rank]
            if any(parameter is each for each in self.replicated()):
                torch.testing.assert_close(collectives.all_reduce(parameter.grad, group), sum(true))
            else:
                torch.testing.assert_close(parameter.grad, true[group.rank])


@contextmanager
def hiding(link):
    with ExitStack() as stack:
        if link in LINKS:
            stack.enter_context(overlapping(link))
            stack.enter_context(late_collectives())
        yield


def backward(loss, training, *layers):
    weights = {weight for each in layers for weight in each.pack.parameters if "backlog" in training}
    with keeping_backlog(loss, weights):
        loss.backward()


def each_way(test):
    """Runs a test with each kind of training, and with the collectives hidden in each way."""
    test = pytest.mark.parametrize("training", ["autograd", "backlog", "LoRA", "LoRA with dropout and a backlog"])(test)
    return pytest.mark.parametrize("link", ["short collectives", *LINKS])(test)


def rope_tables():
    angles = values(30, 1, SHAPE[1], 2).detach().repeat(1, 1, 2)
    return angles.cos(), angles.sin()


def with_rope(query, key, value):
    by_head = (each.unflatten(-1, (-1, 4)) for each in (query, key))
    return *(each.flatten(2) for each in apply_rotary_pos_emb(*by_head, *rope_tables(), unsqueeze_dim=2)), value


@each_way
@pytest.mark.parametrize(
    ("are_adjacent", "has_bias", "rotates", "keeps_full_input", "reads_full_input"),
    [(True, True, True, False, False), (True, False, False, True, True), (False, True, True, False, True)],
)
def test_all_gather_linear(
    on_ranks, link, training, are_adjacent, has_bias, rotates, keeps_full_input, reads_full_input
):
    def loss(full, outputs, rank):
        read = [*outputs, full] if reads_full_input else outputs
        return sum(loss_of(output, 4 * rank + index) for index, output in enumerate(read))

    def check(group):
        make = partial(Layers, sizes=[8, 4, 4], inputs=WIDTH, training=training, has_bias=has_bias)
        full, by_rank = values(0, *SHAPE), [make(rank) for rank in RANKS]
        expected = [layers.outputs(full, by_rank) for layers in by_rank]
        expected = [with_rope(*outputs) if rotates else outputs for outputs in expected]
        sum(loss(full, outputs, rank) for rank, outputs in enumerate(expected)).backward()
        shard, layers = own(tokens_of(full, group.rank)), make(group.rank, are_adjacent=are_adjacent)
        gather = Gather(SHAPE, group, Rope(*rope_tables(), 4) if rotates else None)
        with hiding(link):
            gathered, *outputs = all_gather_linear(
                shard, Source(shard, keeps_full=keeps_full_input), layers.pack, gather
            )
            backward(loss(gathered, outputs, group.rank), training, layers)

        torch.testing.assert_close([gathered, *outputs], [full, *expected[group.rank]])
        torch.testing.assert_close(shard.grad, tokens_of(full.grad, group.rank))
        layers.assert_gradients(by_rank, group)

    on_ranks(check)


@each_way
def test_linear_reduce_scatter(on_ranks, link, training):
    def check(group):
        make = partial(Layers, sizes=[WIDTH], inputs=8, training=training, has_bias=True, is_row=True)
        inputs, by_rank = [values(rank, *SHAPE[:2], 8) for rank in RANKS], [make(rank) for rank in RANKS]
        expected = sum(layers.outputs(each, by_rank)[0] for layers, each in zip(by_rank, inputs, strict=True))
        sum(loss_of(tokens_of(expected, rank), rank) for rank in RANKS).backward()
        mine, layers = own(inputs[group.rank]), make(group.rank)
        is_real = tokens_of(torch.ones(SHAPE), group.rank)
        with hiding(link):
            output = linear_reduce_scatter(mine, layers.pack, group) * is_real
            backward(loss_of(output, group.rank), training, layers)

        torch.testing.assert_close([output, mine.grad], [tokens_of(expected, group.rank), inputs[group.rank].grad])
        layers.assert_gradients(by_rank, group)

    on_ranks(check)


@each_way
@pytest.mark.parametrize(
    ("activation", "keeps_full_input", "is_replayed"),
    [*((each, each is Activation.GELU, False) for each in Activation), (Activation.SILU, False, True)],
)
def test_glu_mlp(on_ranks, link, training, activation, keeps_full_input, is_replayed):
    def make(rank):
        return Layers(rank, [8, 8], WIDTH, training), Layers(rank, [WIDTH], 8, training, is_row=True)

    def check(group):
        half, (columns, rows) = values(0, 44, WIDTH), zip(*map(make, RANKS), strict=True)
        expected = 0
        for rank in RANKS:
            gate, up = columns[rank].outputs(2 * half, columns)
            expected = expected + rows[rank].outputs(activation.apply(gate) * up, rows)[0]
        sum(loss_of(tokens_of(expected, rank), rank) for rank in RANKS).backward()
        kept, (column, row) = own(tokens_of(half, group.rank)), make(group.rank)
        with hiding(link):
            source = Source(kept, lambda hidden: 2 * hidden, keeps_full_input)
            operands = 2 * kept, source, column.pack, row.pack, activation, group
            output = replayed_glu_mlp(*operands)() if is_replayed else glu_mlp(*operands)
            backward(loss_of(output, group.rank), training, column, row)

        torch.testing.assert_close([output, kept.grad], [tokens_of(each, group.rank) for each in (expected, half.grad)])
        column.assert_gradients(columns, group)
        row.assert_gradients(rows, group)

    on_ranks(check)
