"""Exports that plain transformers loads, and checkpoints on the same layout."""

from functools import partial

import peft
import pytest
import torch
import transformers
from cases import Case, assert_equals_one_process, finish, make_model, make_rows, make_trainer, train, zero
from deepspeed.checkpoint import ds_to_universal
from safetensors.torch import load_file

ADAMW = {"optim": "adamw_torch", "learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 2}


def save_untrained(case, folder, tp):
    make_trainer(case, folder, tp).save_model()
    return (folder / "model.safetensors").exists()


@pytest.mark.parametrize("family", ["llama", "smol"])
def test_an_untrained_model_comes_back_bit_for_bit(ranks, family, tmp_path):
    case = Case(partial(make_model, family))
    assert all(ranks.run(save_untrained, case, tmp_path, ranks.tp))

    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), case.model().state_dict(), rtol=0, atol=0)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (family == "smol")


@pytest.mark.parametrize("gather", [False, True])
def test_saves_during_training_are_whole_and_disturb_nothing_whatever_the_gather_flag(tp2xdp2, gather, tmp_path):
    engine = zero(2, stage3_gather_16bit_weights_on_model_save=gather)
    case = Case(arguments={"save_strategy": "steps", "save_steps": 1}, engine=engine, micro_batch=2)
    assert_equals_one_process(tp2xdp2, case, tmp_path)

    ours, theirs = (load_file(tmp_path / side / "checkpoint-1/model.safetensors") for side in ("ranks", "one"))
    torch.testing.assert_close(ours, theirs)


def resume(case, folder, tp, checkpoint):
    return finish(make_trainer(case, folder, tp), folder, resume_from_checkpoint=str(checkpoint))


def test_resuming_on_the_same_layout_is_exact_with_dropout_and_across_epochs(tp2xdp2, tmp_path):
    model = partial(make_model, "smol", attention_dropout=0.2)
    case = Case(model, arguments={**ADAMW, "num_train_epochs": 2}, micro_batch=2)
    unbroken = tp2xdp2.run(train, case, tmp_path / "unbroken", 2)[0]
    for step in (2, 4):
        resumed = tp2xdp2.run(resume, case, tmp_path / str(step), 2, tmp_path / f"unbroken/checkpoint-{step}")[0]
        assert resumed.series("loss") == unbroken.series("loss")
        torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)


def test_a_checkpoint_of_another_layout_is_refused(tp2, tp4, tmp_path):
    case = Case(arguments=ADAMW, micro_batch=8)
    tp2.run(train, case, tmp_path, 2)
    for message in tp4.errors(resume, case, tmp_path / "resumed", 4, tmp_path / "checkpoint-2"):
        assert "Resume with autotp_size=2 on 2 processes" in message


def test_deepspeeds_converter_rebuilds_whole_weights_from_a_checkpoint(tp4, tmp_path):
    run = tp4.run(train, Case(partial(make_model, "smol"), arguments=ADAMW, micro_batch=8), tmp_path, 4)[0]
    folders = ["--input_folder", str(tmp_path / "checkpoint-3/global_step3"), "--output_folder", str(tmp_path / "all")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", ["", *folders, "--num_extract_workers", "1", "--num_merge_workers", "1"])
        ds_to_universal.main(ds_to_universal.parse_arguments())

    for name, weight in run.weights.items():
        assert torch.equal(torch.load(tmp_path / "all/zero" / name / "fp32.pt", weights_only=False)["param"], weight)


def test_load_best_model_at_end(tp2, tmp_path):
    best_is_worst = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    arguments = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, **best_is_worst}
    case = Case(arguments=arguments, micro_batch=4, options=lambda model: {"eval_dataset": make_rows()})
    runs, _ = assert_equals_one_process(tp2, case, tmp_path)

    torch.testing.assert_close(runs[0].weights, load_file(tmp_path / "ranks/checkpoint-1/model.safetensors"))


@pytest.mark.parametrize("target", ["file", "file/export"])
def test_a_failed_write_is_an_error_on_every_rank(tp2xdp2, target, tmp_path):
    (tmp_path / "file").touch()
    for message in tp2xdp2.errors(lambda: make_trainer(Case(), tmp_path, 2).save_model(str(tmp_path / target))):
        assert "could not be saved" in message


@pytest.mark.parametrize(
    ("method", "way_out"),
    [("save_pretrained", "trainer.save_model"), ("resize_token_embeddings", "before you make the Trainer")],
)
def test_methods_that_would_see_only_a_shard_are_refused(tp2, method, way_out, tmp_path):
    for message in tp2.errors(lambda: getattr(make_trainer(Case(), tmp_path, 2).model, method)(tmp_path)):
        assert way_out in message


def test_lora_without_tp_equals_one_process(dp2, tmp_path):
    case = Case(lambda: peft.get_peft_model(make_model(), peft.LoraConfig(task_type="CAUSAL_LM")), micro_batch=2)
    ours, theirs = dp2.run(train, case, tmp_path / "ranks", 1)[0], train(case, tmp_path / "one")

    assert ours.series("grad_norm") == pytest.approx(theirs.series("grad_norm"), rel=1e-3)
    torch.testing.assert_close(ours.weights, theirs.weights)
