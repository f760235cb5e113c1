"""The host memory that is free to a process in a container or a Slurm job."""

from types import SimpleNamespace

import psutil
import pytest

from hf_autotp import hardware


def version_2(limit):
    return {"memory.max": limit, "memory.current": 700, "memory.stat": "anon 400\nactive_file 100\ninactive_file 200"}


def version_1(limit):
    counts = "active_file 1\ntotal_active_file 100\ntotal_inactive_file 200"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": 700, "memory.stat": counts}


@pytest.mark.parametrize(
    ("own", "groups", "free"),
    [
        ("0::/", {"": version_2(1000)}, 600),
        ("0::/job/step", {"job": version_2(1000), "job/step": version_2("max")}, 600),
        ("0::/job", {"job": version_2("max")}, 5000),
        ("5:cpu,cpuacct:/\n4:memory:/hidden/from/the/container\n0::/", {"memory": version_1(900)}, 500),
        ("4:memory:/", {"memory": version_1(2**63)}, 5000),
        (None, {}, 5000),
    ],
)
def test_the_tightest_limit_counts_and_the_page_cache_is_free(own, groups, free, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    monkeypatch.setattr(hardware, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(hardware, "CGROUP_ROOT", tmp_path)
    if own is not None:
        (tmp_path / "own").write_text(own + "\n")
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / group / name).write_text(f"{content}\n")
    assert hardware.free_host_bytes() == free
