"""A call that only some ranks make ends with an explanation, and a slow rank is no fault."""

import time
from datetime import timedelta

import pytest
import torch
from cases import Case, assert_equals_one_process, make_rows, make_trainer, on, rank
from processes import Raised, Ranks

CALLS = {
    "generate": lambda trainer: trainer.model.generate(torch.tensor([[5, 6]]), max_new_tokens=2),
    "save the model": lambda trainer: trainer.save_model(),
    "run the model": lambda trainer: trainer.model(torch.tensor([[5, 6]])),
    "make a data loader": lambda trainer: trainer.evaluate(make_rows(2)),
}


def train_with_a_lone_call(folder, event, call):
    trainer = make_trainer(Case(micro_batch=2, arguments={"include_num_input_tokens_seen": "all"}), folder, 2)
    trainer.add_callback(on(event, lambda: CALLS[call](trainer) if rank() == 0 else None))
    trainer.train()


@pytest.mark.parametrize(
    ("event", "call"),
    [
        *(("on_step_end", call) for call in CALLS),
        *((f"on_{event}", "generate") for event in ("train_begin", "step_begin", "optimizer_step", "log", "epoch_end")),
    ],
)
@pytest.mark.covering("on_step_end-generate", "on_step_end-save the model", "on_log-generate")
def test_a_callback_that_acts_on_the_first_rank_alone(tp2xdp2, event, call, tmp_path):
    first, peer, *others = tp2xdp2.errors(train_with_a_lone_call, tmp_path, event, call)

    assert f"The ranks are in different operations: rank 0 is about to {call}" in first
    assert peer == first
    assert all("All ranks must call" in message for message in others)


def test_saving_on_the_first_rank_while_the_others_wait(tp2, tmp_path):
    def script():
        trainer = make_trainer(Case(), tmp_path, 2)
        if rank() == 0:
            trainer.save_model()
        trainer.accelerator.wait_for_everyone()

    for message in tp2.errors(script):
        assert "rank 0 is about to save the model; rank 1 is about to wait for everyone" in message


def test_saving_on_the_first_rank_after_the_others_have_ended(tp2, tmp_path):
    def script():
        trainer = make_trainer(Case(), tmp_path, 2)
        if rank() > 0:
            raise SystemExit
        trainer.save_model()

    assert "about to save the model, but another rank has ended" in tp2.errors(script)[0]


def test_prompts_that_differ_between_ranks(tp2, tmp_path):
    def script():
        make_trainer(Case(), tmp_path, 2).model.generate(torch.tensor([[5, 6 + rank()]]), max_new_tokens=2)

    for message in tp2.errors(script):
        assert "with the same inputs" in message


@pytest.mark.full
def test_a_slow_rank_is_waited_for(tp2, tmp_path):
    slow = Case(micro_batch=8, options=lambda model: {"callbacks": [on("on_step_end", lambda: time.sleep(2 * rank()))]})
    assert_equals_one_process(tp2, slow, tmp_path)


@pytest.mark.full
def test_ddp_timeout_ends_the_wait_for_a_rank_that_never_comes(tmp_path):
    def script():
        trainer = make_trainer(Case(engine={"ddp_timeout": 10}), tmp_path, 2)
        return trainer.save_model() if rank() == 0 else time.sleep(15)

    with Ranks(2) as ranks:
        first, _ = ranks.outcomes(script)
    assert isinstance(first, Raised)
    assert "did not come within ddp_timeout" in first.message


def test_ddp_timeout_holds_for_zeros_own_group(tmp_path):
    def script():
        trainer = make_trainer(Case(engine={"ddp_timeout": 77}, micro_batch=4), tmp_path, 1)
        trainer.train()
        return trainer.model_wrapped.optimizer.dp_process_group._get_backend(torch.device("cpu")).options._timeout

    with Ranks(1, 2) as ranks:
        assert ranks.run(script) == [timedelta(seconds=77)] * 2


@pytest.mark.full
def test_a_slow_save_is_waited_for_beyond_ddp_timeout(tmp_path):
    def script():
        trainer = make_trainer(Case(engine={"ddp_timeout": 10}), tmp_path, 1)
        write = trainer._save
        trainer._save = lambda *args, **kwargs: time.sleep(15) or write(*args, **kwargs)
        trainer.save_model()
        return (tmp_path / "model.safetensors").exists()

    with Ranks(1, 2) as ranks:
        assert ranks.run(script) == [True, True]
