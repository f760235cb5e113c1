"""Programs written for a release keep working. `stored/interface-*.json` is what support/interface.py printed there."""

import json

import pytest
import torch
from commands import ROOT
from interface import describe
from releases import OUR_TRL, needs_our_trl

import hf_autotp

STORED = ROOT / "tests/stored"
RELEASED = {
    f"{file.stem}: {name}": (name, parts)
    for file in sorted(STORED.glob("interface-*.json"))
    for name, parts in json.loads(file.read_text()).items()
}


@pytest.fixture(scope="module")
def current():
    return describe()


@pytest.mark.parametrize("entry", RELEASED)
@needs_our_trl
def test_it_is_as_it_was_released(current, entry):
    name, parts = RELEASED[entry]
    for part, released in parts.items():
        now = current[name][part]
        if part in ("parameters", "arguments"):  # new ones come last, and have defaults
            assert now[: len(released)] == released
            assert not [added for added in now[len(released) :] if added.endswith("required")]
        elif isinstance(released, dict):
            assert now.items() >= released.items()
            assert "required" not in [now[added] for added in now.keys() - released.keys()]
        else:
            assert set(now) >= set(released)


@pytest.mark.parametrize("file", sorted(STORED.glob("*/training_args.bin")), ids=lambda file: file.parent.name)
@needs_our_trl
def test_stored_arguments_unpickle(file):
    args = torch.load(file, weights_only=False)
    assert type(args) is (OUR_TRL.SFTConfig if "sft" in file.parent.name else hf_autotp.TrainingArguments)
    assert (args.autotp_size, args.per_device_train_batch_size, args.autotp_check) == (2, 2, True)
    assert json.loads(args.to_json_string())["autotp_size"] == 2
