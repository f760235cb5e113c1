"""ZeRO-3, alone and with TP: training, offload, and calls on the model before and after it."""

from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
import transformers
from cases import (
    OFFLOAD_BOTH,
    OFFLOAD_OPTIMIZER,
    Case,
    assert_equals_one_process,
    assert_follows,
    assert_same_run,
    finish,
    fp16_on_cpu,
    lora_model,
    make_model,
    make_rows,
    make_trainer,
    on,
    rank,
    rounded,
    train,
    zero,
    zero3,
)
from deepspeed.runtime.lr_schedules import WarmupLR

from hf_autotp.engine.zero3 import held_values

EVALUATES = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}
JOB = Case(
    partial(make_model, "smol"),
    partial(make_rows, 18),
    EVALUATES,
    zero3(),
    micro_batch=2,
    options=lambda model: {"eval_dataset": make_rows(5, seed=2)},
)
SETTINGS = {
    "plain": zero3(),
    "DeepSpeed's defaults": zero(3),
    "optimizer offload": zero3(**OFFLOAD_OPTIMIZER),
    "both offloads": zero3(**OFFLOAD_BOTH, sub_group_size=1000),
}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("layout", ["dp2", "tp2", "tp2xdp2"])
@pytest.mark.covering
def test_it_equals_one_process(layouts, layout, settings, tmp_path):
    runs, reference = assert_equals_one_process(layouts[layout], replace(JOB, engine=SETTINGS[settings]), tmp_path)
    assert sum(run.held for run in runs) < 1.05 * reference.held


@pytest.mark.parametrize(
    ("layout", "family", "settings"),
    [
        ("tp2xdp2", "llama", {"reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"}),
        ("tp2xdp2", "gpt_neox", {"reduce_bucket_size": 300, "stage3_max_live_parameters": 500}),
        ("tp2xdp2", "qwen3", {"zero_hpz_partition_size": 2}),
        ("tp4", "qwen2", {}),  # which copies key-value heads
        ("dp2", "mixtral", {}),
    ],
)
@pytest.mark.covering("tp2xdp2-gpt_neox-settings1", "dp2-mixtral-settings4")
def test_families_with_checkpointed_layers(layouts, layout, family, settings, tmp_path):
    engine = {**zero3(**settings), "activation_checkpointing": True}
    assert_equals_one_process(layouts[layout], replace(JOB, model=partial(make_model, family), engine=engine), tmp_path)


def test_an_encoder_decoder(dp2, tmp_path):
    assert_equals_one_process(dp2, replace(JOB, model=partial(make_model, "t5", "Seq2SeqLM")), tmp_path)


def test_an_optimizer_and_a_scheduler_from_the_config(tp2xdp2, tmp_path):
    auto = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
    ramp = {"warmup_min_lr": 0, "warmup_max_lr": "auto", "warmup_num_steps": 2, "warmup_type": "linear"}
    config = {
        **zero3(**OFFLOAD_OPTIMIZER)["deepspeed"],
        "optimizer": {"type": "AdamW", "params": {**auto, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": ramp},
    }

    def by_hand(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, weight_decay=0.0)
        return {"optimizers": (optimizer, WarmupLR(optimizer, **{**ramp, "warmup_max_lr": 1e-2}))}

    arguments = {"learning_rate": 1e-2, "adam_epsilon": 1e-4, "warmup_steps": 2, "num_train_epochs": 2}
    case = Case(partial(make_model, "qwen3"), arguments=arguments, engine={"deepspeed": config}, micro_batch=4)
    runs = tp2xdp2.run(train, case, tmp_path / "ranks", 2)
    assert_same_run(runs, train(replace(case, options=by_hand), tmp_path / "one"), case.model())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits(tp2xdp2, precision, tmp_path):
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    config = {**zero3()["deepspeed"], "fp16": {"initial_scale_power": 8}}
    case = Case(partial(rounded, dtype), engine={precision: True, "deepspeed": config}, micro_batch=4)

    def script():
        with fp16_on_cpu():
            return train(case, tmp_path, 2)

    assert_follows(tp2xdp2.run(script)[0], train(case, tmp_path / "one"), dtype)


@pytest.mark.parametrize("model", [make_model, lora_model])
def test_no_gathered_weight_outlives_its_module(tp2xdp2, model, tmp_path):
    """Autograd would keep one for backward through a view, though the parameter itself is emptied."""

    def script():
        trainer = make_trainer(Case(model, engine=zero3(stage3_prefetch_bucket_size=0), micro_batch=4), tmp_path, 2)
        gathered, alive = [], []

        def note(module, args, output):
            gathered.append(torch.multiprocessing.reductions.StorageWeakRef(module.weight.untyped_storage()))

        def count(module, args, output):
            alive.append(sum(not storage.expired() for storage in gathered))

        def watch():
            for name, module in trainer.model.named_modules():
                if ".layers." in name and "norm" not in name and "weight" in module._parameters:
                    module.register_forward_hook(note, prepend=True)
            trainer.model.register_forward_hook(count)

        trainer.add_callback(on("on_train_begin", watch))
        trainer.train()
        return len(gathered), alive

    for gathered, alive in tp2xdp2.run(script):
        assert gathered >= 3 * 14
        assert alive == [0, 0, 0]


def calls(case, folder, tp=None, replica=None):
    """Before and after training. Each replica has its own prompt and length."""
    trainer = make_trainer(case, folder, tp)
    replica = rank() // tp if replica is None else replica
    prompt = torch.tensor([[5, 6, 7][replica:]])

    def results():
        tokens = trainer.model.eval().generate(input_ids=prompt, max_new_tokens=3 + 3 * replica, use_cache=True)
        return tokens, torch.from_numpy(trainer.predict(make_rows(5, seed=2)).predictions)

    before = results()
    trainer.train()
    return before, results()


@pytest.mark.parametrize("model", [partial(make_model, "smol"), lora_model])
@pytest.mark.parametrize("layout", ["dp2", "tp2xdp2"])
@pytest.mark.covering("tp2xdp2-lora_model")
def test_generate_and_predict_at_any_time(layouts, layout, model, tmp_path):
    ranks, case = layouts[layout], Case(model, engine=zero3(**OFFLOAD_BOTH), micro_batch=4)
    references = [calls(case, tmp_path, replica=replica) for replica in range(2)]
    for index, ours in enumerate(ranks.run(calls, case, tmp_path, ranks.tp)):
        torch.testing.assert_close(ours, references[index // ranks.tp], rtol=1e-3, atol=1e-4)


def test_saving_before_training_gives_the_model_back(tp2xdp2, tmp_path):
    tp2xdp2.run(lambda: make_trainer(JOB, tmp_path, 2).save_model())
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(saved.state_dict(), JOB.model().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("call", ["model", "generate"])
def test_a_call_on_one_replica_is_refused(dp2, call, tmp_path):
    def script():
        trainer = make_trainer(JOB, tmp_path, 1)
        if rank() == 0:
            (trainer.model if call == "model" else trainer.model.generate)(torch.tensor([[5, 6]]))
        trainer.save_model()

    assert all("The ranks are in different operations" in message for message in dp2.errors(script))


def test_what_would_read_empty_weights_is_refused(dp2, tmp_path):
    def script():
        model = make_trainer(Case(lora_model, engine=zero3()), tmp_path, 1).model
        with pytest.raises(RuntimeError, match=r"merge_and_unload has no whole weights.*export --merge"):
            model.merge_and_unload()
        prompts = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
        with pytest.raises(ValueError, match="PROMPT_TUNING does not work under ZeRO-3"):
            make_trainer(Case(lambda: peft.get_peft_model(make_model(), prompts), engine=zero3()), tmp_path, 1)

    dp2.run(script)


def trainers_in_turn(folder, tp=None):
    """All exist before any trains, and share a model."""
    trainers = [make_trainer(Case(engine=zero3(), micro_batch=4), folder, tp)]
    for engine in (zero3(), zero(1), zero3(**OFFLOAD_BOTH)):
        trainers.append(make_trainer(Case(lambda: trainers[0].model, engine=engine, micro_batch=4), folder, tp))
    return [finish(trainer, folder / str(turn)) for turn, trainer in enumerate(trainers)]


@pytest.mark.parametrize("layout", ["dp2", "tp2xdp2"])
@pytest.mark.full
def test_a_model_moves_between_trainers_of_any_stage(layouts, layout, tmp_path):
    runs = layouts[layout].run(trainers_in_turn, tmp_path / "ranks", layouts[layout].tp)
    for ours, theirs in zip(zip(*runs, strict=True), trainers_in_turn(tmp_path / "one"), strict=True):
        assert_same_run(ours, theirs, make_model())


def test_the_replica_check_sees_a_partition_that_has_drifted(tp2xdp2, tmp_path):
    def script():
        trainer = make_trainer(JOB, tmp_path, 2)
        if rank() == 3:
            held_values(trainer.model.model.norm.weight).add_(0.1)
        trainer.train()

    assert all("disagree on model.norm.weight" in message for message in tp2xdp2.errors(script))
