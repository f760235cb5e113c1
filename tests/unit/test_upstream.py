"""The contract with the libraries below us."""

import ast
import re
import tomllib

import pytest
import transformers
from commands import ROOT
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from releases import OUR_TRL, needs_our_trl

from hf_autotp import AutoTPMixin, _contract, _upstream
from hf_autotp.engine.sliced_zero import SlicedZero
from hf_autotp.integrations.axolotl.features import AXOLOTL
from hf_autotp.integrations.llamafactory.features import LLAMA_FACTORY
from hf_autotp.integrations.swift.features import SWIFT
from hf_autotp.loop.engine import Engine
from hf_autotp.training.accelerator import MeshAccelerator


def test_a_missing_name_is_reported_with_its_package_and_the_way_out():
    with pytest.raises(ImportError, match=r"deepspeed 0\.20\.\d+ lacks deepspeed.comm.gone.*does a job.*pip install"):
        _contract.check(contract={"deepspeed.comm": {"gone": "does a job"}})


@pytest.mark.parametrize(
    "changed",
    [
        lambda self, device, batch_samples: None,
        lambda self, batch_samples: None,
        lambda self, batch_samples, device, tokens: None,
    ],
    ids=["reordered", "one fewer", "one more"],
)
def test_a_changed_signature_is_reported(changed, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "_get_num_items_in_batch", changed)
    with pytest.raises(ImportError, match=r"lacks transformers.Trainer._get_num_items_in_batch\(batch_samples, device"):
        _contract.check()


def test_a_new_optional_parameter_is_no_breach(monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "_save_checkpoint", lambda self, model, trial, metrics=None: None)
    assert not list(_contract._breaches(_contract.REQUIRED))


def test_an_attribute_that_is_no_longer_set_is_reported():
    with pytest.raises(ImportError, match=r"lacks transformers.Trainer.self._gone"):
        _contract.check(contract={"transformers:Trainer": {"self._tr_loss": "is there", "self._gone": "is not"}})


@pytest.mark.parametrize("speedup", _contract.Speedup)
def test_the_installed_libraries_allow_each_speedup(speedup):
    assert _contract.is_available(speedup)


def test_an_unsuitable_version_is_reported():
    with pytest.raises(ImportError, match=r"needs transformers>=99, but 5\..* is installed"):
        _contract.check(versions={"transformers": ">=99"})


def test_the_checked_versions_are_the_declared_ones():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {package + wanted for package, wanted in _contract.VERSIONS.items()} <= set(declared)


def test_the_oldest_environment_has_the_floors_and_they_are_tested():
    lines = (ROOT / "tests/environments/oldest.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if "==" in line)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    floors = dict(
        re.findall(r"(\w+)>=([\d.]+)", str([project["dependencies"], project["optional-dependencies"]["qlora"]]))
    )
    for package in (*_upstream.TESTED, "bitsandbytes"):
        assert Version(pins[package]) == Version(floors[package])
    for package, tested in _upstream.TESTED.items():
        assert pins[package] in SpecifierSet(f"=={tested[0]}")


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def listed_names():
    contracts = _contract.REQUIRED, *_contract.OPTIONAL.values(), OUR_TRL._upstream.REQUIRED, OUR_TRL._upstream.ONLINE
    contracts += tuple(framework.contract for framework in (AXOLOTL, SWIFT, LLAMA_FACTORY))
    entries = (entry for contract in contracts for entries in contract.values() for entry in entries)
    owners = (owner for contract in contracts for owner in contract)
    return set(re.findall(r"\w+", " ".join([*entries, *owners])))


@needs_our_trl
def test_each_private_name_that_we_use_is_ours_or_listed():
    """Ours are those that the package defines, or sets on `self`."""
    nodes = [node for file in (ROOT / "hf_autotp").rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    used, ours = set(), {"_autotp_job", "_own_states", "_upstream", "_contract"}
    pythons = {"_asdict", "_exit", "_fields", "_replace"}
    for node in nodes:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                ours.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                ours.add(name)
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.keyword(arg=str(name)):
                used.add(name)
            case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(value=name), *_]):
                used.add(name)

    assert set(filter(is_private, used)) - ours - pythons - listed_names() == set()


@pytest.mark.parametrize("ours", [AutoTPMixin, "SFTTrainer", "DPOTrainer", MeshAccelerator, Engine, SlicedZero])
@needs_our_trl
def test_each_private_method_that_we_override_is_listed(ours):
    names = {True: set(), False: set()}
    for kind in (getattr(OUR_TRL, ours) if isinstance(ours, str) else ours).__mro__:
        names[kind.__module__.startswith("hf_autotp")].update(filter(is_private, vars(kind)))
    assert names[True] & names[False] <= listed_names()
