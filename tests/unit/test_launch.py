"""Advice on joining the nodes, and the key by which a kernel's compiled form is kept."""

import os
import runpy
from unittest.mock import MagicMock, patch

import pytest
import torch
from commands import ROOT

from hf_autotp.launch import naming_the_network

TWO_NODES = {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "0"}


def fail_to_connect():
    with naming_the_network():
        raise RuntimeError("Gloo connectFullMesh failed")


def test_a_host_name_on_loopback_is_named_with_the_variable_that_mends_it():
    with patch.dict(os.environ, TWO_NODES), patch("socket.gethostbyname", return_value="127.0.1.1"):
        with pytest.raises(RuntimeError, match=r"^Gloo connectFullMesh failed$"):
            fail_to_connect()
        del os.environ["GLOO_SOCKET_IFNAME"]
        with (
            pytest.warns(UserWarning, match="resolves to loopback. Set GLOO_SOCKET_IFNAME"),
            pytest.raises(RuntimeError, match=r"connectFullMesh.*Set GLOO_SOCKET_IFNAME"),
        ):
            fail_to_connect()


@pytest.mark.parametrize(("hip", "compilations"), [(None, 1), ("6.4", 2)])
def test_on_rocm_a_kernel_is_looked_up_anew_for_a_buffer_of_2_gib(hip, compilations):
    with patch.object(torch.version, "hip", hip):  # by its path, since the package imports Triton
        launcher = runpy.run_path(ROOT / "hf_autotp/kernels/fused/launching.py")["Launcher"](kernel := MagicMock())
    for size in (16, 32, 2**31):
        launcher((1, 1, 1), [torch.empty(size, dtype=torch.uint8, device="meta")], 8)
    assert kernel.__getitem__.call_count == compilations
