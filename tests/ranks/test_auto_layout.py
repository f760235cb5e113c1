"""`autotp_size="auto"`, the warning before a run that will not fit, and the note on one that did not."""

import json
import warnings
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
import trl_cases
import trl_data
import trl_jobs
from cases import Case, Stream, assert_same_run, finish, make_model, make_rows, make_trainer, on, rank, train, zero
from datasets import Dataset
from processes import Ranks
from releases import needs_our_trl

import hf_autotp
from hf_autotp._upstream import CHECKPOINTING
from hf_autotp.planner.machines import Hardware
from hf_autotp.planner.search import best_of, estimates_of, sizes_by_tp
from hf_autotp.planner.terms import Workload

AUTO = {"autotp_size": "auto"}


def with_memory(size):
    return patch("hf_autotp.training.planner_inputs.device_bytes", return_value=size)


def train_as_planned(case, folder, memory):
    """The batch is given as for no TP."""
    with with_memory(memory):
        trainer = make_trainer(case, folder, 1)
    return finish(trainer, folder), trainer.args.autotp_size, trainer.args.deepspeed["zero_optimization"]["stage"]


def test_auto_splits_only_when_it_must_and_equals_one_process(tmp_path):
    model = partial(make_model, "qwen3")
    case = Case(model, lambda: Dataset.from_list(make_rows()), engine=AUTO | zero(1), micro_batch=2)
    reference = train(Case(model), tmp_path / "one")
    layouts = estimates_of(sizes_by_tp(model(), [1]), Workload(11, 8, 4), Hardware(2, 80), [(1, "none")])
    too_little = 2 * min(each.memory.total for each in layouts) - 1  # half of a tiny device is usable
    for memory, expected in ((too_little, 2), (2**36, None)):
        with Ranks(2) as ranks:
            runs, sizes, stages = zip(*ranks.run(train_as_planned, case, tmp_path / str(memory), memory), strict=True)
        assert sizes[0] == sizes[1] == (expected or sizes[0])
        assert stages == (1, 1)
        assert_same_run(runs, reference, model())


def settings_for_long_rows(engine, folder):
    model = partial(make_model, "qwen3", max_position_embeddings=2**16)
    with with_memory(2**36):
        args = make_trainer(Case(model, engine=AUTO | engine), folder, 1).args
    return getattr(args, CHECKPOINTING), args.autotp_keep_attention, args.autotp_offload_activations


def test_auto_keeps_attention_on_long_rows_and_what_was_asked_for(tp2, tmp_path):
    long = {"autotp_seq_len": 2**16, "activation_checkpointing": True}
    reentrant = {"activation_checkpointing_kwargs": {"use_reentrant": True}}
    assert tp2.run(settings_for_long_rows, long, tmp_path)[0] == (True, True, False)
    assert tp2.run(settings_for_long_rows, long | reentrant, tmp_path)[0] == (True, False, False)
    assert tp2.run(settings_for_long_rows, {"autotp_offload_activations": True}, tmp_path)[0] == (True, False, True)


def auto_sft(model, folder):
    job = replace(trl_jobs.JOBS["SFT"], engine=AUTO)
    return trl_cases.train(job, model, folder, 1)


@needs_our_trl
def test_auto_for_sft_by_name_equals_trl(tp2, tmp_path):
    model = trl_data.store(tmp_path / "model")
    runs = tp2.run(auto_sft, model, tmp_path / "ranks")
    assert_same_run(runs, trl_cases.train(trl_jobs.JOBS["SFT"], model, tmp_path / "one"), make_model())


def train_with_auto(job, model, folder):
    """The batch is given as for no TP, and the ranks have TP groups already, which `auto` must keep."""
    hf_autotp.TrainingArguments(folder, autotp_size=2)
    trainer = trl_cases.make_trainer(job, model, folder, 1)
    return finish(trainer, folder), len(trainer._autotp.forecast._sizes.frozen)


@needs_our_trl
@pytest.mark.parametrize("method", ["DPO", "KTO", "Reward", "GRPO", "RLOO", "Distillation"])
@pytest.mark.covering("GRPO")
def test_auto_for_post_training_counts_the_second_model_and_equals_trl(tp2xdp2, method, tmp_path):
    job = replace(trl_jobs.JOBS[method], engine=AUTO | {"autotp_seq_len": 20})
    model = trl_data.store(tmp_path / "model")
    runs, frozen = zip(*tp2xdp2.run(train_with_auto, job, model, tmp_path / "ranks"), strict=True)
    reference = trl_cases.train(job, model, tmp_path / "one")
    assert frozen == (0 if method == "Reward" else 1,) * 4
    trl_cases.assert_same_logs(runs, reference, job.figures)


REFUSED = {
    "Set autotp_seq_len": Case(data=lambda: Stream(make_rows()), arguments={"max_steps": 2}, engine=AUTO),
    "not model_init": Case(engine=AUTO, options=lambda model: {"model": None, "model_init": make_model}),
    "but 2 in the DeepSpeed config": Case(engine=AUTO | {"deepspeed": {"tensor_parallel": {"autotp_size": 2}}}),
    "missing.json cannot be read": Case(engine=AUTO | {"autotp_rates": "missing.json"}),
    "autotp_rates is only for the planner": Case(engine={"autotp_rates": "rates.json"}),
    "autotp_seq_len is -1": Case(engine=AUTO | {"autotp_seq_len": -1}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_auto_cannot_plan_is_refused_on_every_rank(tp2, message, tmp_path):
    assert all(message in error for error in tp2.errors(make_trainer, REFUSED[message], tmp_path, 1))


def test_a_loop_refuses_auto():
    with pytest.raises(ValueError, match=r"needs a Trainer.*hf-autotp plan"):
        hf_autotp.initialize(model=make_model(), autotp_size="auto")


def warnings_while_making(folder, memory, engine=()):
    with with_memory(memory), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer(Case(data=partial(make_rows, 8, (500,)), engine=dict(engine), micro_batch=8), folder, 2)
    return [str(each.message) for each in caught if "fit" in str(each.message)]


def test_the_first_rank_warns_of_a_run_that_will_not_fit(tp2, tmp_path):
    assert tp2.run(warnings_while_making, tmp_path, 2**30) == [[], []]
    (warning,), silent = tp2.run(warnings_while_making, tmp_path, 2**22)
    assert not silent
    assert "rows of 500 tokens, TP 2 x DP 1, ZeRO-1, micro-batch 8 x accumulation 1 needs about" in warning
    assert "Next, try TP 2 x DP 1, ZeRO-1, micro-batch" in warning


def train_with_a_broken_planner(folder):
    with patch("hf_autotp.training.forecast.estimate", side_effect=ZeroDivisionError) as broken:
        return len(train(Case(), folder, 2).series("loss")), broken.called


def test_a_fault_of_the_forecast_stops_no_run(tp2, tmp_path):
    assert tp2.run(train_with_a_broken_planner, tmp_path)[0] == (3, True)


def warnings_by_stage(folder):
    rows, counts = make_rows(8, (500,)), []
    case = Case(options=lambda model: {"train_dataset": None, "eval_dataset": rows}, micro_batch=8)
    with with_memory(2**16), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = make_trainer(replace(case, arguments={"optim": "rmsprop"}), folder, 2)
        trainer.evaluate()
        counts.append(sum("fit" in str(each.message) for each in caught))
        trainer.train_dataset = rows
        trainer.train()
    return [*counts, sum("fit. With RMSprop and rows of 500 tokens" in str(each.message) for each in caught)]


def test_a_trainer_that_only_evaluates_is_not_warned_until_it_trains(tp2, tmp_path):
    assert tp2.run(warnings_by_stage, tmp_path) == [[0, 1], [0, 0]]


def seconds_on_the_wire(rates, folder):
    (file := folder / f"rates-{rank()}.json").write_text(json.dumps(rates))
    engine = AUTO | {"autotp_rates": str(file), "autotp_seq_len": 2**12}
    with patch("hf_autotp.training.auto_layout.best_of", wraps=best_of) as picking, with_memory(2**36):
        make_trainer(Case(engine=engine), folder, 1)
    return picking.called and best_of(picking.call_args.args[0]).wire_seconds


def test_auto_plans_with_measured_rates(tp2, tmp_path):
    slow, slower = (
        tp2.run(seconds_on_the_wire, {"matmul_tflops": 1e-3, "links": {"2": rate}}, tmp_path)[0]
        for rate in (1e-3, 1e-5)
    )
    assert slower > 50 * slow > 0


def warnings_of_offload(folder, host):
    with patch("hf_autotp.training.forecast.total_host_bytes", return_value=host * 2**30):
        return warnings_while_making(folder, 2**30, {"autotp_offload_activations": True})


def test_the_first_rank_warns_of_a_host_that_is_too_small_for_the_activations(tp2, tmp_path):
    assert tp2.run(warnings_of_offload, tmp_path, 64) == [[], []]
    (warning,), silent = tp2.run(warnings_of_offload, tmp_path, 4)
    assert not silent
    assert "autotp_offload_activations is not expected to fit: a node needs about 6 GiB" in warning


def notes_on_running_out(folder):
    def run_out():
        raise torch.OutOfMemoryError("CUDA out of memory.")

    case = Case(data=lambda: Stream(make_rows(8, (300,))), arguments={"max_steps": 1}, micro_batch=8)
    trainer = make_trainer(case, folder, 2)
    trainer.add_callback(on("on_step_end", run_out))
    with pytest.raises(torch.OutOfMemoryError) as caught:
        trainer.train()
    return caught.value.__notes__


def test_running_out_of_memory_ends_with_the_breakdown_and_the_next_layout(tp2, tmp_path):
    for (note,) in tp2.run(notes_on_running_out, tmp_path):
        assert all(word in note for word in ("rows of 300 tokens", "(weights ", "activations ", "Next, try "))
