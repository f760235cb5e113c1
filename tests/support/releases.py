"""Lets one test run under each supported release of the libraries below us."""

from importlib import import_module, metadata

import pytest
from packaging.version import Version

from hf_autotp._upstream import CHECKPOINTING

try:
    OUR_TRL = import_module("hf_autotp.trl")
except ImportError:
    OUR_TRL = None

needs_our_trl = pytest.mark.skipif(OUR_TRL is None, reason="hf_autotp.trl needs a newer TRL")


def needs(package, version, reason):
    return pytest.mark.skipif(
        Version(metadata.version(package)) < Version(version), reason=f"an older {package} {reason}"
    )


needs_fp8_on_cpu = needs("torch", "2.13", "has no row-wise FP8 product on a CPU")
needs_lazy_adagrad = needs("torch", "2.13", "makes Adagrad's state in its constructor, which is refused")
needs_default_kernels = needs("transformers", "5.27", "turns on none of the Hub's kernels unasked")
needs_narrow_4_bit_rows = needs("bitsandbytes", "0.51", "expands rows that are shorter than a block wrongly on a CPU")


def marking(word, mark, names):
    """Parameters, of which those with `word` in their name have `mark`."""
    return [pytest.param(name, marks=[mark] if word in name else []) for name in names]


def in_installed_words(arguments):
    return {name.replace("activation_checkpointing", CHECKPOINTING): value for name, value in arguments.items()}


def enable_checkpointing(model, *options):
    getattr(model, f"{CHECKPOINTING}_enable")(*options)
