"""The plug-ins' tables, which need no framework. `make test-frameworks` runs the plug-ins themselves."""

from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import pytest
from commands import ROOT

from hf_autotp import RefusalError
from hf_autotp.integrations.axolotl.features import AXOLOTL
from hf_autotp.integrations.framework import Framework
from hf_autotp.integrations.llamafactory.features import LLAMA_FACTORY
from hf_autotp.integrations.swift.features import SWIFT
from hf_autotp.log import logger

FRAMEWORK = Framework(
    package="pytest",
    tested=pytest.__version__,
    contract={},
    refused={"rl relora": "Leave it out."},
    limited={"adapter plugins": ["ours", "lora"]},
    switched_off={"first_kernel second_kernel": "we fuse."},
    prefix="--",
)


@pytest.fixture
def messages(caplog):
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


def test_all_refusals_come_at_once_and_change_nothing():
    model, training = SimpleNamespace(relora=True, first_kernel=True), SimpleNamespace(plugins=["ours", "theirs"])
    with pytest.raises(RefusalError) as refusal:
        FRAMEWORK.check_settings(model, training)
    assert str(refusal.value).splitlines()[1:] == [
        "  --relora is set. Leave it out.",
        "  --plugins theirs is not shown to equal one process. Leave it out, or use ours or lora.",
    ]
    assert model.first_kernel


def test_a_kernel_is_switched_off_with_one_message(messages):
    settings = SimpleNamespace(rl=None, adapter="lora", first_kernel=True, second_kernel=False)
    FRAMEWORK.check_settings(settings)
    assert not settings.first_kernel
    assert messages.messages == ["hf_autotp: switched off --first_kernel: we fuse."]


def test_only_an_untested_release_of_a_framework_is_told_of(messages):
    FRAMEWORK.check_release()
    replace(FRAMEWORK, tested="1.0").check_release()
    (message,) = messages.messages
    assert f"tested with pytest 1.0, and not with {pytest.__version__}" in message


def test_axolotl_cannot_go_on_without_a_plug_in_that_fails_to_load():
    """It would catch an ImportError."""
    with pytest.raises(RuntimeError, match="plug-in cannot be loaded: No module named 'axolotl'"):
        import_module("hf_autotp.integrations.axolotl").AutoTPPlugin  # noqa: B018


@pytest.mark.parametrize("framework", [AXOLOTL, SWIFT, LLAMA_FACTORY], ids=lambda framework: framework.package)
def test_the_manual_has_the_tested_release_and_each_setting(framework):
    manual = (ROOT / "docs/frameworks.md").read_text()
    names = " ".join([*framework.refused, *framework.limited, *framework.switched_off]).split()
    assert [name for name in names if f"`{framework.prefix}{name}" not in manual] == []
    assert f"pip install {framework.package}=={framework.tested}" in manual
