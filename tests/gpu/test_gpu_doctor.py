"""`hf-autotp doctor` on NCCL ranks that share one GPU."""

import json

from doctors import doctor_on, passed
from gpus import gpu_environment, needs_gpu

pytestmark = needs_gpu


def two_ranks(**changes):
    return [gpu_environment(rank) | {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 2} | changes for rank in range(2)]


def test_it_passes_and_measures(tmp_path):
    output, _ = doctor_on(two_ranks(), "--write", tmp_path / "rates.json")
    print(output)
    assert {"ranks", "gloo", "versions", "NCCL", "kernels", "parity", "links"} <= set(passed(output))
    assert list(json.loads((tmp_path / "rates.json").read_text())["links"]) == ["2"]


def test_a_wrong_interface_for_nccl_is_named_with_its_cure():
    for output in doctor_on(two_ranks(NCCL_SOCKET_IFNAME="eth9"), succeeds=False):
        assert "NCCL_SOCKET_IFNAME is 'eth9'. Set NCCL_SOCKET_IFNAME=lo, which reaches MASTER_ADDR" in output


def test_a_wrong_interface_for_gloo_is_named_with_its_cure():
    for output in doctor_on(two_ranks(GLOO_SOCKET_IFNAME="eth9"), succeeds=False):
        assert "FAILED  gloo" in output
        assert "Set GLOO_SOCKET_IFNAME=lo" in output


def test_more_ranks_than_gpus_are_named():
    for output in doctor_on(two_ranks(LOCAL_RANK=1), succeeds=False):
        assert "LOCAL_RANK is 1, but this node has 1 visible GPUs" in output
