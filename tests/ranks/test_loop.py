"""`initialize`, against a plain PyTorch loop in one process that takes each global batch in one piece."""

import os
import re
import signal
from argparse import Namespace
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest
import torch
import transformers
from background_saves import MODES, slowly
from cases import (
    OFFLOAD_BOTH,
    Case,
    Stream,
    assert_same_run,
    lora_model,
    make_model,
    make_rows,
    make_trainer,
    pad_rows,
    rank,
    train,
    zero,
    zero3,
)
from commands import export
from interrupted import assert_identical, checkpoints, truncate
from loops import ADAMW, CLIP, EPOCHS, SGD, Loop, assert_equals_plain_loop, run_alone, run_loop, start, train_on
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import hf_autotp
from hf_autotp.callbacks import Preempted


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("layout", ["dp2", "tp2", "tp2xdp2"])
@pytest.mark.covering
def test_it_equals_one_process(layouts, layout, stage, tmp_path):
    ranks = layouts[layout]
    runs, reference = assert_equals_plain_loop(ranks, Loop(engine=zero3() if stage == 3 else zero(stage)), tmp_path)
    assert runs[0].held < 1.25 * reference.held / (ranks.tp * (ranks.dp if stage == 3 else 1))


@pytest.mark.full
def test_lora_with_offload(tp2xdp2, tmp_path):
    assert_equals_plain_loop(tp2xdp2, Loop(lora_model, engine=zero3(**OFFLOAD_BOTH)), tmp_path)


def test_an_encoder_decoder_under_zero_3(dp2, tmp_path):
    assert_equals_plain_loop(dp2, Loop(partial(make_model, "t5", "Seq2SeqLM"), engine=zero3()), tmp_path)


def test_zero_grad_between_micro_batches_loses_nothing_at_zero_2(tp2xdp2, tmp_path):
    def script():
        engine, _, loader, _ = start(Loop(engine=zero(2)), 2)
        for batch in islice(loader, 2):
            engine.zero_grad()
            engine.backward(engine.compute_loss(batch))
            engine.step()
        return float(engine.get_global_grad_norm())

    assert tp2xdp2.run(script) == pytest.approx(run_alone(Loop(), tmp_path).series("grad_norm")[:1] * 4, rel=1e-4)


def test_a_model_is_loaded_by_name(tp2, tmp_path):
    Loop().model().save_pretrained(tmp_path / "base")
    runs = tp2.run(run_loop, Loop(lambda: tmp_path / "base"), tmp_path / "ranks", 2)
    assert_same_run(runs, run_alone(Loop(), tmp_path / "one"), Loop().model())


def test_a_plain_module_with_a_loss_and_batches_of_the_scripts_own(dp2, tmp_path):
    def make():
        torch.manual_seed(0)
        return torch.nn.Linear(3, 2), torch.randn(8, 3)

    def script():
        model, inputs = make()
        config = {**zero3()["deepspeed"], "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}
        engine, *_ = hf_autotp.initialize(Namespace(deepspeed_config=config | {"gradient_clipping": 0}), model, SGD)
        for batch in inputs.split(2)[engine.mesh.rank :: 2]:
            engine.backward(engine(batch).square().mean())
            engine.step()
        engine.save_model(tmp_path)

    dp2.run(script)
    model, inputs = make()
    model(inputs).square().mean().backward()
    SGD(model.parameters()).step()
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), model.state_dict())


def test_training_arguments_fill_the_config(tp2xdp2, tmp_path):
    def script():
        settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_grad_norm": CLIP}
        args = hf_autotp.TrainingArguments(tmp_path, autotp_size=2, **settings)
        data = Stream(Loop().data())
        engine, _, loader, _ = hf_autotp.initialize(args, Loop().model(), SGD, training_data=data, collate_fn=pad_rows)
        for batch in islice(loader, 2):
            engine.backward(engine(**batch).loss)
            engine.step()
        return engine.global_steps, engine.step_loss.item(), engine.gradient_clipping()

    first_loss = run_alone(Loop(), tmp_path).series("loss")[0]
    assert tp2xdp2.run(script) == [(1, pytest.approx(first_loss, rel=1e-5), CLIP)] * 4


def test_evaluation_sees_each_row_once(tp2xdp2):
    batches = DataLoader(make_rows(5), collate_fn=pad_rows)

    @torch.no_grad()
    def script():
        engine, *_ = start(Loop(engine=zero3()), 2)
        engine.eval()
        loader = engine.prepare_loader(batches)
        return [loss for batch in loader for loss in loader.gather([engine.compute_loss(batch).item()])]

    expected = [Loop().model()(**batch).loss.item() for batch in batches]
    assert tp2xdp2.run(script) == [pytest.approx(expected, rel=1e-5)] * 4


@pytest.fixture(scope="module", params=[zero(1), zero3()], ids=["1", "3"])
def random_run(request, layouts, tmp_path_factory):
    """A loop with dropout and shuffling, and its unbroken run."""
    loop = Loop(
        partial(make_model, "smol", attention_dropout=0.2), engine=request.param, optimizer=ADAMW, shuffles=True
    )
    return loop, layouts["tp2xdp2"].run(run_loop, loop, tmp_path_factory.mktemp("unbroken"), 2)[0]


@pytest.mark.parametrize("step", [2, 3, 4])
@pytest.mark.covering("1-2")
def test_the_same_layout_resumes_exactly(tp2xdp2, random_run, step, tmp_path):
    loop, unbroken = random_run
    other_seed = replace(loop, model=partial(loop.model, seed=4))
    resumed = tp2xdp2.run(run_loop, other_seed, tmp_path, 2, unbroken.folder.with_name(f"checkpoint-{step}"))[0]
    assert_identical(resumed, unbroken)
    assert checkpoints(tmp_path) == [f"checkpoint-{later}" for later in range(step + 1, 7)]


def test_it_resumes_on_another_layout(tp2, dp2, tmp_path):
    loop = Loop(optimizer=ADAMW)
    tp2.run(run_loop, loop, tmp_path, 2)
    runs = dp2.run(run_loop, replace(loop, engine=zero3()), tmp_path / "moved", 1, tmp_path / "checkpoint-2")
    assert_same_run(runs, run_alone(loop, tmp_path / "one"), loop.model())


def test_a_folder_gives_its_newest_whole_checkpoint(tp2, tmp_path):
    def load(folder):
        return start(Loop(), 2)[0].load_checkpoint(folder)[0]

    run = tp2.run(run_loop, Loop(), tmp_path, 2, keep=2)[0]
    assert checkpoints(tmp_path) == ["checkpoint-5", "checkpoint-6"]
    export(tmp_path / "checkpoint-6", tmp_path / "out", "--dtype", "float32")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), run.weights, rtol=0, atol=0)

    truncate(tmp_path / "checkpoint-6/global_step6/mp_rank_01_model_states.pt")
    assert tp2.run(load, tmp_path) == [str(tmp_path / "checkpoint-5")] * 2
    assert tp2.run(load, tmp_path / "new") == [None, None]


def test_a_trainer_refuses_a_loops_checkpoint(tp2, tmp_path):
    def script():
        run_loop(Loop(), tmp_path, 2)
        make_trainer(Case(Loop().model, Loop().data), tmp_path, 2).train(resume_from_checkpoint=True)

    assert all("hand-written loop" in error for error in tp2.errors(script))


def test_a_loop_goes_on_from_a_trainers_checkpoint(tp2, tmp_path):
    in_order = {"train_sampling_strategy": "sequential", "lr_scheduler_type": "constant", "num_train_epochs": EPOCHS}
    case = Case(Loop().model, Loop().data, {**in_order, "save_strategy": "steps", "save_steps": 2}, micro_batch=2)

    def script():
        unbroken = train(case, tmp_path, 2)
        model = case.model()
        decayed = make_trainer(case, tmp_path).get_decay_parameter_names(model)
        groups = [[p for name, p in model.named_parameters() if (name in decayed) == kind] for kind in (True, False)]
        changes = {"model": model, "model_parameters": [{"params": group} for group in groups], "lr_scheduler": None}
        engine, _, loader, _ = start(Loop(), 2, **changes)
        engine.load_checkpoint(tmp_path / "checkpoint-2")
        for batch in loader:
            engine.backward(engine.compute_loss(batch))
            engine.step()
        return engine.step_loss.item(), unbroken.series("loss")[2]

    ours, trainers = tp2.run(script)[0]
    assert ours == pytest.approx(trainers, rel=1e-5)


@pytest.mark.parametrize(("interval", "step"), [(2, 4), (50, 5)])
def test_drifted_replicas_stop_the_loop_before_they_are_saved(tp2, interval, step, tmp_path):
    def script():
        engine, _, loader, _ = start(Loop(data=partial(make_rows, 40)), 2, replica_check_steps=interval)
        for batch in loader:
            engine.backward(engine.compute_loss(batch))
            engine.step()
            if engine.global_steps >= 3 and rank() == 1:
                engine.module.model.norm.weight.data.add_(0.1)
                engine.optimizer.refresh_fp32_params()  # or the next step would put the weight right
        engine.save_checkpoint(tmp_path)

    for error in tp2.errors(script):
        assert f"At step {step}, the ranks of a TP group disagree on model.norm.weight" in error
    assert not checkpoints(tmp_path)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.covering("background")
def test_a_signal_to_one_rank_saves_after_the_step_and_ends_all(tp2xdp2, mode, tmp_path):
    loop = Loop(optimizer=ADAMW)

    def script():
        engine, _, loader, _ = start(loop, 2, autotp_async_save=mode == "background")
        logs, handler = [], signal.getsignal(signal.SIGTERM)
        with pytest.raises(Preempted) as ended, engine.saving_on_preemption(tmp_path, lambda: {"logs": logs}):  # noqa: PT012
            for index, batch in enumerate(loader):
                if (index, rank()) == (2, 3):  # at the first micro-batch of the second step
                    os.kill(os.getpid(), signal.SIGTERM)
                train_on(batch, engine, logs)
        return ended.value.code, signal.getsignal(signal.SIGTERM) is handler

    assert tp2xdp2.run(slowly, script) == [(128 + signal.SIGTERM, True)] * 4
    assert checkpoints(tmp_path) == ["checkpoint-2"]
    resumed = tp2xdp2.run(run_loop, loop, tmp_path / "resumed", 2, tmp_path)[0]
    assert_identical(resumed, tp2xdp2.run(run_loop, loop, tmp_path / "unbroken", 2)[0])


def save_within_a_step(folder):
    engine, _, loader, _ = start(Loop(), 2)
    engine.backward(engine.compute_loss(next(iter(loader))))
    engine.step()
    engine.save_checkpoint(folder)


def run_on_own_rows(folder):
    engine = start(Loop(), 2)[0]
    engine(**pad_rows(make_rows(2, seed=engine.mesh.rank)))


def starting(**changes):
    return lambda folder: start(Loop(), 2, **changes)


MISTAKES = {
    "needs a model": starting(model=None),
    "needs an optimizer": starting(optimizer=None),
    "needs a DeepSpeed config or an autotp_size": starting(config=None, autotp_size=None),
    "batch_size=2, but train_micro_batch_size_per_gpu is 4": starting(config={"train_micro_batch_size_per_gpu": 4}),
    "give collate_fn to it": starting(collate_fn=pad_rows),
    'optimizer.params.lr is "auto"': starting(
        optimizer=None, config={"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    ),
    "Adafactor": starting(optimizer=transformers.Adafactor),
    "Both config and args.deepspeed_config": starting(args=Namespace(deepspeed_config={})),
    "give the config and autotp_size to them": lambda folder: start(
        Loop(), 2, args=hf_autotp.TrainingArguments(folder, autotp_size=2)
    ),
    "named by their step": lambda folder: start(Loop(), 2)[0].save_checkpoint(folder, "best"),
    "keep is 0": lambda folder: start(Loop(), 2)[0].save_checkpoint(folder, keep=0),
    "replica_check_steps is -1": starting(replica_check_steps=-1),
    "Give a function": lambda folder: start(Loop(), 2)[0].saving_on_preemption(folder, {"step": 1}).__enter__(),
    "within a step": save_within_a_step,
    "different operations": run_on_own_rows,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_on_all_ranks(tp2, message, tmp_path):
    for error in tp2.errors(MISTAKES[message], tmp_path):
        assert re.search(message, error)
    assert not checkpoints(tmp_path)
