"""Sample data that needs no download: the first sentence of the docstrings in Python's standard library."""

import builtins
import inspect
import itertools
import math
import operator
import os
import statistics


def described_functions() -> dict[str, str]:
    """Such as "math.sqrt": "Return the square root of x."."""
    descriptions = {}
    for module in (builtins, itertools, math, operator, os, statistics):
        for name, function in inspect.getmembers(module, inspect.isroutine):
            sentence = (inspect.getdoc(function) or "").partition("\n")[0]
            if not name.startswith("_") and sentence.endswith(".") and "->" not in sentence:
                descriptions[f"{module.__name__}.{name}".removeprefix("builtins.")] = sentence
    return descriptions
