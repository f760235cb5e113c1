"""The lean optimizer step gives what DeepSpeed's own gives, and the sums that are put off are made once."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from cases import (
    Case,
    assert_follows,
    assert_same_run,
    finish,
    make_model,
    make_rows,
    make_trainer,
    on,
    rank,
    train,
    zero,
)
from scripts import ADAMW

from hf_autotp import _upstream
from hf_autotp.engine import blockwise_adam, sliced_zero
from hf_autotp.engine.sliced_zero import SlicedZero
from hf_autotp.parallel import gradients


def train_in_slices(case, folder, elements=777):
    """A slice ends inside most weights."""
    trainer = make_trainer(case, folder, 2)
    with patch.object(sliced_zero, "SLICE_ELEMENTS", elements):
        run = finish(trainer, folder)
    assert type(trainer.model_wrapped.optimizer) is SlicedZero
    return run


def train_with_deepspeeds_step(case, folder):
    with patch.object(SlicedZero, "adopt"):
        return train(case, folder, 2)


def with_momentum(model):
    return {"optimizers": (torch.optim.SGD(model.parameters(), 0.3, momentum=0.9, dampening=0.5), None)}


OPTIMIZERS = {
    "fused AdamW": {"arguments": ADAMW | {"optim": "adamw_torch_fused"}},
    "AdamW, unclipped": {"arguments": ADAMW | {"max_grad_norm": 0}},
    "SGD with momentum": {"options": with_momentum},
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("layout", "stage"), [("tp2", 1), ("tp2", 2), ("tp2xdp2", 1), ("tp2xdp2", 2)])
@pytest.mark.covering
def test_a_step_in_slices_equals_deepspeeds(layouts, layout, stage, optimizer, tmp_path):
    case = Case(partial(make_model, "qwen3"), engine=zero(stage), micro_batch=2, **OPTIMIZERS[optimizer])
    runs = layouts[layout].run(train_in_slices, case, tmp_path / "lean")
    reference = layouts[layout].run(train_with_deepspeeds_step, case, tmp_path / "stock")[0]
    assert_same_run(runs, reference, case.model())


EIGHT_BIT = Case(partial(make_model, "qwen3"), partial(make_rows, 80), ADAMW | {"optim": "adamw_8bit"}, micro_batch=4)


@pytest.mark.parametrize("optimizer", ["adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"])
@pytest.mark.parametrize(("layout", "stage"), [("tp2", 1), ("tp2xdp2", 2)])
@pytest.mark.covering
def test_bitsandbytes_adam_in_slices_equals_deepspeeds(layouts, layout, stage, optimizer, tmp_path):
    case = replace(EIGHT_BIT, data=make_rows, arguments=ADAMW | {"optim": optimizer}, engine=zero(stage))
    runs = layouts[layout].run(train_in_slices, case, tmp_path / "lean", 3 * blockwise_adam.BLOCK)
    reference = layouts[layout].run(train_with_deepspeeds_step, case, tmp_path / "stock")[0]
    assert_same_run(runs, reference, case.model())


def test_8_bit_adam_is_as_near_to_one_process_as_that_is_to_32_bits(tp2, tmp_path):
    """Its blocks lie in ZeRO's buffers, and not in each weight, so it rounds other values together."""
    case = replace(EIGHT_BIT, model=partial(make_model, "qwen3", hidden_size=128, intermediate_size=128, head_dim=16))
    ours, theirs = tp2.run(train, case, tmp_path / "ranks", 2)[0], train(case, tmp_path / "one")
    exact = train(replace(case, arguments=ADAMW), tmp_path / "exact")

    def distance(first, second):
        return torch.cat([(first[name] - second[name]).flatten() for name in second]).norm()

    update = distance(case.model().state_dict(), theirs.weights)
    apart, rounding = (distance(run.weights, theirs.weights) / update for run in (ours, exact))
    gap = max(abs(a / b - 1) for a, b in zip(ours.series("loss"), theirs.series("loss"), strict=True))
    print(f"update: {apart:.2%} from one process, which is {rounding:.2%} from 32 bits; loss: {gap:.3%}")
    assert 0 < apart < 2 * rounding
    assert gap < 0.01


BF16_STATES = {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}


def test_a_fused_step_clips_for_master_weights_in_bf16(tp2, tmp_path):
    engine = {"bf16": True, "deepspeed": {**zero(1)["deepspeed"], "bf16": BF16_STATES}}
    case = Case(engine=engine, micro_batch=8, **OPTIMIZERS["fused AdamW"])
    run = tp2.run(train_in_slices, case, tmp_path / "lean")[0]
    assert_follows(run, tp2.run(train_with_deepspeeds_step, case, tmp_path / "stock")[0], torch.bfloat16)


def with_unused_weight():
    model = make_model()
    model.model.spare = torch.nn.Linear(5, 3)
    return model


@pytest.mark.parametrize("settings", [{}, {"round_robin_gradients": True}, {"parameter_alignment": True}], ids=str)
@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.covering
def test_replicas_average_each_layout_of_the_flat_buffer_like_one_process(tp2xdp2, stage, settings, tmp_path):
    case = Case(with_unused_weight, engine=zero(stage, **settings), micro_batch=2)
    runs = tp2xdp2.run(train_in_slices, case, tmp_path / "ranks")
    assert_same_run(runs, train(case, tmp_path / "one"), case.model())


def types_sent_to_replicas(folder, stage, settings):
    engine = {"deepspeed": {**zero(stage)["deepspeed"], **settings}, "bf16": True}
    with patch.object(_upstream, "reduce_scatter_into", wraps=_upstream.reduce_scatter_into) as scatter:
        make_trainer(Case(data=partial(make_rows, 8), engine=engine, micro_batch=2), folder, 2).train()
    return {call.args[1].dtype for call in scatter.call_args_list}


@pytest.mark.parametrize(
    ("settings", "dtype"), [({}, torch.bfloat16), ({"communication_data_type": "fp32"}, torch.float32)]
)
@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.covering
def test_held_gradients_are_scattered_in_the_type_asked_for(tp2xdp2, stage, settings, dtype, tmp_path):
    assert tp2xdp2.run(types_sent_to_replicas, tmp_path, stage, settings) == [{dtype}] * 4


def steps_with_one_infinite_gradient(folder, stage):
    trainer = make_trainer(Case(engine=zero(stage), micro_batch=2), folder, 2)
    weight, sums = trainer.model.lm_head.weight, []
    weight.register_hook(lambda gradient: gradient / 0 if rank() == 3 and trainer.state.global_step == 1 else gradient)
    trainer.add_callback(
        on("on_step_end", lambda: sums.append(sum(p.sum().item() for p in trainer.model.parameters())))
    )
    trainer.train()
    return sums


@pytest.mark.parametrize("stage", [1, 2])
def test_one_ranks_infinite_gradient_skips_the_step_on_all(tp2xdp2, stage, tmp_path):
    for first, second, third in tp2xdp2.run(steps_with_one_infinite_gradient, tmp_path, stage):
        assert first == second != third
        assert third == pytest.approx(first, rel=0.5)


def sums_in_backward(folder, engine):
    trainer = make_trainer(Case(data=partial(make_rows, 8), engine=engine), folder, 2)
    with patch.object(gradients, "all_reduce", wraps=gradients.all_reduce) as reduce:
        trainer.train()
    return reduce.call_count


def test_copied_weights_gradients_are_summed_after_backward_unless_zero_reduces_during_it(tp2, tmp_path):
    assert tp2.run(sums_in_backward, tmp_path, zero(1)) == [0, 0]
    assert tp2.run(sums_in_backward, tmp_path, zero(2)) == [0, 0]
    assert min(tp2.run(sums_in_backward, tmp_path, zero(2, overlap_comm=True))) > 0
