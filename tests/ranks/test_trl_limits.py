"""What `hf_autotp.trl` shares with TRL, and what it refuses."""

import tomllib
from dataclasses import fields, replace

import pytest
import trl
from cases import assert_same_run, finish
from commands import ROOT, output_of, start, torchrun
from scripts import assert_refused
from trl_cases import assert_equals_trl, make_trainer, train
from trl_data import store
from trl_jobs import JOBS

import hf_autotp.trl
from hf_autotp import AutoTPMixin
from hf_autotp.trl import _upstream


@pytest.mark.parametrize("method", JOBS)
def test_the_configs_have_trls_defaults(method):
    name = f"{method}Config"
    ours, theirs = ({f.name: f.default for f in fields(getattr(library, name))} for library in (hf_autotp.trl, trl))
    assert theirs.items() < ours.items()
    assert "autotp_size" in ours


def test_the_checked_version_is_the_declared_one():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["trl"] == ["trl" + _upstream.VERSIONS["trl"]]


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_without_autotp_size_the_trainers_are_trls(job, tmp_path):
    model = store(tmp_path / "model")
    as_ours = replace(job, trainer=lambda base: job.trainer(getattr(hf_autotp.trl, base.__name__)))
    run = finish(ours := make_trainer(as_ours, model, tmp_path), tmp_path)
    reference = train(job, model, tmp_path / "one")
    assert ours.deepspeed is None
    assert_same_run([run], reference, make_trainer(job, model, tmp_path).model, tolerance=0)
    assert [run.series(name) for name in job.figures] == [reference.series(name) for name in job.figures]


@pytest.mark.parametrize("name", ["AsyncGRPOTrainer", "AsyncGRPOConfig"])
def test_importing_another_trainer_names_it(name):
    with pytest.raises(ImportError, match=r"TRL's AsyncGRPOTrainer does not work.*ZeRO alone"):
        getattr(hf_autotp.trl, name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("RewardTrainer", "put hf_autotp.trl.RewardTrainer in its place"),
        ("SFTTrainer", "put hf_autotp.trl.SFTTrainer in its place"),
    ],
)
def test_the_bare_mixin_is_refused_before_the_model_loads(tp2, name, message, tmp_path):
    def script():
        trainer = type("Mixed", (AutoTPMixin, getattr(trl, name)), {})
        trainer("no/such-model", hf_autotp.TrainingArguments(tmp_path, autotp_size=2))

    assert all(message in error for error in tp2.errors(script))


def test_an_experimental_subclass_of_a_supported_trainer_is_refused(tp2, tmp_path):
    def script():
        from trl.experimental.gmpo import GMPOTrainer

        trainer = type("Mixed", (hf_autotp.trl.GRPOTrainer, GMPOTrainer), {})
        trainer("no/such-model", None, hf_autotp.trl.GRPOConfig(tmp_path, autotp_size=2))

    assert all("TRL's GMPOTrainer does not work" in error for error in tp2.errors(script))


@pytest.mark.parametrize(
    ("method", "option"),
    [
        ("GRPO", "cast_lm_head_to_fp32"),
        ("GRPO", "use_transformers_continuous_batching"),
        ("RLOO", "use_transformers_continuous_batching"),
        ("KTO", "activation_offloading"),
        ("Reward", "activation_offloading"),
    ],
)
def test_an_unsupported_option_is_refused_before_the_model_loads(tp2, method, option, tmp_path):
    job = JOBS[method].having(**{option: True})
    assert_refused(tp2, f"{option} does not work", make_trainer, job, "no/such-model", tmp_path, 2)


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
