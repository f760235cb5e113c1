"""The contract with the libraries below us."""

import ast
import tomllib

import pytest
import transformers
from commands import ROOT, output_of, start

from hf_autotp import AutoTPMixin, _contract


def test_a_missing_name_is_reported_with_its_package_and_the_way_out():
    with pytest.raises(ImportError, match=r"deepspeed 0\.20\.\d+ lacks deepspeed.comm.gone.*does a job.*pip install"):
        _contract.check(contract={"deepspeed.comm:gone": "does a job"})


def test_an_unsuitable_version_is_reported():
    with pytest.raises(ImportError, match=r"needs transformers>=99, but 5\..* is installed"):
        _contract.check(versions={"transformers": ">=99"})


def test_the_checked_versions_are_the_declared_ones():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {package + wanted for package, wanted in _contract.VERSIONS.items()} <= set(declared)


def test_each_private_trainer_method_that_we_override_or_call_is_in_the_contract():
    trees = (ast.parse(file.read_text()) for file in (ROOT / "hf_autotp/training").glob("*.py"))
    used = {node.attr for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    overridden = {name for cls in AutoTPMixin.__mro__ if cls.__module__.startswith("hf_autotp") for name in vars(cls)}
    private = {name for name in vars(transformers.Trainer) if name.startswith("_") and not name.endswith("__")}

    assert {f"transformers:Trainer.{name}" for name in private & (used | overridden)} <= set(_contract.CONTRACT)


IMPORT_CHECK = """
import os, sys
sys.modules["peft"] = sys.modules["trl"] = sys.modules["liger_kernel"] = None
import accelerate, deepspeed, torch, transformers
owners = [transformers.Trainer, transformers.TrainingArguments, accelerate.PartialState, accelerate.Accelerator,
          deepspeed.DeepSpeedEngine, sys.modules["deepspeed.comm.torch"]]
before = [dict(vars(owner)) for owner in owners], dict(os.environ)
from hf_autotp import *
assert before == ([dict(vars(owner)) for owner in owners], dict(os.environ))
assert not torch.distributed.is_initialized()
"""


def test_importing_patches_nothing_and_needs_no_extras():
    output_of(start(["python", "-c", IMPORT_CHECK]))
