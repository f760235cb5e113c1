"""Small scripts, drawn from people's habits by a fixed seed. Each equals one process or is refused for a reason."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import pytest
import torch
from cases import TOLERANCE, Case, assert_same_run, make_rows, pad_rows, train
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from processes import Raised
from scripts import (
    ALL_STAGES,
    IN_ORDER,
    STAGES_3,
    TwoHeads,
    clamp_weights,
    l1_penalty,
    with_callback,
    with_penalty,
)

from hf_autotp import full_gradients, full_weights

STEPS, GLOBAL_BATCH = 3, 12  # which three replicas can share
PARTS = "backbone.embed_tokens", "backbone.layers.0.self_attn", "backbone.layers.1.mlp", "backbone.norm", "heads.1"
OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, lr=0.2),
    "momentum": partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.05),
    "AdamW": partial(torch.optim.AdamW, lr=5e-3, eps=1e-3, weight_decay=0.2),
    "Adagrad": partial(torch.optim.Adagrad, lr=1e-2, lr_decay=0.3, eps=1e-2),
}


def shrink_rows(step, model):
    with full_weights(model, "*.embed_tokens.weight", "heads.*") as weights:
        for weight in weights.values():
            weight[::2] *= 0.9


def flip_gradients(step, model):
    with full_gradients(model, "*.up_proj.weight", "heads.*") as gradients:
        for gradient in gradients.values():
            gradient.copy_(gradient.flip(0))


HABITS = {
    "clamps": partial(with_callback, on_step_end=clamp_weights),
    "edits full weights": partial(with_callback, on_step_end=shrink_rows),
    "edits full gradients": partial(with_callback, on_pre_optimizer_step=flip_gradients),
    "has a penalty": partial(replace, trainer=with_penalty(l1_penalty)),
}


@dataclass(frozen=True)
class Script:
    layout: str
    stage: str
    micro_batch: int
    is_bf16: bool
    family: str
    optimizer: str
    groups: int  # that the weights are dealt to, each with its own rate. One more is empty.
    frozen: frozenset  # from the start
    paused: tuple  # for each step, the parts that a callback freezes
    tasks: tuple  # for each step, the head of each pair of rows
    habits: frozenset

    def model(self):
        model = TwoHeads(self.family).bfloat16().float()  # so that both precisions have the same start
        for part in self.frozen:
            model.get_submodule(part).requires_grad_(False)
        return model

    def rows(self):
        heads = [head for step in self.tasks for head in step for _ in range(2)]
        return [row | {"labels": at % 3, "task": heads[at]} for at, row in enumerate(make_rows(len(heads), (7,)))]

    def options(self, model):
        weights = list(model.parameters())
        groups = [{"params": weights[group :: self.groups]} for group in range(self.groups)]
        optimizer = OPTIMIZERS[self.optimizer]([{"params": []}, *groups])
        rates = [lambda step, group=group: 0.8 ** (group + step) for group in range(1 + self.groups)]
        return {
            "optimizers": (optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, rates)),
            "data_collator": lambda rows: pad_rows(rows) | {"task": torch.tensor([row["task"] for row in rows])},
        }

    def pause(self, step, model):
        for part in set(PARTS) - self.frozen:
            model.get_submodule(part).requires_grad_(part not in self.paused[step])

    def cases(self, replicas):
        """The job of the ranks, and that of one process."""
        case = with_callback(Case(self.model, self.rows, options=self.options), on_step_begin=self.pause)
        for habit in sorted(self.habits):
            case = HABITS[habit](case)
        accumulation = GLOBAL_BATCH // (self.micro_batch * replicas)
        batches = {"per_device_train_batch_size": self.micro_batch, "gradient_accumulation_steps": accumulation}
        engine = ALL_STAGES[self.stage] | {"bf16": self.is_bf16}
        alone = {"per_device_train_batch_size": GLOBAL_BATCH}
        return replace(case, arguments=IN_ORDER | batches, engine=engine), replace(case, arguments=IN_ORDER | alone)

    def may_be_refused_with(self, message):
        """Only ZeRO-3 may refuse, and only what its empty weights or its common path rule out."""
        touches_weights = not self.habits.isdisjoint({"clamps", "has a penalty"})
        mixes_heads = any(len(set(step)) > 1 for step in self.tasks)
        return self.stage in STAGES_3 and (
            (touches_weights and "which is empty here" in message)
            or (mixes_heads and "all replicas must use the same weights" in message)
        )


def for_each_step(strategy):
    return st.tuples(*[strategy] * STEPS)


PAIRS = GLOBAL_BATCH // 2
SCRIPTS = st.builds(
    Script,
    layout=st.sampled_from(["tp2xdp2", "tp2xdp3", "dp2", "tp4", "tp2"]),
    stage=st.sampled_from(list(ALL_STAGES)),
    micro_batch=st.sampled_from([2, 1]),
    is_bf16=st.sampled_from([False, False, False, True]),
    family=st.sampled_from(["smol", "llama"]),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    groups=st.integers(1, 3),
    frozen=st.frozensets(st.sampled_from(PARTS), max_size=2),
    paused=for_each_step(st.frozensets(st.sampled_from(PARTS), max_size=2)),
    tasks=for_each_step(st.sampled_from([(0,) * PAIRS, (1,) * PAIRS]) | st.tuples(*[st.integers(0, 1)] * PAIRS)),
    habits=st.frozensets(st.sampled_from(list(HABITS)), max_size=2),
)


def assert_follows_in_bf16(run, reference, start):
    """Losses within bf16's rounding, and exactly the same weights left as they were."""
    assert run.series("loss") == pytest.approx(reference.series("loss"), rel=4 * torch.finfo(torch.bfloat16).eps)
    for name, before in start.state_dict().items():
        ours, theirs = run.weights[name].float(), reference.weights[name]
        if torch.equal(theirs, before):
            assert torch.equal(ours, before), name
        assert (ours - theirs).norm() <= 0.2 * (theirs - before).norm() + 2**-8 * theirs.norm(), name


def assert_equal_or_refused(script, layouts, folder):
    ranks = layouts[script.layout]
    ours, alone = script.cases(ranks.dp)
    runs = ranks.outcomes(train, ours, folder / "ranks", ranks.tp)
    if any(isinstance(run, Raised) for run in runs):
        for run in runs:
            assert isinstance(run, Raised)
            assert "RefusalError" in run.trace, run.trace
            assert script.may_be_refused_with(run.message), run.trace
    elif script.is_bf16:
        assert_follows_in_bf16(runs[0], train(alone, folder / "one"), script.model())
    else:
        assert_same_run(runs, train(alone, folder / "one"), script.model(), TOLERANCE)


@pytest.mark.parametrize(("key", "scripts"), [(0, 10), pytest.param(1, 100, marks=pytest.mark.full)])
def test_each_script_is_equal_or_refused(layouts, key, scripts, tmp_path):
    numbers = count()

    @seed(key)
    @settings(
        max_examples=scripts,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(SCRIPTS)
    def check(script):
        assert_equal_or_refused(script, layouts, tmp_path / str(next(numbers)))

    check()
