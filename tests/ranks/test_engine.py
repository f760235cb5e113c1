"""ZeRO stages, precisions, optimizers, and more than one run in a process."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from cases import (
    Case,
    assert_equals_one_process,
    assert_follows,
    assert_same_run,
    finish,
    fp16_on_cpu,
    make_model,
    make_rows,
    make_trainer,
    pad_rows,
    rounded,
    train,
    zero,
    zero3,
)
from processes import Ranks
from releases import marking, needs_lazy_adagrad

import hf_autotp
from hf_autotp.engine.optimizers import check_configured_optimizer, check_optimizer

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
ENGINES = {
    "stage 0": zero(0),
    "stage 1 offloaded": zero(1, **OFFLOAD),
    "stage 2 offloaded": zero(2, **OFFLOAD),
    "stage 2 overlapped": zero(2, overlap_comm=True, round_robin_gradients=True, reduce_bucket_size=500),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("layout", ["tp2xdp2", "tp4"])
@pytest.mark.covering("tp2xdp2-stage 2 offloaded", "tp4-stage 0")
def test_zero_settings(layouts, layout, engine, tmp_path):
    case = Case(partial(make_model, "smol"), partial(make_rows, 18), engine=ENGINES[engine], micro_batch=2)
    assert_equals_one_process(layouts[layout], case, tmp_path)


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("accumulate_in", ["bf16", "fp32"])
@pytest.mark.covering
def test_bf16(tp2xdp2, stage, accumulate_in, tmp_path):
    config = {**zero(stage)["deepspeed"], "data_types": {"grad_accum_dtype": accumulate_in}}
    case = Case(partial(rounded, torch.bfloat16), engine={"bf16": True, "deepspeed": config}, micro_batch=2)
    assert_follows(tp2xdp2.run(train, case, tmp_path, 2)[0], train(case, tmp_path / "one"), torch.bfloat16)


def test_a_bf16_model_keeps_its_type_without_the_flag(tp2, tmp_path):
    run = tp2.run(train, Case(lambda: make_model("smol").bfloat16(), micro_batch=4), tmp_path, 2)[0]
    assert_follows(run, train(Case(partial(rounded, torch.bfloat16)), tmp_path / "one"), torch.bfloat16)


def train_in_fp16(case, folder):
    with fp16_on_cpu():
        return train(case, folder, 2)


@pytest.mark.parametrize("stage", [1, 2])
def test_fp16_skips_overflowing_steps_on_all_ranks_and_then_follows_one_process(tp2xdp2, stage, tmp_path):
    config = {"fp16": {"initial_scale_power": 21, "hysteresis": 1}, "zero_optimization": {"stage": stage}}
    steady = {"lr_scheduler_type": "constant", "learning_rate": 0.1}
    case = Case(partial(rounded, torch.float16), partial(make_rows, 8), {**steady, "max_steps": 8}, micro_batch=2)
    runs = tp2xdp2.run(train_in_fp16, replace(case, engine={"fp16": True, "deepspeed": config}), tmp_path)

    skipped = runs[0].series("grad_norm").count(float("inf"))
    assert 0 < skipped < 7
    reference = train(replace(case, arguments={**steady, "max_steps": 8 - skipped}), tmp_path / "one")
    for run in runs:
        assert_follows(replace(run, logs=run.logs[skipped:]), reference, torch.float16)


def test_an_optimizer_and_a_scheduler_that_were_passed_in_are_used(tp2xdp2, tmp_path):
    def options(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9, weight_decay=0.01)
        return {"optimizers": (optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))}

    runs, _ = assert_equals_one_process(tp2xdp2, Case(options=options, micro_batch=2), tmp_path)
    assert runs[0].series("learning_rate") == pytest.approx([0.3, 0.15, 0.075])


def test_an_optimizer_from_the_deepspeed_config(tp2, tmp_path):
    auto = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
    engine = {"deepspeed": {"optimizer": {"type": "AdamW", "params": {**auto, "torch_adam": True}}}}
    arguments = {"optim": "adamw_torch", "learning_rate": 1e-2, "adam_epsilon": 1e-4}
    assert_equals_one_process(tp2, Case(partial(make_model, "qwen3"), arguments=arguments, engine=engine), tmp_path)


@pytest.mark.parametrize("engine", [zero(1), zero3()], ids=["1", "3"])
def test_one_of_torchs_optimizers_by_its_name_in_the_config(tp2, engine, tmp_path):
    settings = {"lr": 0.5, "momentum": 0.9}
    config = {**engine["deepspeed"], "optimizer": {"type": "SGD", "params": settings}}
    runs = tp2.run(train, Case(engine={"deepspeed": config}, micro_batch=4), tmp_path / "ranks", 2)
    by_hand = Case(options=lambda model: {"optimizer_cls_and_kwargs": (torch.optim.SGD, settings)})
    assert_same_run(runs, train(by_hand, tmp_path / "one"), make_model())


class SignSGD(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def direction(self, gradient):
        return gradient.sign()

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data -= group["lr"] * self.direction(parameter.grad)


class NormalisedSGD(SignSGD):
    def direction(self, gradient):
        return gradient / gradient.norm()


@pytest.mark.parametrize("kind", [NormalisedSGD, torch.optim.Adafactor, torch.optim.Muon, torch.optim.LBFGS])
def test_optimizers_that_need_whole_tensors_are_refused_by_name(kind):
    with pytest.raises(ValueError, match=f"{kind.__name__} needs whole weight matrices"):
        check_optimizer(kind([torch.nn.Parameter(torch.ones(2, 2))]))


ELEMENTWISE = "SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD"


@pytest.mark.parametrize("name", marking("Adagrad", needs_lazy_adagrad, [*ELEMENTWISE, "own"]))
def test_elementwise_optimizers_pass_untouched(name):
    weight = torch.nn.Parameter(torch.ones(2, 2))
    optimizer = getattr(torch.optim, name, SignSGD)([weight])
    before = repr(optimizer.state_dict())
    check_optimizer(optimizer)
    assert repr(optimizer.state_dict()) == before
    check_configured_optimizer({"optimizer": {"type": name}})


def test_an_optimizer_that_makes_its_state_at_once_is_refused():
    class Eager(torch.optim.SGD):
        def __init__(self, weights):
            super().__init__(weights)
            self.state.update({weight: {"sum": 0} for weight in weights})

        def step(self):
            for weight in self.param_groups[0]["params"]:
                self.state[weight]["sum"] += weight.grad

    with pytest.raises(ValueError, match="Eager makes its state in its constructor"):
        check_optimizer(Eager([torch.nn.Parameter(torch.ones(2))]))


@pytest.mark.parametrize(
    ("case", "named"),
    [
        (Case(engine={"optim": "adafactor"}), "optim='adafactor' needs whole"),
        (Case(engine={"optim": "galore_adamw"}), "optim='galore_adamw' needs whole"),
        (Case(engine={"deepspeed": {"optimizer": {"type": "Lamb"}}}), "optimizer.type 'Lamb'"),
        (Case(engine={"deepspeed": {"optimizer": {"type": "LBFGS"}}}), "optimizer.type 'LBFGS'"),
        (Case(options=lambda model: {"optimizers": (NormalisedSGD(model.parameters()), None)}), "NormalisedSGD"),
        (
            Case(
                engine={"deepspeed": {"optimizer": {"type": "AdamW"}}},
                options=lambda model: {"optimizers": (SignSGD(model.parameters()), None)},
            ),
            "given its own optimizer",
        ),
        (Case(engine={"auto_find_batch_size": True}), "auto_find_batch_size"),
        (Case(engine={"train_sampling_strategy": "batch_rebalance"}), "batch_rebalance"),
        (Case(engine={"accelerator_config": {"split_batches": True}}), "split_batches"),
        (Case(engine={"deepspeed": {"train_batch_size": 5}}), "train_batch_size is 5 .* a step has 8 rows"),
        (Case(engine={"deepspeed": {"gradient_clipping": 3}}), "gradient_clipping=3.0 vs hf max_grad_norm=0.5"),
        (Case(engine={"bf16": True, "deepspeed": {"bf16": {"enabled": False}}}), "bf16.enabled is false"),
        (Case(engine={"bf16": True, "deepspeed": {"fp16": {"enabled": True}}}), "Both bf16 and fp16"),
        (Case(partial(make_model, "t5", num_heads=1)), "more than the model's 1 attention heads"),
    ],
)
def test_refusals_reach_every_rank(tp2, case, named, tmp_path):
    def script():
        with pytest.raises(ValueError, match=named):
            train(case, tmp_path, 2)

    tp2.run(script)


def test_transformers_own_arguments_with_a_config(tp2xdp2, tmp_path):
    def script():
        config = {"tensor_parallel": {"autotp_size": 2}, "zero_optimization": {"stage": 2}, "train_batch_size": 8}
        settings = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0.5, "num_train_epochs": 1}
        args = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=4, logging_steps=1, deepspeed=config, **settings
        )
        return finish(hf_autotp.Trainer(make_model(), args, pad_rows, make_rows()), tmp_path)

    with Ranks(2, 2) as fresh:
        runs = fresh.run(script)
    reference = train(Case(), tmp_path / "one")
    assert_same_run(runs, reference, make_model())
    assert runs[0].held < 0.6 * reference.held


def test_without_the_flag_or_a_config_it_is_the_plain_trainer(tmp_path):
    trainer = make_trainer(Case(trainer=lambda library: hf_autotp.Trainer), tmp_path)
    ours, theirs = finish(trainer, tmp_path), train(Case(), tmp_path / "one")

    assert not trainer.is_deepspeed_enabled
    assert not torch.distributed.is_initialized()
    assert hf_autotp.TrainingArguments(tmp_path).deepspeed is None
    assert ours.logs[:-1] == theirs.logs[:-1]
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=0)


def two_trainers(folder, tp=None):
    """Both exist before either trains, share a model, and have other settings."""
    first = make_trainer(Case(micro_batch=2), folder, tp)
    second = make_trainer(Case(lambda: first.model, arguments={"max_grad_norm": 0.1}, engine=zero(2)), folder, tp)
    return finish(first, folder / "first"), finish(second, folder / "second")


def test_a_second_trainer_continues_with_the_same_model(tp2xdp2, tmp_path):
    runs = tp2xdp2.run(two_trainers, tmp_path / "ranks", 2)
    for ours, theirs in zip(zip(*runs, strict=True), two_trainers(tmp_path / "one"), strict=True):
        assert_same_run(ours, theirs, make_model())


def test_further_trainers_make_no_process_groups(tp2xdp2, tmp_path):
    def groups_after_a_run():
        train(Case(micro_batch=4), tmp_path, 2)
        return torch.distributed.get_pg_count()

    assert tp2xdp2.run(groups_after_a_run) == tp2xdp2.run(groups_after_a_run)


def test_arguments_that_change_before_train_take_effect(tp2, tmp_path):
    def script():
        trainer = make_trainer(Case(arguments={"max_grad_norm": 9.0}, micro_batch=4), tmp_path, 2)
        trainer.args.max_grad_norm = 0.5
        return finish(trainer, tmp_path)

    assert_same_run(tp2.run(script), train(Case(), tmp_path / "one"), make_model())


def test_a_second_train_is_refused_unless_the_model_is_made_anew(tp2, tmp_path):
    def twice(case):
        trainer = make_trainer(case, tmp_path, 2)
        trainer.train()
        return finish(trainer, tmp_path)

    anew = Case(micro_batch=8, options=lambda model: {"model": None, "model_init": lambda: make_model()})
    assert_same_run(tp2.run(twice, anew), train(anew, tmp_path / "one"), make_model())
    assert all("Make a new Trainer" in message for message in tp2.errors(twice, Case(micro_batch=8)))


def test_another_tp_size_in_the_same_process_is_refused(tp2, tmp_path):
    for message in tp2.errors(lambda: [make_trainer(Case(), tmp_path, size) for size in (2, 1)]):
        assert "autotp_size=1 cannot follow autotp_size=2" in message


@pytest.mark.full
def test_torch_compile(tp2, tmp_path):
    case = Case(data=partial(make_rows, lengths=(11, 6)), engine={"torch_compile_backend": "aot_eager"}, micro_batch=2)
    assert_equals_one_process(tp2, case, tmp_path)
