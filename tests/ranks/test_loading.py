"""`load_model` on real ranks, and the other orders in which a script may come by its model."""

import io
import warnings
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
import transformers
from cases import (
    Case,
    assert_equals_one_process,
    assert_same_run,
    finish,
    make_model,
    make_rows,
    make_trainer,
    rank,
    train,
    with_lora,
    zero,
    zero3,
)
from models import MODELS
from processes import Ranks
from safetensors.torch import load_file
from stock import on_loopback, stock_stack
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

import hf_autotp
from benchmarks import load_memory
from hf_autotp import load_model, progress
from hf_autotp.parallel import collectives

STAGES = {1: zero(1), 2: zero(2), 3: zero3()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Folders with bf16 weights in several files."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("smol", "gpt_neox", "mixtral")}
    for name, folder in folders.items():
        make_model(name).bfloat16().save_pretrained(folder, max_shard_size="20KB")
    return folders


def plainly(folder, kind="CausalLM", **options):
    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder, **{"dtype": torch.float32, **options})


def assert_trains_as(ranks, ours, theirs, folder, **settings):
    case = Case(theirs, micro_batch=4, **settings)
    runs = ranks.run(train, replace(case, model=ours), folder / "ranks", ranks.tp)
    assert_same_run(runs, train(case, folder / "one"), theirs())


@pytest.mark.parametrize(
    ("layout", "name", "stage"),
    [("tp4", "smol", 1), ("tp2", "gpt_neox", 2), ("tp2xdp2", "smol", 3), ("dp2", "mixtral", 1), ("dp2", "mixtral", 3)],
)
def test_a_cast_model_from_sharded_files(layouts, saved, layout, name, stage, tmp_path):
    ours = partial(load_model, saved[name], dtype=torch.float32)
    assert_trains_as(layouts[layout], ours, partial(plainly, saved[name]), tmp_path, engine=STAGES[stage])


@pytest.mark.parametrize("stage", [1, 3])
def test_a_name_in_place_of_a_model(tp2xdp2, stage, tmp_path):
    make_model().save_pretrained(tmp_path / "model")
    assert_trains_as(tp2xdp2, lambda: str(tmp_path / "model"), make_model, tmp_path, engine=STAGES[stage])


def test_a_name_with_no_engine(tmp_path):
    make_model().save_pretrained(tmp_path / "model")
    case = Case(lambda: tmp_path / "model", trainer=lambda library: hf_autotp.Trainer)
    assert_same_run([train(case, tmp_path / "ours")], train(Case(), tmp_path / "one"), make_model())


@pytest.mark.parametrize("stage", [1, 3])
def test_a_new_head_is_the_first_ranks(tp2xdp2, saved, stage, tmp_path):
    def seeded(load, *args):
        torch.manual_seed(5 + rank())
        return load(saved["smol"], *args, num_labels=3, dtype=torch.float32)

    def rows():
        return [{**row, "labels": index % 3} for index, row in enumerate(make_rows())]

    theirs = partial(seeded, plainly, "SequenceClassification")
    assert_trains_as(tp2xdp2, partial(seeded, load_model), theirs, tmp_path, data=rows, engine=STAGES[stage])


def test_lora_goes_on_from_a_saved_adapter(tp2xdp2, tmp_path):
    make_model().save_pretrained(tmp_path / "base")
    with_lora(plainly(tmp_path / "base")).save_pretrained(tmp_path / "adapter")
    ours, theirs = (lambda: str(tmp_path / "adapter")), (lambda: with_lora(make_model()))
    assert_trains_as(tp2xdp2, ours, theirs, tmp_path, engine=zero3())


@pytest.mark.parametrize(("layout", "stage", "own_seeds"), [("tp4", 1, False), ("tp2xdp2", 3, False), ("tp2", 1, True)])
def test_random_weights_do_not_depend_on_the_layout(layouts, layout, stage, own_seeds, tmp_path):
    def model():
        torch.manual_seed(rank() * own_seeds)
        return load_model(transformers.AutoConfig.for_model(**MODELS["smol"]))

    assert_equals_one_process(layouts[layout], Case(model, engine=STAGES[stage], micro_batch=4), tmp_path)


def test_a_change_on_the_first_rank_alone_reaches_all(tp2, saved, tmp_path):
    def changed(load):
        model = load(saved["smol"], dtype=torch.float32)
        if rank() == 0:
            model.lm_head.weight.data[40:] *= 2
        return model

    assert_trains_as(tp2, partial(changed, load_model), partial(changed, plainly), tmp_path)


def edited(folder):
    """Under DeepSpeed's zero.Init the weights would be empty here, and the edit lost."""
    model = plainly(folder)
    model.model.norm.weight.data.mul_(1.5)
    return model


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("model_comes_first", [True, False])
@pytest.mark.covering
def test_plain_from_pretrained_in_either_order(tp2xdp2, saved, stage, model_comes_first, tmp_path):
    case = Case(partial(edited, saved["smol"]), engine=STAGES[stage], micro_batch=4)

    def script():
        hf_autotp.TrainingArguments(tmp_path, autotp_size=2)  # no earlier test's config is in force
        early = case.model()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run = train(replace(case, model=lambda: early) if model_comes_first else case, tmp_path / "ranks", 2)
        return run, [str(warning.message) for warning in caught if "whole weights" in str(warning.message)]

    runs, warned = zip(*tp2xdp2.run(script), strict=True)
    assert_same_run(runs, train(case, tmp_path / "one"), case.model())
    assert [len(each) for each in warned] == [model_comes_first or stage < 3, 0, 0, 0]
    size = 4 * case.model().num_parameters() / 2**20
    for message in warned[0]:
        assert (
            f"held {size:.2f} MiB of whole weights, of which it needs {size / (4 if stage == 3 else 2):.2f}" in message
        )
        assert "hf_autotp.load_model(name, args)" in message


def test_weights_that_are_mapped_from_files_bring_no_warning(tp2, saved, tmp_path):
    def script():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*whole weights")
            return make_trainer(Case(partial(plainly, saved["smol"], dtype="auto")), tmp_path, 2).model.dtype

    assert tp2.run(script) == [torch.bfloat16] * 2


def test_the_config_is_in_force_and_one_rank_may_load_alone(tp2, saved, tmp_path):
    def script():
        args = hf_autotp.TrainingArguments(tmp_path, autotp_size=2, **zero(3))
        load_model(saved["smol"], args)
        return is_deepspeed_zero3_enabled(), plainly(saved["smol"]).model.norm.weight + 0 if rank() == 0 else None

    (first, weight), (second, _) = tp2.run(script)
    assert (first, second) == (True, True)
    assert torch.equal(weight, plainly(saved["smol"]).model.norm.weight)


def test_zero_init_stays_out_in_model_init_and_after_training(tp2, saved, tmp_path):
    case = Case(engine=zero3(), micro_batch=8, options=lambda _: {"model": None, "model_init": lambda: make_model()})

    def script():
        trainer = make_trainer(case, tmp_path, 2)
        return finish(trainer, tmp_path), plainly(saved["smol"]).model.norm.weight + 0 if rank() == 0 else None

    (run, weight), _ = tp2.run(script)
    assert_same_run([run], train(case, tmp_path / "one"), make_model())
    assert torch.equal(weight, plainly(saved["smol"]).model.norm.weight)


@pytest.mark.parametrize("tp", [1, 2])
def test_a_model_that_zero_init_has_partitioned(saved, tp, tmp_path):
    """transformers' own arguments at stage 3 have from_pretrained partition it over all ranks."""

    def under_zero_init():
        config = {"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": 1}
        in_force = transformers.integrations.HfDeepSpeedConfig(config)
        with stock_stack():
            model = plainly(saved["smol"])
        assert in_force.is_zero3()
        assert model.lm_head.weight.numel() == 0
        return model

    with Ranks(tp, 2 // tp, environment=on_loopback) as ranks:
        assert_trains_as(ranks, under_zero_init, partial(plainly, saved["smol"]), tmp_path, engine=zero3())


def test_a_folder_that_one_rank_lacks_stops_all(tp2, saved, tmp_path):
    def script():
        load_model(
            tmp_path / "absent" if rank() else saved["smol"], hf_autotp.TrainingArguments(tmp_path, autotp_size=2)
        )

    assert all("could not be loaded: on rank 1" in message for message in tp2.errors(script))


def test_a_long_load_shows_its_progress_once(tp2, saved, tmp_path):
    def script():
        shown = io.StringIO()
        with patch.object(progress, "DELAY", 0), redirect_stderr(shown):
            make_trainer(Case(partial(load_model, saved["smol"])), tmp_path, 2)
        return shown.getvalue()

    first, second = tp2.run(script)
    assert "Loading shards: 100%" in first
    assert "Loading weights" not in first
    assert "Loading" not in second


def test_an_export_in_small_pieces_is_exact(tp4, tmp_path):
    def script():
        with patch.object(collectives, "PIECE_ELEMENTS", 100):
            make_trainer(Case(partial(make_model, "qwen2")), tmp_path, 4).save_model()

    tp4.run(script)
    expected = {name: weight for name, weight in make_model("qwen2").state_dict().items() if name != "lm_head.weight"}
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.full
@pytest.mark.parametrize(("stored", "only_loads"), [("bf16", False), ("fp8", True), ("mxfp4", True)])
def test_a_rank_never_holds_much_more_than_its_half(stored, only_loads, tmp_path):
    """Loading as fp32, and perhaps evaluating and exporting. New ranks, whose heaps have no free space yet."""
    model_bytes = load_memory.write_checkpoint("0.2B", tmp_path / "model", stored)
    with Ranks(2) as ranks:
        shares = [rise / model_bytes for rise in ranks.run(load_memory.our_rise, tmp_path, only_loads)]
    print(f"{model_bytes / 4e9:.2f}B parameters: {shares}")
    assert model_bytes >= 4 * 0.2e9
    assert all(0.5 < share <= 0.7 for share in shares), shares
