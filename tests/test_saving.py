"""Exports that plain transformers loads."""

from functools import partial

import peft
import pytest
import torch
import transformers
from cases import Case, assert_equals_one_process, make_model, make_trainer, train, zero
from safetensors.torch import load_file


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
