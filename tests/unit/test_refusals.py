"""The planner and `check` take a `RefusalError` for a refusal, and any other error for a fault."""

from unittest.mock import patch

import pytest
from cases import make_model

import hf_autotp
from hf_autotp import RefusalError
from hf_autotp.cli import check_parity
from hf_autotp.cli.check_ranks import ProcessError
from hf_autotp.planner import search
from hf_autotp.sharding.model_configs import ModelSource
from hf_autotp.sharding.plan import build_plan


def plan_with(error):
    def failing_at_tp_2(model, tp_size, *options):
        if tp_size == 2:
            raise error
        return build_plan(model, tp_size, *options)

    with patch.object(search, "build_plan", failing_at_tp_2):
        return hf_autotp.plan_layouts(make_model().config, gpus=4, gpu_memory=80, seq_len=8)


def test_a_refusal_is_still_a_value_error():
    with pytest.raises(ValueError, match="is more than the model's") as raised:
        build_plan(make_model(), 16)
    assert raised.type is RefusalError


def test_the_planner_leaves_out_a_refused_size():
    assert {each.choice.tp_size for each in plan_with(RefusalError("no")).layouts} == {1, 4}


def test_the_planner_does_not_hide_a_fault():
    with pytest.raises(ValueError, match="a fault"):
        plan_with(ValueError("a fault"))


@pytest.mark.parametrize(("kind", "outcome"), [(RefusalError, "refused"), (ValueError, "different")])
def test_check_tells_them_apart(kind, outcome):
    with patch.object(check_parity, "run_on_ranks", side_effect=[[None], ProcessError(kind, "the reason")]):
        assert check_parity.check_parity(ModelSource("llama"), 2).outcome == outcome
