"""Lets one test run under each supported release of transformers and TRL."""

from importlib import import_module

import pytest

from hf_autotp._upstream import CHECKPOINTING

try:
    OUR_TRL = import_module("hf_autotp.trl")
except ImportError:
    OUR_TRL = None

needs_our_trl = pytest.mark.skipif(OUR_TRL is None, reason="hf_autotp.trl needs a newer TRL")


def in_installed_words(arguments):
    return {name.replace("activation_checkpointing", CHECKPOINTING): value for name, value in arguments.items()}


def enable_checkpointing(model, *options):
    getattr(model, f"{CHECKPOINTING}_enable")(*options)
