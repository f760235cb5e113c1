"""True counts, and the callbacks that watch a run."""

import math
from functools import partial
from unittest.mock import patch

import pytest
import torch
import transformers
from cases import GLOBAL_BATCH, Case, assert_equals_one_process, make_model, make_rows, make_trainer, on, rank, train
from stock import stock_config, stock_stack

from hf_autotp.callbacks import ReplicaCheckCallback, ThroughputCallback


@pytest.mark.parametrize("family", ["llama", "smol"])
@pytest.mark.covering
def test_tokens_flops_and_samples_are_counted_once(ranks, family, tmp_path):
    arguments = {"include_num_input_tokens_seen": "non_padding"}
    case = Case(partial(make_model, family), partial(make_rows, 18), arguments, micro_batch=2)
    runs, reference = assert_equals_one_process(ranks, case, tmp_path)

    for run in runs:
        assert run.series("num_input_tokens_seen") == reference.series("num_input_tokens_seen") == [88, 176, 198, 198]
        assert run.series("total_flos") == pytest.approx(reference.series("total_flos"))
        assert run.logs[-1]["train_samples_per_second"] * run.logs[-1]["train_runtime"] == pytest.approx(18, rel=0.01)


def test_the_runs_mean_loss_covers_every_replicas_unlogged_steps(tp2xdp2, tmp_path):
    case = Case(data=partial(make_rows, 18), arguments={"logging_steps": 2}, micro_batch=2)
    runs, reference = assert_equals_one_process(tp2xdp2, case, tmp_path)
    assert [run.series("train_loss") for run in runs] == [pytest.approx(reference.series("train_loss"), rel=1e-4)] * 4


def test_the_total_batch_size_is_the_true_one(ranks, tmp_path):
    def total():
        trainer = make_trainer(Case(), tmp_path, ranks_tp)
        return trainer.get_total_train_batch_size(trainer.args)

    ranks_tp = ranks.tp
    assert set(ranks.run(total)) == {GLOBAL_BATCH}


def test_a_non_finite_loss_is_logged_as_such_and_only_at_its_step(tp2xdp2, tmp_path):
    def trainer(library):
        class Spoiled(library.Trainer):
            def compute_loss(self, *args, **kwargs):
                is_spoiled = self.state.global_step == 1 and rank() > 1
                return super().compute_loss(*args, **kwargs) + (math.nan if is_spoiled else 0)

        return Spoiled

    for run in tp2xdp2.run(train, Case(trainer=trainer, micro_batch=4), tmp_path, 2):
        assert [math.isnan(loss) for loss in run.series("loss")] == [False, True, False]


class TickingClock:
    """One second passes between readings, so a step takes one second."""

    now = 0.0

    def perf_counter(self):
        self.now += 1
        return self.now


def train_by_ticks(case, folder, tp):
    with patch("hf_autotp.callbacks.throughput.time", TickingClock()):
        return train(case, folder, tp)


def assert_true_throughput(run, model, gpus):
    weights = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    tokens = GLOBAL_BATCH * 11 / gpus
    flops = 6 * tokens * (weights + model.config.num_hidden_layers * model.config.hidden_size * 11)
    assert run.series("tokens_per_second_per_gpu") == pytest.approx([tokens] * 3)
    assert run.series("mfu") == pytest.approx([flops / 1e7] * 3)
    assert all(0.1 < memory < 24 for memory in run.series("peak_memory_gib"))


@pytest.mark.parametrize("family", ["llama", "smol"])
@pytest.mark.covering
def test_throughput(ranks, family, tmp_path):
    options = {"callbacks": [ThroughputCallback(peak_flops=1e7)]}
    case = Case(partial(make_model, family), micro_batch=4, options=lambda model: options)
    assert_true_throughput(ranks.run(train_by_ticks, case, tmp_path, ranks.tp)[0], case.model(), ranks.size)


def test_mfu_counts_only_the_experts_that_a_token_is_routed_to(tp2, tmp_path):
    def operations_a_token(chosen):
        options = {"callbacks": [ThroughputCallback(peak_flops=1.0)]}
        model = partial(make_model, "mixtral", num_experts_per_tok=chosen)
        (log, *_) = train(Case(model, micro_batch=8, options=lambda model: options), tmp_path, 2).logs
        return log["mfu"] / log["tokens_per_second_per_gpu"]

    one, three = (tp2.run(operations_a_token, chosen)[0] for chosen in (1, 3))
    layers, weights_of_an_expert = 2, 3 * 32 * 48
    assert three - one == pytest.approx(6 * layers * 2 * weights_of_an_expert, rel=1e-4)


def drifting(name, on_rank, callbacks=lambda: []):
    def options(model):
        def drift():
            if rank() == on_rank:
                model.get_parameter(name).data.view(-1)[3] += 0.01

        return {"callbacks": [on("on_optimizer_step", drift), *callbacks()]}

    return options


def test_drift_stops_every_rank_with_the_weights_name(tp2xdp2, tmp_path):
    case = Case(options=drifting("model.layers.1.input_layernorm.weight", on_rank=3), micro_batch=4)
    for message in tp2xdp2.errors(train, case, tmp_path, 2):
        assert "At step 1, the ranks of a TP group disagree on model.layers.1.input_layernorm.weight." in message


def test_drift_between_copies_of_a_key_value_head(tp4, tmp_path):
    name = "model.layers.0.self_attn.v_proj.weight"
    case = Case(partial(make_model, "qwen2"), options=drifting(name, on_rank=3), micro_batch=8)
    assert all(name in message for message in tp4.errors(train, case, tmp_path, 4))


def test_the_default_callbacks_can_be_replaced_and_removed(tp2, tmp_path):
    def script():
        lenient = drifting("model.norm.weight", 1, lambda: [ReplicaCheckCallback(tolerance=0.5)])
        trainer = make_trainer(Case(options=lenient, micro_batch=8), tmp_path, 2)
        trainer.remove_callback(ThroughputCallback)
        trainer.train()
        return trainer.state.log_history[0]

    assert set(tp2.run(script)[0]) == {"loss", "grad_norm", "learning_rate", "epoch", "step"}


def train_on_the_stock_stack(options, folder):
    with stock_stack():
        return train_by_ticks(Case(arguments={"deepspeed": stock_config(2)}, options=options), folder, None)


def test_the_callbacks_on_a_stock_trainer_with_autotp(stock_ranks, tmp_path):
    def callbacks():
        return [ReplicaCheckCallback(), ThroughputCallback(peak_flops=1e7)]

    run = stock_ranks.run(train_on_the_stock_stack, lambda model: {"callbacks": callbacks()}, tmp_path)[0]
    assert_true_throughput(run, make_model(), 2)
    for message in stock_ranks.errors(train_on_the_stock_stack, drifting("model.norm.weight", 1, callbacks), tmp_path):
        assert "disagree on model.norm.weight" in message


def test_throughput_on_a_plain_trainer_in_one_process(tmp_path):
    case = Case(options=lambda model: {"callbacks": [ReplicaCheckCallback(), ThroughputCallback(peak_flops=1e7)]})
    assert_true_throughput(train_by_ticks(case, tmp_path, None), make_model(), 1)
    assert transformers.integrations.deepspeed.deepspeed_config() is None
