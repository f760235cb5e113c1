import os
import runpy
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

STARTUP = Path(__file__).parent / "support/startup"
runpy.run_path(str(STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))

# Before torch is imported: all but the GPU tests run on CPU ranks that talk over loopback, on any machine.
VISIBLE_GPUS = os.environ.setdefault("HF_AUTOTP_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL reports each trainer

# Ranks outnumber the cores. They run faster if gloo's threads do not take the core each time that they wake.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import pytest  # noqa: E402

pytest.register_assert_rewrite(
    "cases", "trl_cases", "loops", "processes", "interrupted", "kernel_checks", "scripts", "background_saves"
)

from covering import mark_the_rest_as_full  # noqa: E402
from processes import Ranks, spare_the_collector  # noqa: E402
from stock import on_loopback  # noqa: E402

LAYOUTS = {"tp2": (2, 1), "tp2xdp2": (2, 2), "tp2xdp3": (2, 3), "tp4": (4, 1), "dp2": (1, 2), "alone": (1, 1)}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    # Only `make test` is sure to collect all of a test's cases.
    mark_the_rest_as_full(items, checks_ids="not full" in config.option.markexpr)


@pytest.fixture(autouse=True)
def _spared_collector():
    spare_the_collector()


@pytest.fixture(scope="session")
def layouts():
    pools = {name: Ranks(tp, dp) for name, (tp, dp) in LAYOUTS.items()}
    yield pools
    for pool in pools.values():
        pool.stop()


@pytest.fixture(params=["tp2", "tp2xdp2", "tp4"])
def ranks(request, layouts):
    """Each layout with tensor parallelism."""
    return layouts[request.param]


@pytest.fixture
def tp2(layouts):
    return layouts["tp2"]


@pytest.fixture
def tp2xdp2(layouts):
    return layouts["tp2xdp2"]


@pytest.fixture
def tp4(layouts):
    return layouts["tp4"]


@pytest.fixture
def on_ranks(tp4):
    """Runs a check on four ranks, and gives it their TP group."""
    from hf_autotp.mesh import get_mesh

    return lambda check, *args: tp4.run(lambda: check(get_mesh(4, timedelta(minutes=30)).tp, *args))


@pytest.fixture
def dp2(layouts):
    return layouts["dp2"]


@pytest.fixture
def stock_ranks():
    """Two ranks that have run nothing of ours."""
    with Ranks(2, environment=on_loopback) as ranks:
        yield ranks
