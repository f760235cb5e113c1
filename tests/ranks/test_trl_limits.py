"""What `hf_autotp.trl` shares with TRL, and what it refuses."""

import tomllib
from dataclasses import fields, replace

import pytest
import trl
from cases import assert_same_run, finish, make_model
from commands import ROOT, output_of, start, torchrun
from trl_cases import JOBS, assert_equals_trl, make_trainer, store, train

import hf_autotp.trl
from hf_autotp import AutoTPMixin
from hf_autotp.trl import _upstream


@pytest.mark.parametrize("name", ["SFTConfig", "DPOConfig"])
def test_the_configs_have_trls_defaults(name):
    ours, theirs = ({f.name: f.default for f in fields(getattr(library, name))} for library in (hf_autotp.trl, trl))
    assert theirs.items() < ours.items()
    assert "autotp_size" in ours


def test_the_checked_version_is_the_declared_one():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["trl"] == ["trl" + _upstream.VERSIONS["trl"]]


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_without_autotp_size_the_trainers_are_trls(job, tmp_path):
    model = store(tmp_path / "model")
    ours = make_trainer(replace(job, trainer=lambda base: getattr(hf_autotp.trl, base.__name__)), model, tmp_path)
    run, reference = finish(ours, tmp_path), train(job, model, tmp_path / "one")
    assert ours.deepspeed is None
    assert_same_run([run], reference, make_model(), tolerance=0)
    assert run.series("entropy") == reference.series("entropy")


@pytest.mark.parametrize("name", ["GRPOTrainer", "KTOConfig", "RewardTrainer"])
def test_importing_another_trainer_names_it(name):
    with pytest.raises(ImportError, match=f"TRL's {name[:3]}.*Trainer does not work.*ZeRO alone"):
        getattr(hf_autotp.trl, name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("RewardTrainer", "TRL's RewardTrainer does not work"),
        ("SFTTrainer", "put hf_autotp.trl.SFTTrainer in its place"),
    ],
)
def test_the_bare_mixin_is_refused_before_the_model_loads(tp2, name, message, tmp_path):
    def script():
        trainer = type("Mixed", (AutoTPMixin, getattr(trl, name)), {})
        trainer("no/such-model", hf_autotp.TrainingArguments(tmp_path, autotp_size=2))

    assert all(message in error for error in tp2.errors(script))


def test_a_frameworks_subclass_gains_tp_from_one_more_base(tp2, tmp_path):
    def framework(base):
        class Theirs(trl.SFTTrainer):
            def compute_loss(self, *args, **kwargs):
                self._metrics["train"]["their_own"].append(7.0) if self.model.training else None
                return 2 * super().compute_loss(*args, **kwargs)

        return Theirs if base is trl.SFTTrainer else type("Split", (base, Theirs), {})

    _, reference = assert_equals_trl(tp2, replace(JOBS["SFT"], trainer=framework), tmp_path)
    assert reference.series("their_own") == [7.0] * 3


def test_our_config_with_trls_own_trainer_is_refused(tp2, tmp_path):
    job = replace(JOBS["SFT"], trainer=lambda base: trl.SFTTrainer)
    for message in tp2.errors(train, job, store(tmp_path / "model"), tmp_path, 2):
        assert "Import the trainer from hf_autotp.trl too" in message


WITHOUT_EXTRAS = """
import sys
sys.modules["peft"] = sys.modules["trl"] = None
import pytest, torch, transformers, hf_autotp
with pytest.raises(ImportError, match="pip install 'hf_autotp.trl.'"):
    import hf_autotp.trl
args = hf_autotp.TrainingArguments(sys.argv[2], autotp_size=2, max_steps=2, save_steps=1)
rows = [{"input_ids": torch.arange(9), "labels": torch.arange(9)}] * 16
trainer = hf_autotp.Trainer(sys.argv[1], args, train_dataset=rows)
trainer.train()
trainer.save_model()
"""


@pytest.mark.full
def test_the_package_trains_with_neither_trl_nor_peft(tmp_path):
    (script := tmp_path / "script.py").write_text(WITHOUT_EXTRAS)
    output_of(start([*torchrun(2), script, store(tmp_path / "model"), tmp_path / "out"]))
    assert (tmp_path / "out/model.safetensors").exists()
