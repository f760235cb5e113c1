"""What differs between the supported releases gives the same result. `make test-oldest` runs this too."""

import shlex
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from importlib import import_module
from io import StringIO
from unittest.mock import patch

import pytest
import transformers
from cases import (
    Case,
    Stream,
    assert_equals_one_process,
    assert_same_run,
    lora_model,
    make_model,
    make_rows,
    make_trainer,
    pad_rows,
    train,
)
from interrupted import JOB, assert_moves, changed
from long_rows import KEPT, OFFLOADED, train_in_pieces
from processes import Ranks
from releases import OUR_TRL

from hf_autotp import plan_layouts
from hf_autotp.verify import dry_run


@pytest.mark.parametrize("model", [JOB.model, lora_model], ids=["full", "LoRA"])
def test_a_resume_in_the_middle_of_an_epoch(layouts, model, tmp_path):
    job = changed(JOB, activation_checkpointing=True)
    assert_moves(layouts, replace(job, model=model), "tp2xdp2", "tp2", tmp_path)


def test_a_long_row_is_offloaded_whether_a_checkpoint_covers_the_layers_hooks_or_not(tp2, tmp_path):
    case = Case(data=partial(make_rows, 8, lengths=(21, 17)), engine=OFFLOADED | KEPT, micro_batch=2)
    runs = tp2.run(train_in_pieces, case, tmp_path / "ranks", 2)
    assert_same_run(runs, train(case, tmp_path / "one"), case.model())


class Overstated(Stream):
    def __len__(self):
        return 24


@pytest.mark.parametrize("data", [Stream, Overstated])
def test_data_that_ends_in_the_middle_of_an_accumulation_has_its_step(tp2, data, tmp_path):
    """Otherwise the short step's gradients would join the next epoch's first."""
    case = Case(data=lambda: data(make_rows(19)), arguments={"max_steps": 5}, micro_batch=2)
    runs, _ = assert_equals_one_process(tp2, case, tmp_path)
    assert len(runs[0].series("loss")) == 5


def test_regression_labels_keep_their_digits(tp2, tmp_path):
    rows = [row | {"labels": 1001.0} for row in make_rows(8)]
    case = Case(partial(make_model, kind="SequenceClassification", num_labels=1), lambda: rows, engine={"bf16": True})
    run, reference = tp2.run(train, case, tmp_path / "ranks", 2)[0], train(case, tmp_path / "one")
    assert run.series("loss") == pytest.approx(reference.series("loss"), rel=1e-4)  # 1000 would be 2e-3 off


def test_the_planners_command_turns_checkpointing_on(tmp_path):
    make_model().save_pretrained(tmp_path)
    report = plan_layouts(tmp_path, gpus=1, gpu_memory=80, seq_len=64)
    checkpointed = next(each for each in report.layouts if each.choice.checkpointing)
    words = shlex.split(replace(report, recommended=checkpointed).launch_command())
    flags = [*words[words.index("--gradient_accumulation_steps") : words.index("--bf16")], f"--output_dir={tmp_path}"]
    (args,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses(flags)
    trainer = transformers.Trainer(make_model(), args, pad_rows, make_rows(2))
    trainer.train()
    assert trainer.model.is_gradient_checkpointing


def test_auto_keeps_the_checkpointing_that_was_asked_for(tmp_path):
    def script():
        case = Case(arguments={"activation_checkpointing": True}, engine={"autotp_size": "auto"})
        (trainer := make_trainer(case, tmp_path, 1)).train()
        return trainer.model.is_gradient_checkpointing

    with Ranks(2) as ranks:
        assert ranks.run(script) == [True, True]


@pytest.mark.parametrize(("package", "version"), [("transformers", "5.99.0"), ("accelerate", "1.99.0")])
def test_an_untested_release_has_the_dry_run_and_one_line(tp2, package, version, tmp_path):
    def script():
        with (
            patch(f"{package}.__version__", version),
            patch.object(dry_run, "dry_run", wraps=dry_run.dry_run) as spy,
            redirect_stdout(output := StringIO()),
        ):
            train(Case(micro_batch=8), tmp_path, 2)
        return spy.call_count, [line for line in output.getvalue().splitlines() if "not tested" in line]

    (first_runs, (line,)), second = tp2.run(script)
    assert f"{package} {version}" in line
    assert (first_runs, second) == (1, (1, []))


@pytest.mark.skipif(OUR_TRL is not None, reason="the installed TRL is new enough")
def test_an_older_trl_is_named_with_the_way_out():
    with pytest.raises(ImportError, match=r"hf_autotp.trl needs trl>=1.20.*pip install"):
        import_module("hf_autotp.trl")
