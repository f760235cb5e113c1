"""Config files as users have them train unchanged, with the TP size from the file alone."""

from functools import partial

import pytest
import torch
import transformers
from cases import Case, assert_follows, assert_same_run, finish, make_trainer, rounded, train
from commands import ROOT
from processes import Ranks


def assert_trains(ranks, file, dtype, folder, **arguments):
    case = Case(
        partial(rounded, dtype), engine={"autotp_size": None, "deepspeed": str(file), **arguments}, micro_batch=4
    )

    def script(tp):
        trainer = make_trainer(case, folder, tp)
        run = finish(trainer, folder)
        assert (trainer.model_wrapped.autotp_size(), trainer.model_wrapped.zero_optimization_stage()) == (tp, 2)
        return run

    runs, reference = ranks.run(script, ranks.tp), train(case, folder / "one")
    if dtype == torch.float32:
        assert_same_run(runs, reference, case.model())
    else:
        assert_follows(runs[0], reference, dtype)
    assert transformers.AutoModelForCausalLM.from_pretrained(runs[0].folder).dtype == dtype


@pytest.mark.parametrize("name", ["key-case", "notepad", "old-names", "quoted-numbers"])
def test_files_as_typed(tp2, name, tmp_path):
    dtype = torch.bfloat16 if name == "old-names" else torch.float32
    assert_trains(tp2, ROOT / f"tests/configs/train-{name}.json", dtype, tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_zero2_tp4(tp4, dtype, tmp_path):
    assert_trains(tp4, ROOT / "examples/configs/zero2-tp4.json", dtype, tmp_path, bf16=dtype == torch.bfloat16)


@pytest.mark.full
def test_zero2_tp8(tmp_path):
    with Ranks(8) as ranks:
        assert_trains(ranks, ROOT / "examples/configs/zero2-tp8.json", torch.bfloat16, tmp_path)
