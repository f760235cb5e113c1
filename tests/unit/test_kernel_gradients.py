"""The autograd functions of the kernels, against finite differences. ranks/test_gradients.py has the others."""

import re

import torch
from commands import ROOT
from torch.autograd import gradcheck

from hf_autotp.kernels.autograd import rotate, swiglu


def values(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def test_rope():
    angles = values(2, 3, 2).repeat(1, 1, 2)
    query, key = values(2, 4, 3, 4).requires_grad_(), values(2, 2, 3, 4).requires_grad_()
    assert gradcheck(lambda query, key: rotate(query, key, angles.cos(), angles.sin()), (query, key))


def test_swiglu():
    gate, up = values(2, 3, 5).unbind()
    assert gradcheck(swiglu, (gate.requires_grad_(), up.requires_grad_()))


def test_no_autograd_function_is_left_out():
    sources = "".join(file.read_text() for file in (ROOT / "hf_autotp").rglob("*.py"))
    here, on_ranks = {"_Rope", "_SwiGlu"}, {"_Exchange", "_AllGatherLinear", "_SwiGluMlp", "_CrossEntropy"}
    assert set(re.findall(r"class (\w+)\(.*autograd\.Function", sources)) == here | on_ranks
