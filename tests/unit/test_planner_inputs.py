"""What a trainer tells the planner of its data and its machine."""

from types import SimpleNamespace

import pynvml
import pytest
import torch
from datasets import Dataset

from hf_autotp import hardware
from hf_autotp.training.planner_inputs import hardware_at_hand, longest_row

ROWS = Dataset.from_dict({"input_ids": [[1] * length for length in (3, 900, 7, 5)]})


@pytest.mark.parametrize(
    ("rows", "longest"),
    [
        (ROWS, 900),
        (ROWS.shuffle(0), 900),
        (ROWS.filter(lambda row: len(row["input_ids"]) < 100), 7),
        (ROWS.select([3, 0]).with_format("torch"), 5),
        (ROWS.select(range(2, 4)), 7),
        (ROWS.filter(lambda row: False), None),
    ],
)
def test_only_the_rows_that_a_data_set_has_left_count(rows, longest):
    assert longest_row(SimpleNamespace(), rows) == longest


@pytest.fixture
def node(monkeypatch):
    """Describes a node of eight GPUs, from a stand-in for their driver."""

    def describe(name, links=0, joined=1):
        def link_state(gpu, link):
            if link >= links:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return 1

        monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=i, total_memory=2**36))
        monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: int(uuid.removeprefix("GPU-")))
        monkeypatch.setattr(pynvml, "nvmlDeviceGetNvLinkState", link_state)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetP2PStatus", lambda a, b, _: 0 if a // joined == b // joined else 5)
        hardware.nvlink_reach.cache_clear()
        return hardware_at_hand(SimpleNamespace(size=8, device=torch.device("cuda", 0)))

    yield describe
    hardware.nvlink_reach.cache_clear()


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA B200", 2250),
        ("NVIDIA H800", 989),
        ("AMD Instinct MI300X", 1307),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989),
        ("NVIDIA H20", 148),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA RTX A4000", 200),
    ],
)
def test_a_gpu_is_known_by_the_whole_words_of_its_name(node, name, tflops):
    assert node(name).tflops == tflops


@pytest.mark.parametrize(
    ("links", "joined", "rates"),
    [
        (18, 8, [300, 300, 300]),
        (9, 8, [150, 150, 150]),
        (12, 2, [200, 16, 16]),
        (18, 4, [300, 300, 16]),
        (0, 1, [16] * 3),
    ],
)
def test_nvlink_counts_as_far_as_it_reaches_and_by_its_links(node, links, joined, rates):
    described = node("NVIDIA H100", links, joined)
    assert [described.rate_among(size) for size in (2, 4, 8)] == rates


def test_a_containers_limit_is_the_hosts_memory(node, monkeypatch):
    monkeypatch.setattr(hardware, "_limits_and_uses", lambda: [(2**30, 0)])
    assert node("NVIDIA H100").host_memory == 1
    assert hardware.device_bytes(torch.device("cpu"), 2) == 2**29
