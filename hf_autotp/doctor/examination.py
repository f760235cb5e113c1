"""Orders the doctor's checks. Each relies only on those before it, so the first failure is the cause."""

import os
import shlex
import warnings
from contextlib import AbstractContextManager
from datetime import timedelta
from importlib.metadata import version
from math import gcd
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate.utils import patch_environment

from hf_autotp import launch
from hf_autotp._upstream import TESTED, untested_releases
from hf_autotp.doctor.checks import CheckError, Checks
from hf_autotp.doctor.cures import cure_for_gloo, cure_for_joining, cure_for_nccl
from hf_autotp.doctor.measuring import link_rate, matmul_tflops
from hf_autotp.doctor.parity import STEPS, difference_from_one_process
from hf_autotp.errors import RefusalError
from hf_autotp.hardware import device_bytes, total_host_bytes
from hf_autotp.kernels import plain
from hf_autotp.kernels.choice import kernels_for
from hf_autotp.log import logger
from hf_autotp.mesh import dp_groups, tp_groups
from hf_autotp.planner.machines import Rates
from hf_autotp.planner.search import divisors
from hf_autotp.planner.terms import GIB

_PACKAGES = "hf_autotp", *(name for name in TESTED if name != "peft")
_LAGGING = 0.8  # of the fastest GPU's rate


def examine(seconds: int, file: Path | None) -> bool:
    """Runs all checks, writes the rates to `file`, and tells whether nothing failed. All ranks must call it."""
    checks = Checks(seconds)
    try:
        device, on_node = _check_ranks(checks)
        _check_versions(checks)
        if device.type != "cpu":
            _check_nccl(checks, device)
            _check_kernels(checks, device)
        _check_parity(checks, device, on_node)
        rates = _measure(checks, device, on_node)
        if dist.get_rank() == 0:
            _hand_over(checks, rates, file, device, on_node)
    except CheckError:
        return False
    dist.destroy_process_group()
    return True


def _check_ranks(checks: Checks) -> tuple[torch.device, int]:
    """Joins the ranks. It returns this one's device, and the number of ranks that each node has."""
    patience = timedelta(seconds=2 * checks.seconds)  # the libraries' own limit, which should not come first
    with checks.running("ranks", cure_for_joining):
        device = launch.join_ranks(patience)
    with checks.running("gloo", cure_for_gloo):
        checks.hosts = dist.new_group(backend="gloo", timeout=patience)
        ranks = dist.get_world_size()
        on_node = gcd(ranks, *checks.gather(int(os.environ["LOCAL_WORLD_SIZE"])))
    where = "CPU" if device.type == "cpu" else torch.cuda.get_device_name(device)
    if ranks == 1:
        checks.report("ranks", f"one process on {where}. To check the links, run this under your launcher.", True)
    else:
        checks.report("ranks", f"{ranks} on {where}, {on_node} to a node")
        checks.report("gloo", "all ranks reach each other")
    return device, on_node


def _check_versions(checks: Checks) -> None:
    with checks.running("versions", cure_for_gloo):
        everyones = checks.gather(", ".join(f"{name} {version(name)}" for name in _PACKAGES))
        for rank, own in enumerate(everyones):
            if own != everyones[0]:
                raise RefusalError(
                    f"The versions differ: rank 0 has {everyones[0]}, and rank {rank} has {own}. "
                    "Install the same on all nodes."
                )
    untested = untested_releases()
    remark = f". We have not tested {' or '.join(untested)}." if untested else ""
    checks.report("versions", everyones[0] + remark, bool(untested))


def _check_nccl(checks: Checks, device: torch.device) -> None:
    with checks.running("NCCL", cure_for_nccl):
        ones = torch.ones(2**20, device=device)
        dist.all_reduce(ones)
        if not bool((ones == dist.get_world_size()).all()):
            raise RuntimeError("An all-reduce gave a wrong sum.")
    checks.report("NCCL", f"version {'.'.join(map(str, torch.cuda.nccl.version()))} sums over all ranks")


def _check_kernels(checks: Checks, device: torch.device) -> None:
    cure = "Triton needs a C compiler, Python's headers and a writable TRITON_CACHE_DIR."
    with checks.running("kernels", lambda: cure), warnings.catch_warnings(record=True, action="always") as caught:
        is_fused = kernels_for(device) is not plain
        reasons = checks.gather(None if is_fused else str(caught[-1].message))
    if reason := next(filter(None, reasons), None):
        checks.report("kernels", f"on rank {reasons.index(reason)}, {reason}. {cure}", is_warning=True)
    else:
        checks.report("kernels", "Triton compiles and runs the fused kernels")


def _check_parity(checks: Checks, device: torch.device, tp_size: int) -> None:
    cure = "Do not train here. Install tested versions of the libraries, and if that does not help, try other machines."
    with checks.running("parity", lambda: cure), _without_launchers_config():
        differences = checks.gather(difference_from_one_process(tp_size, device, 2 * checks.seconds))
        if difference := next(filter(None, differences), None):
            raise RuntimeError(f"On rank {differences.index(difference)}, {difference}.")
    layout = f"TP {tp_size} x DP {dist.get_world_size() // tp_size}"
    checks.report("parity", f"{STEPS} steps of a tiny Llama at {layout} equal one process's")


def _without_launchers_config() -> AbstractContextManager[None]:
    """Sets aside accelerate's DeepSpeed config and precision, which are meant for the user's own job."""
    return patch_environment(
        accelerate_use_deepspeed="false", accelerate_mixed_precision="no", accelerate_dynamo_backend="no"
    )


def _measure(checks: Checks, device: torch.device, on_node: int) -> Rates:
    """Returns the rates of the slowest rank, which the others would wait for."""
    with checks.running("rates", lambda: "Stop whatever else uses these machines, or raise --timeout."):
        tflops = checks.gather(matmul_tflops(device))
        links = {size: min(checks.gather(link_rate(tp_groups(size), device))) for size in divisors(on_node)[1:]}
        network = min(checks.gather(link_rate(dp_groups(on_node), device))) if len(tflops) > on_node else None
    is_lagging = device.type != "cpu" and min(tflops) < _LAGGING * max(tflops)
    remark = f" on rank {tflops.index(min(tflops))}, where the fastest has {max(tflops):.3g}" if is_lagging else ""
    checks.report("matmuls", f"{min(tflops):.3g} TFLOP/s{remark}", is_lagging)
    findings = [f"{rate:.3g} GB/s among {size} neighbours" for size, rate in links.items()]
    if network is not None:
        findings.append(f"{network:.3g} GB/s between nodes")
    if findings:
        checks.report("links", ", ".join(findings))
    return Rates(matmul_tflops=min(tflops), links=links, network=network)


def _hand_over(checks: Checks, rates: Rates, file: Path | None, device: torch.device, on_node: int) -> None:
    """Writes the rates, and shows the planner's command for this machine."""
    if file is None:
        logger.info("\nTo plan with these rates, run this again with --write rates.json.")
        return
    with checks.running("rates", lambda: "Give --write a file in a folder that you can write to."):
        file.write_text(rates.model_dump_json(indent=2) + "\n")
    flags = f"--gpus {dist.get_world_size()} --gpus-per-node {on_node} --rates {shlex.quote(str(file))}"
    memory = f"--gpu-memory {device_bytes(device, on_node) / GIB:.1f} --host-memory {total_host_bytes() / GIB:.0f}"
    logger.info("\nhf-autotp plan MODEL --seq-len TOKENS %s %s", flags, memory)
