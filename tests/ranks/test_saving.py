"""Exports that plain transformers loads."""

import re
import resource
import weakref
from functools import partial
from operator import attrgetter
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from cases import Case, assert_equals_one_process, make_model, make_trainer, train, zero
from interrupted import snapshot
from safetensors.torch import load_file

from hf_autotp import TrainingArguments
from hf_autotp.parallel.collectives import gather_in_pieces
from hf_autotp.weights.files import write_weights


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


def with_extras(name, kind="CausalLM", **changes):
    model = make_model(name, kind, **changes)
    model.register_buffer("flags", torch.tensor([True, False, True]))  # three bytes, which must not misalign the rest
    model.register_buffer("count", torch.tensor(7))
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    model.generation_config.max_new_tokens = 5
    return model


@pytest.mark.parametrize(
    ("model", "tp"),
    [
        (partial(with_extras, "smol"), 2),
        (partial(with_extras, "qwen3", dtype=torch.bfloat16), 2),
        (partial(with_extras, "t5", "Seq2SeqLM"), 2),
        (partial(with_extras, "bart", "Seq2SeqLM"), 1),
        (partial(with_extras, "mixtral"), 2),  # stored one expert a tensor
    ],
    ids=["smol", "bf16", "t5", "bart", "mixtral"],
)
def test_the_files_are_those_of_save_pretrained(layouts, model, tp, tmp_path):
    tokenizer = transformers.ByT5Tokenizer()
    case = Case(model, options=lambda model: {"processing_class": tokenizer})
    layouts["tp2" if tp == 2 else "dp2"].run(save_untrained, case, tmp_path / "ranks", tp)
    save_untrained(case, tmp_path / "one", None)

    assert snapshot(tmp_path / "ranks").keys() == snapshot(tmp_path / "one").keys()
    for file in (tmp_path / "one").glob("*.json"):
        assert (tmp_path / "ranks" / file.name).read_text() == file.read_text()
    ours, theirs = (load_file(tmp_path / side / "model.safetensors") for side in ("ranks", "one"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_the_shard_size_is_honoured_and_no_older_weights_stay(tp2, tmp_path):
    for limit, seed in [("50GB", 1), ("12KB", 2), ("30KB", 3), ("50GB", 4)]:
        case = Case(partial(make_model, "smol", seed=seed), engine={"max_shard_size": limit})
        tp2.run(save_untrained, case, tmp_path, 2)

        sizes = [sum(weight.nbytes for weight in load_file(file).values()) for file in tmp_path.glob("*.safetensors")]
        assert sum(sizes) == 4 * case.model().num_parameters()
        assert len(sizes) == 1 if limit == "50GB" else max(sizes) <= 1000 * int(limit[:-2])
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        torch.testing.assert_close(loaded.state_dict(), case.model().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("size", ["5GiB", "0", "0GB", -1, "large", None])
def test_a_bad_shard_size_is_refused_with_the_arguments(size, tmp_path):
    with pytest.raises(ValueError, match=r'max_shard_size is .*"5GB"'):
        TrainingArguments(tmp_path, max_shard_size=size)


def test_no_rank_holds_more_than_two_whole_tensors(tp2, tmp_path):
    def most_held():
        storages, counts = [], []

        def watched(*arguments):
            for piece in gather_in_pieces(*arguments):
                if piece.untyped_storage() is not arguments[0].untyped_storage():  # a rank's own rows are no copy
                    storages.append(weakref.ref(piece.untyped_storage()))
                    counts.append(sum(storage() is not None for storage in storages))
                yield piece

        with patch("hf_autotp.weights.gathering.gather_in_pieces", watched):
            save_untrained(Case(), tmp_path, 2)
        return len(counts), max(counts)

    for gathered, held in tp2.run(most_held):
        assert gathered > 20
        assert 1 <= held <= 2


def test_a_write_that_fails_half_way_leaves_the_earlier_model(tp2, tmp_path):
    def on_a_full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
        save_untrained(Case(partial(make_model, seed=1)), tmp_path, 2)

    tp2.run(save_untrained, Case(), tmp_path, 2)
    before = snapshot(tmp_path)
    for message in tp2.errors(on_a_full_disk):
        assert re.search("could not be saved.*on rank 0.*File too large", message)
    assert snapshot(tmp_path) == before


def test_a_subclass_with_its_own_save_gets_whole_weights(tp2, tmp_path):
    def trainer(library):
        class Halving(library.Trainer):
            def _save(self, output_dir, state_dict):
                super()._save(output_dir, {name: weight / 2 for name, weight in state_dict.items()})

        return Halving

    tp2.run(save_untrained, Case(trainer=trainer), tmp_path, 2)
    halves = {name: weight / 2 for name, weight in make_model().state_dict().items()}
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), halves)


@pytest.mark.parametrize("tensors", [[], [("weight", torch.ones(3))]])
def test_the_writer_refuses_values_that_do_not_fill_its_header(tensors, tmp_path):
    with pytest.raises(ValueError, match="weight"):
        write_weights(tmp_path, {"weight": torch.ones(2)}, tensors, "1GB")


@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.covering("False")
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
    [
        ("push_to_hub", "trainer.push_to_hub"),
        ("model.push_to_hub", "trainer.push_to_hub"),
        ("resize_token_embeddings", "before you make the Trainer"),
    ],
)
def test_methods_that_would_see_only_a_shard_are_refused(tp2, method, way_out, tmp_path):
    for message in tp2.errors(lambda: attrgetter(method)(make_trainer(Case(), tmp_path, 2).model)(tmp_path)):
        assert way_out in message


def test_lora_without_tp_equals_one_process(dp2, tmp_path):
    case = Case(lambda: peft.get_peft_model(make_model(), peft.LoraConfig(task_type="CAUSAL_LM")), micro_batch=2)
    ours, theirs = dp2.run(train, case, tmp_path / "ranks", 1)[0], train(case, tmp_path / "one")

    assert ours.series("grad_norm") == pytest.approx(theirs.series("grad_norm"), rel=1e-3)
    torch.testing.assert_close(ours.weights, theirs.weights)
